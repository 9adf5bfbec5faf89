"""Measures a model kernel by kernel: each is cut out and timed as a model of its own."""

from __future__ import annotations

from collections.abc import Sequence

from host.devices import Device
from host.measuring.alone import alone, can_run_alone
from host.measuring.repeats import KERNELS, DeviceBusy, Repeats
from host.measuring.rounds import Task
from host.measuring.targets import backend_on
from host.networks.fixed import idle_graph
from host.workspace.trials import CUT, Trial, latency_of
from predictor.graph import Operation
from predictor.operators import kernel_key
from protocol import RuntimeOptions


def measure_kernels(device: Device, options: RuntimeOptions, ops: Sequence[Operation]) -> list[float | None]:
    """Each operation's milliseconds alone, less the cost of a call. Equal ones, from any models, are timed once.

    None stands for one that has no time of its own (a view, a variable, a loop's turn) or does not run alone.
    For a model's kernels, pass `[kernel.node.op for kernel in prediction.kernels]`. Raises DeviceBusy.
    """
    backend = backend_on(device, options)
    keys = list(map(kernel_key, ops))
    graphs = {(): idle_graph(), **{key: alone(op) for key, op in dict(zip(keys, ops)).items() if can_run_alone(op)}}
    tasks = {key: Task.of(Trial(CUT, "", (graph,)), backend.job) for key, graph in graphs.items()}
    repeats = Repeats(device, options, KERNELS)
    for _ in repeats.run(list(tasks.values())):
        pass
    rounds = {key: repeats.usable_rounds(task.trial) for key, task in tasks.items() if not task.error}
    if not all(rounds.values()):
        raise DeviceBusy.throughout(device, "its layers")
    times_ns = {key: latency_of(each.latencies_ns[0] for each in usable) for key, usable in rounds.items()}
    return [max(times_ns[key] - times_ns.get((), 0), 0) / 1e6 if key in times_ns else None for key in keys]
