"""The performance stage: times or predicts one target's cells, and judges each against its baseline and limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from host.devices import Device
from host.measuring.alone import alone
from host.measuring.bench import Measurement, measure
from host.measuring.comparing import BAND, RESOLUTION_MS, Change, compare_in_turns
from host.measuring.layers import measure_kernels
from host.measuring.repeats import DeviceBusy
from host.scoring.latency import over_limit
from host.suites.cell_result import CellResult
from host.suites.changes import Timer, changed_layers
from host.suites.declared import declared_interface
from host.suites.verdicts import Timing, against_stored, drift, is_lost_in_noise, verdict_of
from host.suites.workload import Describe, Workload, describe_by_runtime, made_up_workload
from host.system.errors import UserError
from host.system.terminal import format_ms
from host.workspace.history import IMPROVED, NO_BASELINE, PASS, PERFORMANCE, REGRESSED, SIMILAR, Baseline
from predictor import LathostError, Prediction, Predictor, read_model
from predictor.graph import Operation
from protocol import Job, RuntimeOptions

# Slow phases last for seconds, so a cell that would fail gets this long to show its old time once.
_PATIENCE_S = 10.0


def time_cells(device: Device, options: RuntimeOptions, outcomes: Sequence[CellResult], accept: bool) -> None:
    def job_of(outcome: CellResult, workload: Workload) -> Job:
        model = outcome.cell.model
        return replace(workload.job(device, options), warmup_runs=model.warmup, min_runs=max(model.runs, 1))

    def compare(outcome: CellResult, new: Job, old: Workload) -> Change:
        return compare_in_turns(device, options, job_of(outcome, old), new)

    jobs = [job_of(outcome, outcome.loaded) for outcome in outcomes]
    measured = measure(device, options, jobs, doubt_s=lambda index, found: _doubt_s(outcomes[index], _timing(found)))
    for outcome, job, found in zip(outcomes, jobs, measured):
        with outcome.guarding(PERFORMANCE):
            if not isinstance(found, Measurement):
                raise found
            timing, most_ms = _timing(found), outcome.cell.max_latency_ms
            excess = None
            if most_ms is not None and timing.latency_ms > most_ms:
                excess = f"{format_ms(timing.latency_ms)}, over the limit of {most_ms:g} ms"
            old, change = _against_old_file(
                outcome, describe_by_runtime(device, options), partial(compare, outcome, job)
            )
            _judge(outcome, timing, excess, old, change, partial(measure_kernels, device, options), accept)


def predict_cells(predictor: Predictor, outcomes: Sequence[CellResult], accept: bool) -> None:
    """The baseline's file is predicted afresh, so a new predictor is never taken for a change in the model."""

    def predict(workload: Workload) -> Prediction:
        return predictor.predict(workload.path, shapes=workload.reader_shapes, signature=workload.signature)

    def compare(new: Prediction, old: Workload) -> Change:
        return Change(new.latency_ms / predict(old).latency_ms - 1, 0.0)

    def layers_ms(ops: Sequence[Operation]) -> list[float | None]:
        return [each.latency_ms for each in predictor.predict_many(map(alone, ops), partial=True)]

    for outcome in outcomes:
        with outcome.guarding(PERFORMANCE):
            found = predict(outcome.loaded)
            excess = over_limit(found, outcome.cell.max_latency_ms)
            old, change = _against_old_file(outcome, declared_interface, partial(compare, found))
            _judge(
                outcome, Timing(found.latency_ms, 0.0, None), excess and f"it {excess}", old, change, layers_ms, accept
            )


def _timing(found: Measurement) -> Timing:
    return Timing(found.latency_ms, found.spread, found.reference_ms)


def _doubt_s(outcome: CellResult, timing: Timing) -> float:
    """For how long a cell is retaken that, as measured so far, is over its limit or not as fast or slow as it was."""
    if timing.latency_ms > (outcome.cell.max_latency_ms or math.inf):
        return _PATIENCE_S
    if not outcome.baseline or not outcome.baseline.alike:
        return 0.0
    change = against_stored(timing, outcome.baseline.alike)
    if verdict_of(change) == REGRESSED or is_lost_in_noise(change, timing.latency_ms):
        return _PATIENCE_S
    # A short wait keeps most slow phases out of the history, and tells a gain from a step of the clock.
    is_slower = change.share > max(BAND, RESOLUTION_MS / timing.latency_ms)
    return _PATIENCE_S / 10 if is_slower or change.is_real else 0.0


