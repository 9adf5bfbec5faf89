"""Measures whole models: in several rounds, taking turns, so that no model sits in one slow phase."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from host.devices import Device
from host.measuring.repeats import MODELS, DeviceBusy, Repeats
from host.measuring.rounds import Task
from host.system.errors import UserError
from host.workspace.trials import MODEL, Round, Trial, latency_of
from protocol import Job, Result, RuntimeOptions

_FEWEST_RUNS = 3  # in one round
_WARMUP_MS = 5.0
_TIMEOUT_S = 600


@dataclass(frozen=True)
class Measurement:
    latency_ms: float
    median_ms: float  # of all runs in the clean rounds, as is the next
    p90_ms: float
    spread: float  # how much slower the median round was than `latency_ms`
    runs: int
    load_ms: float
    first_run_ms: float
    peak_memory_bytes: int | None
    fallback_ops: int | None  # those that the delegate or accelerated path did not take
    reference_ms: float | None  # the reference kernel's time at the pace at which the device gave `latency_ms`


def measure(
    device: Device,
    options: RuntimeOptions,
    jobs: Sequence[Job],
    reference_ms: float | None = None,
    doubt_s: Callable[[int, Measurement], float] | None = None,
) -> list[Measurement | UserError]:
    """For each job, its measurement or the reason why it has none, which may be DeviceBusy.

    Given the reference kernel's time in a sweep, rounds in which the device keeps another pace are retaken.
    `doubt_s` takes a job's index and its measurement so far, and says for how long it is worth retaking.
    """
    repeats = Repeats(device, options, MODELS, reference_ms)
    tasks = [Task(Trial(MODEL, str(index), ()), [_for_first_round(job)], 0.0) for index, job in enumerate(jobs)]
    results: list[list[Result]] = [[] for _ in jobs]

    def outcome(task: Task) -> Measurement | UserError:
        if task.error:
            return UserError(f"it does not run on {device.spec}: {task.error}")
        rounds, own = repeats.usable_rounds(task.trial), results[int(task.trial.source)]
        if not rounds:
            return DeviceBusy.throughout(device, "it")
        bursts = [result for timed, result in zip(task.trial.rounds, own) if timed in rounds]
        return _summary(rounds, bursts, own[0], repeats.has_reference)

    def doubt_about(task: Task) -> float:
        found = outcome(task) if doubt_s else None
        return doubt_s(int(task.trial.source), found) if doubt_s and isinstance(found, Measurement) else 0.0

    for settled in repeats.run(tasks, doubt_about) if tasks else ():
        for trial, _, timed, _ in settled.outcomes:
            results[int(trial.source)] += timed
            task = tasks[int(trial.source)]
            task.jobs = [replace(task.jobs[0], want_memory=False)]  # asking empties the heap, which slows the next load
    return list(map(outcome, tasks))


def _for_first_round(job: Job) -> Job:
    """With the runs that a round of a whole model needs at least. A job may ask for more."""
    return replace(
        job,
        min_runs=max(job.min_runs, _FEWEST_RUNS),
        warmup_runs=max(job.warmup_runs, 1),
        warmup_ms=_WARMUP_MS,
        timeout_s=_TIMEOUT_S,
        want_memory=True,
    )


def _summary(rounds: Sequence[Round], bursts: Sequence[Result], first: Result, has_reference: bool) -> Measurement:
    times_ns = np.maximum([each.latencies_ns[0] for each in rounds], 1)
    latency_ns = float(latency_of(times_ns))
    samples = np.concatenate([result.samples_ns for result in bursts])
    median_ns, p90_ns = np.quantile(samples, [0.5, 0.9]).tolist()
    # A clock may step up and down within seconds, so only a round and the reference beside it are comparable.
    references_per_run = float(np.median(times_ns / [each.reference_ns for each in rounds]))
    return Measurement(
        latency_ms=latency_ns / 1e6,
        median_ms=median_ns / 1e6,
        p90_ms=p90_ns / 1e6,
        spread=round(float(np.median(times_ns)) / latency_ns - 1, 4),
        runs=len(samples),
        load_ms=first.load_ns / 1e6,
        first_run_ms=first.first_run_ns / 1e6,
        peak_memory_bytes=first.peak_memory_bytes,
        fallback_ops=first.fallback_ops,
        reference_ms=latency_ns / references_per_run / 1e6 if has_reference else None,
    )
