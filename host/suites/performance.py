"""The performance stage: times or predicts one target's cells, and judges each against its baseline and limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from host.devices import Device
from host.errors import UserError
from host.measuring.bench import Measurement, measure
from host.measuring.jobs import graph_job, reference_graph
from host.measuring.layers import measure_kernels
from host.suites.changes import Timer, changed_layers
from host.suites.interface import read_interface
from host.suites.outcome import Outcome
from host.suites.samples import made_up
from host.suites.verdicts import (
    BAND,
    RESOLUTION_MS,
    Change,
    Retake,
    Timing,
    against_stored,
    beside_reference,
    drift,
    duel,
)
from host.suites.workload import Workload
from host.sweeping.cut import alone
from host.terminal import format_ms
from host.workspace.history import IMPROVED, NO_BASELINE, PASS, PERFORMANCE, REGRESSED, SIMILAR
from host.writers import Unwritable
from predictor import LathostError, Predictor, read_model
from predictor.graph import Operation
from protocol import Job, RuntimeOptions

# Slow phases last for seconds, so a cell that would fail gets this long to show its old time once.
_PATIENCE_S = 10.0


def time_cells(device: Device, options: RuntimeOptions, outcomes: Sequence[Outcome], accept: bool) -> None:
    model_format, reference = device.runtime(options.runtime).format, None
    with suppress(Unwritable):
        reference = graph_job(reference_graph(), model_format)
    jobs = [_job(outcome, outcome.loaded, model_format) for outcome in outcomes]
    timed = []
    for outcome, job, found in zip(outcomes, jobs, measure(device, options, jobs)):
        if isinstance(found, Measurement):
            outcome.update(latency_ms=found.latency_ms, spread=found.spread)
            timed.append((outcome, job))
        else:
            outcome.fail(PERFORMANCE, f"it stopped running on {device.spec}: {found}")
    for (outcome, _), rounds in zip(
        timed, beside_reference(device, options, [Retake(job) for _, job in timed], reference)
    ):
        outcome.update(reference_ms=_timing(outcome).latency_ms / rounds.ratio if rounds and rounds.ratio else None)
    suspects = [(outcome, retake) for outcome, job in timed if (retake := _retake(outcome, job))]
    for (outcome, _), rounds in zip(
        suspects, beside_reference(device, options, [each for _, each in suspects], reference)
    ):
        if rounds:
            least_ms = min(rounds.least_ms, _timing(outcome).latency_ms)
            outcome.update(
                latency_ms=least_ms, spread=rounds.spread, reference_ms=rounds.ratio and least_ms / rounds.ratio
            )
    for outcome, job in zip(outcomes, jobs):
        if not outcome.failed:
            old, rival = _old_version(outcome), None
            with suppress(UserError, LathostError):  # the baseline is of another format
                rival = _job(outcome, old, model_format) if old else None
            change = duel(device, options, rival, job) if rival else None
            _judge(outcome, old, change, partial(measure_kernels, device, options), accept)


def predict_cells(predictor: Predictor, outcomes: Sequence[Outcome], accept: bool) -> None:
    """The baseline's file is predicted afresh, so a new predictor is never taken for a change in the model."""

    def latency_ms(workload: Workload) -> float:
        return predictor.predict(workload.path, shapes=workload.shapes, signature=workload.signature).latency_ms

    def layers_ms(ops: Sequence[Operation]) -> list[float | None]:
        return [each.latency_ms for each in predictor.predict_many(map(alone, ops), partial=True)]

    for outcome in outcomes:
        with outcome.guarding(PERFORMANCE):
            outcome.update(latency_ms=latency_ms(outcome.loaded), spread=0.0)
            old, change = _old_version(outcome), None
            with suppress(LathostError):
                change = Change(_timing(outcome).latency_ms / latency_ms(old) - 1, 0.0) if old else None
            _judge(outcome, old, change, layers_ms, accept)


def _job(outcome: Outcome, workload: Workload, model_format: str) -> Job:
    model = outcome.cell.model
    return replace(workload.job(model_format), warmup_runs=model.warmup, min_runs=max(model.runs, 1))


