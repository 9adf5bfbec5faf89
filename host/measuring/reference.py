"""Small timings that tell what kind of runtime a device has, and how fast it is just now."""

from __future__ import annotations

from dataclasses import replace

from host.devices import Device
from host.measuring.targets import backend_on
from host.networks.fixed import reference_graph
from host.system.errors import UserError
from host.workspace.trials import burst_latency
from predictor import Network
from predictor.precision import convert
from predictor.resolve import with_computed_shapes
from protocol import Result, RuntimeOptions

# A runtime that takes this long over one small convolution is compiling it: even a Pi Zero's interpreter is quicker.
SLOW_LOAD_S = 0.1


def minds_computed_shapes(device: Device, options: RuntimeOptions) -> bool:
    """Whether one computed shape anywhere in a model slows all of its kernels, as it does on tflite-runtime 2.14."""
    backend = backend_on(device, options)
    if not backend.may_mind_computed_shapes:
        return False
    net = Network()
    graph = net.graph(net.depthwise(net.input(1, 56, 56, 32)))
    results = device.run(options, [backend.job(each) for each in (graph, with_computed_shapes(graph))] * 3)
    plain, computed = (min((ns for r in results[side::2] for ns in r.samples_ns), default=0) for side in (0, 1))
    return computed > 1.3 * plain


def time_reference(device: Device, options: RuntimeOptions, rounds: int = 5, burst_ms: float = 0.4) -> Result:
    """The best of a few bursts of the reference kernel."""
    job = backend_on(device, options).job(reference_graph(), burst_ms, round(60 * burst_ms))
    results = device.run(options, [job] * 2)
    if min(result.total_ns for result in results) < SLOW_LOAD_S * 1e9:
        results += device.run(options, [job] * (rounds - 2))
    timed = [result for result in results if not result.error]
    if not timed:
        raise UserError(
            f"{device.spec} cannot run a plain convolution: {results[0].error}",
            "There, run: python -m device_agent --check",
        )
    best = min(timed, key=lambda result: burst_latency(result.samples_ns))
    # The best burst may have followed a cold load, whose cost would make the device look slow.
    return replace(best, total_ns=min(result.total_ns for result in timed))


def load_s(device: Device, options: RuntimeOptions, job_s: float) -> float:
    """What a small job costs, given that of the reference kernel.

    Many NPUs take only integer models, and leave that float kernel to the CPU, which compiles nothing.
    """
    if not options.settings or job_s >= SLOW_LOAD_S:
        return job_s
    job = backend_on(device, options).job(convert(reference_graph(), "int8"))
    integer_s = min(result.total_ns for result in device.run(options, [job, job])) / 1e9
    return integer_s if integer_s >= SLOW_LOAD_S else job_s
