"""A whole sweep of one target: check the devices, measure within the budget, fit."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from host.devices import Device
from host.errors import UserError
from host.fitting.corrections import extend
from host.fitting.fit import ROUGH, fit, samples_of
from host.fitting.fusions import pooled_rounds, rule_of
from host.measuring.jobs import minds_computed_shapes, time_reference
from host.measuring.targets import evidence_ms
from host.measuring.trial import KERNEL, PROBE, Pace, Trial, undisturbed
from host.sweeping.compiles import cuts_for, load_s, packs_for
from host.sweeping.cut import cut_trials
from host.sweeping.onnx_probes import onnx_probe_trials
from host.sweeping.probes import probe_trials
from host.sweeping.runner import Clock, Runner
from host.sweeping.schedule import Schedule
from host.sweeping.supply import Offer, Supply
from host.terminal import format_duration, printable, say
from host.workspace import Series, Sweep
from predictor import Graph, Predictor
from predictor.fusion import UNDECIDED
from predictor.precision import PRECISIONS
from protocol import RuntimeOptions

DEFAULT_BUDGET_S = 300.0
LONGEST_DEFAULT_BUDGET_S = 1200.0
# The default budget is plenty for a device that loads and times the reference kernel in this long, as a Pi 5 might.
_QUICK_JOB_S = 0.004
# When, as shares of the budget, a rough fit says where the errors are.
_STEERING_POINTS = (0.25, 0.55)
# A device further than this from the stored reference time is in another state, and its samples must not be mixed in.
_MOST_DRIFT = 0.2
_PATIENCE_S = 30
_LONGEST_CUT_SWEEP_S = 120.0


@dataclass(frozen=True)
class Bench:
    """Identical devices, and where their samples go."""

    devices: Sequence[Device]
    options: RuntimeOptions
    series: Series
    clock: Clock = Clock()  # noqa: RUF009 (it is frozen)

    @property
    def name(self) -> str:
        return ", ".join(device.spec for device in self.devices)


def sweep(bench: Bench, budget_s: float | None = None, precisions: Collection[str] = PRECISIONS) -> Predictor:
    series, info = bench.series, bench.devices[0].info
    job_s = _check_reference(bench, series.pace().usual_ns)
    stored = series.interrupted()
    if stored:
        stored = stored._replace(budget_s=budget_s or stored.budget_s)
        say(f"Resuming the sweep of {series.target}: {format_duration(max(stored.budget_s - stored.spent_s, 0))} left.")
    else:
        stretched_s = min(max(DEFAULT_BUDGET_S * job_s / _QUICK_JOB_S, DEFAULT_BUDGET_S), LONGEST_DEFAULT_BUDGET_S)
        stored = series.begin(budget_s or stretched_s, info)
        why = (
            ", longer than usual because the device is slow" if not budget_s and stretched_s > DEFAULT_BUDGET_S else ""
        )
        say(f"Sweeping {series.target} for {format_duration(stored.budget_s)}{why}.")

    device_s = stored.budget_s * len(bench.devices)
    seed = random.getrandbits(64)
    supply = Supply(precisions, device_s, job_s, info.memory_bytes, series.counts(KERNEL), seed, series.target)
    packs = packs_for(bench.devices[0], bench.options, series, precisions, device_s, job_s)
    supply.minds_computed_shapes = not packs and minds_computed_shapes(bench.devices[0], bench.options)
    schedule = packs or Schedule(
        supply.next, supply.learn, _open_probes(series, precisions), series.target.model_format, device_s, job_s
    )
    runner = Runner(bench.devices, bench.options, series, stored, schedule, bench.clock)
    points = deque(share * stored.budget_s for share in _STEERING_POINTS if stored.budget_s >= 20)
    reconnects = [device.reconnects for device in bench.devices]

    with _progress(bench, stored.budget_s) as bar:

        def between_batches() -> None:
            bar.update(min(runner.spent_s, stored.budget_s) - bar.n)
            if reconnects != (now := [device.reconnects for device in bench.devices]):
                reconnects[:] = now
                _check_reference(bench, schedule.pace.usual_ns)
            if points and runner.spent_s > points[0] and series.counts(KERNEL):
                points.popleft()
                runner.fill(5)
                supply.steer(fit(series, ROUGH))

        runner.run(stored.budget_s - _fitting_s(stored.budget_s), between_batches)
    predictor = fit(series)
    series.finish(stored)  # only now, so that after a Ctrl-C in the fit the same command just fits
    return predictor


def sweep_for(bench: Bench, predictor: Predictor, graphs: Sequence[Graph], budget_s: float | None = None) -> Predictor:
    """Extends the predictor with the models' own kernels, each timed alone."""
    reference_ms = evidence_ms(predictor, "reference_ms")
    job_s = _check_reference(bench, (reference_ms or float("inf")) * 1e6)
    trials = cut_trials(graphs, predictor)
    stored = bench.series.begin(
        budget_s or _LONGEST_CUT_SWEEP_S * max(len(graphs) / 10, 1), bench.devices[0].info, finished=True
    )
    say(f"Timing {len(trials)} kernels cut from {len(graphs)} model{'s' * (len(graphs) != 1)} on {bench.name}.")
    _time_all(bench, stored, trials, predictor, job_s)
    timed = [trial for trial in trials if trial.rounds]
    failures = bench.series.failures()
    for name in sorted({trial.source for trial in trials} - {trial.source for trial in timed} - set(predictor.kernels)):
        say(printable(f"{name} could not be timed: {failures.get(name, 'the budget ran out, or it cannot run alone')}"))
    call_ms = evidence_ms(predictor, "call_ms") or predictor.context.invoke_ms
    # These few seconds may all fall in one phase, so the pace to hold them to is the predictor's.
    pace = Pace.at(reference_ms * 1e6) if reference_ms else bench.series.pace()
    return extend(predictor, samples_of(timed, pace, call_ms, predictor))


