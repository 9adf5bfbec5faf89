"""Measures whole models: in several rounds, taking turns, so that no model sits in one slow phase."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from host.devices import Device
from host.errors import UserError
from host.measuring.jobs import graph_job, reference_graph
from host.measuring.trial import SAME_PACE, same_pace, undisturbed
from host.terminal import say
from host.writers.onnx_inline import self_contained
from predictor import ModelError
from predictor.graph import Port, format_shape
from predictor.readers import Shapes, model_bytes, model_format, read_model
from protocol import Array, Fill, Job, Result, RuntimeOptions

_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 12
_BURST_MS = 25.0
# Rounds go on until the three quickest agree this well, and until they span this long: slow phases last for seconds.
_AGREEMENT = 0.02
_SHORTEST_SPAN_S = 2.0


@dataclass(frozen=True)
class Measurement:
    latency_ms: float  # the lower quartile of the second-quickest round; the quickest may be a fluke
    median_ms: float
    p90_ms: float
    spread: float  # how much slower the median round was than that
    runs: int
    load_ms: float
    first_run_ms: float
    peak_memory_bytes: int | None
    fallback_ops: int | None = None  # those that the delegate or accelerated path did not take


def file_job(
    path: Path,
    runtime_format: str,
    shapes: Shapes = None,
    signature: str | None = None,
    arrays: Mapping[str, np.ndarray] | None = None,
) -> Job:
    """Raises a LathostError or a UserError for a file that is plainly not worth sending."""
    data = model_bytes(path)
    try:
        found = model_format(data)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    if found != runtime_format:
        raise UserError(
            f"{path} is in the {found} format, and the runtime loads {runtime_format}", "Choose another --runtime."
        )
    given = {name: array.shape for name, array in (arrays or {}).items()}
    try:
        ports = read_model(path, {**given, **(shapes or {})}, signature).inputs
    except ModelError as error:
        if not error.may_still_run:
            raise
        ports = ()  # the runtime may know an operator that lathost does not, and otherwise says what is wrong
    inputs = {name: to_array(array) for name, array in (arrays or {}).items()}
    if shapes or (ports and arrays) or any(port.tensor.is_known for port in ports):
        inputs = {port.name: _input(port, inputs.get(port.name) or inputs.get("")) for port in ports}
    return Job(0, self_contained(data, path) if found == "onnx" else (bytes(data),), inputs=inputs, signature=signature)


def to_array(array: np.ndarray) -> Array:
    return Array(array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes())


def _input(port: Port, given: Array | None) -> Array:
    shape, dtype = port.tensor.shape, port.tensor.dtype
    if given is None and port.tensor.is_known:  # a setting, such as a sample rate
        return to_array(port.tensor.values)
    if given is None:
        low, high = (0.05, 1) if dtype.startswith("float") else (0, 100) if port.tensor.quantization else (0, 0)
        return Array(dtype, shape, Fill(port.tensor.size, dtype, low, high))
    if (given.dtype, given.shape) != (dtype, shape):
        cause = f"input {port.name} takes {format_shape(shape)} {dtype}, not {format_shape(given.shape)} {given.dtype}"
        raise UserError(cause, "Save it again with that shape and type.")
    return given


def measure(
    device: Device, options: RuntimeOptions, jobs: Sequence[Job], reference_ms: float | None = None
) -> list[Measurement | str]:
    """For each job, its measurement or the reason why it does not run. A job may ask for more runs.

    Given the reference kernel's time in a sweep, rounds in which the device keeps another pace are retaken.
    """
    rounds: list[list[Result]] = [[] for _ in jobs]
    boosted: list[list[Result]] = [[] for _ in jobs]
    spent_s = 0.0
    for number in range(_MOST_ROUNDS):
        unfinished = [index for index, done in enumerate(rounds) if _needs_round(done, spent_s)]
        burst_ms = max(_BURST_MS, 1000 * _SHORTEST_SPAN_S / 6 / max(len(jobs), 1))
        timing = {"burst_ms": burst_ms, "warmup_ms": 5.0, "want_memory": number == 0, "timeout_s": 600}
        batch = [replace(_with_enough_runs(jobs[i]), id=i, **timing) for i in unfinished]  # type: ignore[arg-type]
        for result, was_boosted in _run(device, options, batch, reference_ms) if batch else ():
            (boosted if was_boosted and not result.error else rounds)[result.id].append(result)
            spent_s += result.total_ns / 1e9
    if mostly_boosted := sum(len(done) < 2 <= len(spare) for done, spare in zip(rounds, boosted)):
        say(f"{device.spec} kept a faster clock than in the sweep, so {mostly_boosted} of the models measure low.")
    usable = (done if len(done) > 1 else [*spare, *done] for done, spare in zip(rounds, boosted))
    return [done[-1].error or _summary(done) for done in usable]


def _run(
    device: Device, options: RuntimeOptions, jobs: Sequence[Job], reference_ms: float | None
) -> list[tuple[Result, bool]]:
    """Each job's result, and whether the clock was boosted."""
    if reference_ms is None:
        return [(result, False) for result in device.run(options, jobs)]
    reference = graph_job(reference_graph(), device.runtime(options.runtime).format)
    results = device.run(
        options, [reference, reference, *(each for job in jobs for each in (job, reference, reference))]
    )
    # Of two references in a row, the first may still suffer from the model before it.
    paces = [min(map(_pace_ms, pair)) / reference_ms for pair in zip(results[::3], results[1::3])]
    return [
        (replace(result, disturbed=result.disturbed or not all(map(same_pace, around))), min(around) < 1 / SAME_PACE)
        for result, around in zip(results[2::3], pairwise(paces))
    ]


def _pace_ms(result: Result) -> float:
    return undisturbed(result.samples_ns) / 1e6 if result.samples_ns else float("inf")


def _with_enough_runs(job: Job) -> Job:
    runs = max(job.min_runs, 3)
    return replace(job, min_runs=runs, max_runs=max(runs, 200_000), warmup_runs=max(job.warmup_runs, 1))


def _needs_round(done: Sequence[Result], spent_s: float) -> bool:
    if done and done[-1].error:
        return False
    clean = sorted(undisturbed(result.samples_ns) for result in done if not result.disturbed)
    return len(clean) < _FEWEST_ROUNDS or spent_s < _SHORTEST_SPAN_S * 0.9 or clean[2] > clean[0] * (1 + _AGREEMENT)


def _summary(done: Sequence[Result]) -> Measurement:
    by_round = sorted(undisturbed(result.samples_ns) for result in done)
    latency_ns = by_round[1]
    samples = np.concatenate([result.samples_ns for result in done])
    median_ns, p90_ns = np.quantile(samples, [0.5, 0.9]).tolist()
    return Measurement(
        latency_ms=latency_ns / 1e6,
        median_ms=median_ns / 1e6,
        p90_ms=p90_ns / 1e6,
        spread=round(float(np.median(by_round)) / latency_ns - 1, 4),
        runs=len(samples),
        load_ms=done[0].load_ns / 1e6,
        first_run_ms=done[0].first_run_ns / 1e6,
        peak_memory_bytes=done[0].peak_memory_bytes,
        fallback_ops=done[0].fallback_ops,
    )
