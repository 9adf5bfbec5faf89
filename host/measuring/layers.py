"""Measures a model kernel by kernel: each is cut out and timed as a model of its own."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace

from host.devices import Device
from host.measuring.jobs import graph_job, idle_graph
from host.measuring.trial import undisturbed
from host.sweeping.cut import alone, can_run_alone
from host.writers import Unwritable
from predictor.graph import Operation
from predictor.operators import family, quantities
from protocol import Job, RuntimeOptions

_ROUNDS = 5
# Slow phases last for seconds, so however few the kernels, their rounds together take about this long.
_SPAN_MS = 1500.0
_SHORTEST_BURST_MS = 1.0


def measure_kernels(device: Device, options: RuntimeOptions, ops: Sequence[Operation]) -> list[float | None]:
    """Each operation's milliseconds alone, less the cost of a call. Equal ones, from any models, are timed once.

    None stands for one that has no time of its own (a view, a variable, a loop's turn) or does not run alone.
    For a model's kernels, pass `[kernel.node.op for kernel in prediction.kernels]`.
    """
    model_format = device.runtime(options.runtime).format
    keys = [(family(op), *quantities(op).values()) for op in ops]
    jobs: dict[tuple, Job] = {(): graph_job(idle_graph(), model_format)}
    for key, op in dict(zip(keys, ops)).items():
        if can_run_alone(op):
            try:
                jobs[key] = graph_job(alone(op), model_format)
            except Unwritable:
                continue
    burst_ms = max(_SPAN_MS / _ROUNDS / len(jobs), _SHORTEST_BURST_MS)
    best_ns: dict[tuple, int] = {}
    order, shuffler = list(jobs), random.Random(0)
    for _ in range(_ROUNDS):
        batch = [replace(jobs[key], id=i, burst_ms=burst_ms, max_runs=2000) for i, key in enumerate(order)]
        for result in device.run(options, batch) if batch else ():
            if not result.error:
                key, ns = order[result.id], undisturbed(result.samples_ns)
                best_ns[key] = min(ns, best_ns.get(key, ns))
        order = shuffler.sample(list(best_ns), len(best_ns))
    call_ns = best_ns.get((), 0)
    return [max(best_ns[key] - call_ns, 0) / 1e6 if key in best_ns else None for key in keys]
