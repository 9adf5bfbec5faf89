"""Turns graphs into jobs, and holds the two fixed graphs that every sweep times."""

from __future__ import annotations

from math import prod

import numpy as np

from host.devices import Device
from host.system.errors import UserError
from host.workspace.trials import burst_latency
from host.writers import write_model
from predictor import Graph, Network
from predictor.resolve import with_computed_shapes
from protocol import Array, Fill, Job, Result, RuntimeOptions

# A runtime that takes this long over one small convolution is compiling it: even a Pi Zero's interpreter is quicker.
SLOW_LOAD_S = 0.1
# Runs and milliseconds. ONNX's runtimes plan their memory in the second run, and are 5-20% slow for two more.
_WARMUP = {"onnx": (3, 0.2)}
_POSITIVE_ONLY = ("RSQRT", "LOG")


def is_scarce(model_format: str, budget_s: float, job_s: float) -> bool:
    """Whether compiling leaves so few jobs that a new kernel tells more than a second look at an old one."""
    return model_format == "onnx" and budget_s / job_s < 40_000


def graph_job(graph: Graph, model_format: str, burst_ms: float = 0.4, max_runs: int = 24) -> Job:
    """Short bursts are enough, since a kernel's next round tells more than its next run."""
    largest = max((sum(t.nbytes for t in (*n.op.inputs, *n.op.outputs) if t) for n in graph.nodes), default=0)
    needs_positive = model_format == "tflite" and graph.nodes[0].op.type in _POSITIVE_ONLY
    inputs = _positive_inputs(graph) if needs_positive else {}
    warmup = _WARMUP.get(model_format, (0, 0.0))
    pieces = write_model(graph, model_format)
    return Job(0, pieces, burst_ms, 2, max_runs, *warmup, inputs=inputs, activation_bytes=largest)


def _positive_inputs(graph: Graph) -> dict[str, Array]:
    """The agent's own floats are positive, but its quantised values span their whole type."""
    return {
        name: Array(dtype, shape, Fill(prod(shape), dtype, min(scale.zero_point + 1, top), top))
        for name, _, (shape, dtype, _, scale, _) in graph.inputs
        if scale and (top := int(np.iinfo(dtype).max))
    }


def reference_graph() -> Graph:
    """Timed throughout a sweep to recognise slow phases. It is all arithmetic, so that it repeats well."""
    net = Network()
    return net.graph(net.conv(net.input(1, 20, 20, 32), 32, 3))


def idle_graph() -> Graph:
    """As good as nothing: its time is that of the call itself."""
    net = Network()
    return net.graph(net.add(net.input(1, 1), net.input(1, 1)))


def minds_computed_shapes(device: Device, options: RuntimeOptions) -> bool:
    """Whether one computed shape anywhere in a model slows all of its kernels, as it does on tflite-runtime 2.14."""
    if device.runtime(options.runtime).format != "tflite":
        return False
    net = Network()
    graph = net.graph(net.depthwise(net.input(1, 56, 56, 32)))
    results = device.run(options, [graph_job(each, "tflite") for each in (graph, with_computed_shapes(graph))] * 3)
    plain, computed = (min((ns for r in results[side::2] for ns in r.samples_ns), default=0) for side in (0, 1))
    return computed > 1.3 * plain


def time_reference(device: Device, options: RuntimeOptions, rounds: int = 5, burst_ms: float = 0.4) -> Result:
    """The best of a few bursts of the reference kernel."""
    job = graph_job(reference_graph(), device.runtime(options.runtime).format, burst_ms, round(60 * burst_ms))
    results = device.run(options, [job] * 2)
    if min(result.total_ns for result in results) < SLOW_LOAD_S * 1e9:
        results += device.run(options, [job] * (rounds - 2))
    timed = [result for result in results if not result.error]
    if not timed:
        raise UserError(
            f"{device.spec} cannot run a plain convolution: {results[0].error}",
            "There, run: python -m device_agent --check",
        )
    return min(timed, key=lambda result: burst_latency(result.samples_ns))