def _against_old_file(
    outcome: CellResult, describe: Describe, compare: Callable[[Workload], Change]
) -> tuple[Workload | None, Change | None]:
    """The baseline's model and the change from it, if that is another file which can still be run."""
    baseline, new = outcome.baseline, outcome.loaded
    if baseline is None or baseline.model_path is None or baseline.model_hash == outcome.record.model_hash:
        return None, None
    # It gets the cell's own inputs where it takes the same. They may also have had other names.
    for shapes in (outcome.cell.model.shapes, {}) if outcome.cell.model.shapes else ({},):
        try:
            interface = describe(baseline.model_path, shapes, new.signature)
            if interface.inputs == new.interface.inputs:
                old = replace(new, path=baseline.model_path, interface=interface, samples=new.samples[:1])
            else:
                old = made_up_workload(baseline.model_path, new.signature, interface)
            return old, compare(old)
        except DeviceBusy:
            raise
        except (UserError, LathostError):
            continue
    return None, None


def _judge(
    outcome: CellResult,
    timing: Timing,
    excess: str | None,
    old: Workload | None,
    between_files: Change | None,
    time_ms: Timer,
    accept: bool,
) -> None:
    """`excess` says by how much the cell is over its limit, if it is."""
    baseline = outcome.baseline
    outcome.update(**timing._asdict())
    if baseline is None:
        outcome.update(verdict=NO_BASELINE, is_baseline=True)
        _conclude(outcome, [excess], failed=bool(excess))
        return
    is_another_file = baseline.model_hash != outcome.record.model_hash
    # Where the baseline's file cannot be run, the times that it gave stand in for it.
    earlier = baseline.own if is_another_file and between_files is None else baseline.alike
    stored = against_stored(timing, earlier) if earlier else None
    file_decides = between_files is not None and (between_files.is_real or stored is None)
    change = between_files if file_decides else stored
    if change is None:
        outcome.update(verdict=NO_BASELINE, is_baseline=accept)
        unjudged = _lost_baseline(baseline) if is_another_file and not accept else None
        cause = unjudged or ("accepted" if is_another_file else "the target or the input shapes are new")
        _conclude(outcome, [excess, cause], failed=bool(excess or unjudged))
        return
    if is_lost_in_noise(change, timing.latency_ms) and not accept:
        slower = f"{change.share:.0%} slower than at {baseline.commit}, with noise of {change.noise:.0%}"
        raise DeviceBusy(f"the device is too busy or hot to tell: it is {slower}; if it has changed for good, --accept")

    verdict = verdict_of(change)
    is_new_best = is_another_file and verdict == IMPROVED and (file_decides or between_files is None)
    outcome.update(verdict=verdict, change=change.share, noise=change.noise, is_baseline=accept or is_new_best)
    if file_decides:
        note = _change_note(change, baseline)
    elif is_another_file and between_files is None:
        note = _change_note(change, baseline, ", by its stored times")
    else:
        note = _change_note(change, baseline, ", and the model file is not the cause")
    if not note and change.share > BAND and not file_decides and (drifted := drift(timing, earlier)) > BAND:
        note = f"the whole device is {drifted:.0%} slower than it was: it may be hot or busy"
    if old and file_decides and verdict != SIMILAR:
        _blame_layers(outcome, old, time_ms)
    accepted = "accepted" if verdict == REGRESSED and accept else None
    _conclude(outcome, [note, excess, accepted], failed=bool(excess) or (verdict == REGRESSED and not accept))


def _change_note(change: Change, baseline: Baseline, ending: str = "") -> str | None:
    direction = "slower" if change.share > 0 else "faster"
    return f"{abs(change.share):.1%} {direction} than at {baseline.commit}{ending}" if change.is_real else None


def _blame_layers(outcome: CellResult, old: Workload, time_ms: Timer) -> None:
    with suppress(LathostError, DeviceBusy):  # a model that lathost cannot follow has no layers to show
        before, after = (read_model(each.path, each.reader_shapes, each.signature) for each in (old, outcome.loaded))
        outcome.update(layers=changed_layers(before, after, time_ms))


def _lost_baseline(baseline: Baseline) -> str:
    cause = "is missing from the workspace" if baseline.model_path is None else "cannot be run here"
    return (
        f"it cannot be compared with its baseline at {baseline.commit}: that model's file {cause}, and it has no "
        "stored times on this target with these inputs\n  To make this run the baseline, repeat it with --accept"
    )


def _conclude(outcome: CellResult, notes: Sequence[str | None], failed: bool) -> None:
    message = "; ".join(filter(None, notes))
    if failed:
        outcome.fail(PERFORMANCE, message)
    else:
        outcome.stages[PERFORMANCE] = PASS
        outcome.update(message=message)