def _time_all(bench: Bench, stored: Sweep, trials: Sequence[Trial], predictor: Predictor, job_s: float) -> None:
    guesses = predictor.predict_many((trial.graphs[0] for trial in trials), partial=True)
    offers = (Offer(trial, job_s + 4 * guess.latency_ms / 1e3) for trial, guess in zip(trials, guesses))
    schedule = cuts_for(bench.devices[0], bench.options, trials, guesses, job_s) or Schedule(
        lambda: next(offers, None), lambda *_: None, (), predictor.target.model_format, 10.0, job_s
    )
    with tqdm(total=len(trials), unit="kernel", disable=None, leave=False) as bar:
        runner = Runner(bench.devices, bench.options, bench.series, stored, schedule, bench.clock)
        runner.run(stored.budget_s, lambda: bar.update(sum(len(trial.rounds) > 1 for trial in trials) - bar.n))


def _progress(bench: Bench, budget_s: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    return tqdm(total=budget_s, desc=bench.name, bar_format=layout, disable=None, leave=False, smoothing=0.05)


def _fitting_s(budget_s: float) -> float:
    """Kept back for the final fit, whose time grows with the samples up to a limit."""
    return min(2 + 0.16 * budget_s, 0.3 * budget_s, 13)


def _open_probes(series: Series, precisions: Collection[str]) -> list[Trial]:
    earlier = pooled_rounds(series.trials(PROBE))
    swept = {*precisions, *(["float32"] if {"float16", "dynamic"} & {*precisions} else [])}
    trials = list(probe_trials(swept)) or list(probe_trials(["float32"]))[:1]  # one is needed, to time an idle call
    if series.target.model_format == "onnx":
        trials = list(onnx_probe_trials(series.target, {*swept, "float32"}))
    return [trial for trial in trials if rule_of(trial.source, earlier.get(trial.source, [])).verdict == UNDECIDED]


def _check_reference(bench: Bench, expected_ns: float) -> float:
    """Waits for every device to be as fast as it was before, if it was timed before. Returns a small job's cost."""
    for device in bench.devices:
        for _ in range(_PATIENCE_S):
            result = time_reference(device, bench.options)
            drift = undisturbed(result.samples_ns) / expected_ns - 1
            if expected_ns == float("inf") or abs(drift) <= _MOST_DRIFT:
                break
            bench.clock.sleep(1)
        else:
            raise UserError(
                f"{device.spec} now takes {1 + drift:.0%} of its earlier time for the reference kernel",
                "Let it cool and stop other programs on it, or start a new set of samples with --fresh.",
            )
    return load_s(device, bench.options, result.total_ns / 1e9)