def _timing(outcome: Outcome) -> Timing:
    return Timing(outcome.record.latency_ms or 0.0, outcome.record.spread or 0.0, outcome.record.reference_ms)


def _stored_change(outcome: Outcome) -> Change | None:
    baseline = outcome.baseline
    return against_stored(_timing(outcome), baseline.alike) if baseline and baseline.alike else None


def _retake(outcome: Outcome, job: Job) -> Retake | None:
    """For a cell which, as first measured, is over its limit or not as fast or slow as it was."""
    latency_ms, change, most_ms = _timing(outcome).latency_ms, _stored_change(outcome), outcome.cell.max_latency_ms
    if change and change.verdict == IMPROVED and latency_ms <= (most_ms or math.inf):
        return Retake(job, 0.0, _PATIENCE_S / 10)  # more pairs tell a gain from a step of the clock
    usual_ms = latency_ms / (1 + change.share) if change else math.inf
    goal_ms = min(most_ms or math.inf, usual_ms + max(BAND * usual_ms, RESOLUTION_MS))
    would_fail = latency_ms > (most_ms or math.inf) or (change and change.verdict == REGRESSED)
    # Where the noise explains it, a short wait still keeps most slow phases out of the history.
    return Retake(job, goal_ms, _PATIENCE_S if would_fail else _PATIENCE_S / 10) if latency_ms > goal_ms else None


def _old_version(outcome: Outcome) -> Workload | None:
    """The baseline's model, if it is another file. It gets the cell's inputs where it takes the same."""
    baseline, new = outcome.baseline, outcome.loaded
    if baseline is None or baseline.model_hash == new.model_hash:
        return None
    shapes = outcome.cell.model.shapes
    for given in (shapes, None) if shapes else (None,):  # its inputs may have had other names
        with suppress(UserError, LathostError):
            interface = read_interface(baseline.model_path, given, new.signature)
            samples = new.samples[:1] if interface.inputs == new.interface.inputs else [made_up(interface.inputs)]
            return Workload(baseline.model_path, new.signature, interface, samples, baseline.model_hash)
    return None


def _judge(outcome: Outcome, old: Workload | None, between_files: Change | None, time_ms: Timer, accept: bool) -> None:
    baseline, stored, timing = outcome.baseline, _stored_change(outcome), _timing(outcome)
    file_decides = between_files is not None and (between_files.verdict != SIMILAR or stored is None)
    change = between_files if file_decides else stored
    # Without a file to compare with, nothing would ever be judged again.
    lost = baseline is None or (baseline.model_hash != outcome.loaded.model_hash and between_files is None)
    verdict = change.verdict if change else NO_BASELINE
    outcome.update(verdict=verdict, is_baseline=accept or lost or (file_decides and verdict == IMPROVED))
    notes = []
    if baseline and change:
        outcome.update(change=change.share, noise=change.noise)
        if verdict != SIMILAR:
            notes.append(
                f"{abs(change.share):.1%} {'slower' if change.share > 0 else 'faster'} than at {baseline.commit}"
            )
            notes[-1] += "" if file_decides else ", and the model file is not the cause"
        elif change.share > BAND and not file_decides and (slower := drift(timing, baseline.alike)) > BAND:
            notes.append(f"the whole device is {slower:.0%} slower than it was: it may be hot or busy")
    elif baseline:
        notes.append("its baseline's model cannot be run here" if lost else "the target or the input shapes are new")
    if old and file_decides and verdict != SIMILAR:
        with suppress(LathostError):  # a model that lathost cannot follow has no layers to show
            before, after = (read_model(each.path, each.shapes, each.signature) for each in (old, outcome.loaded))
            outcome.update(layers=changed_layers(before, after, time_ms))
    most_ms = outcome.cell.max_latency_ms
    over_limit = most_ms is not None and timing.latency_ms > most_ms
    if over_limit:
        notes.append(f"{format_ms(timing.latency_ms)}, over the limit of {most_ms:g} ms")
    if over_limit or (verdict == REGRESSED and not accept):
        outcome.fail(PERFORMANCE, "; ".join(notes))
    else:
        outcome.stages[PERFORMANCE] = PASS
        outcome.update(message="; ".join(notes + ["accepted"] * (verdict == REGRESSED)))
