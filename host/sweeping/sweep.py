"""A whole sweep of one target: check the devices, measure within the budget, fit."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from tqdm import tqdm

from host.backends import backend_of
from host.devices import Device
from host.fitting.fit import ROUGH, fit
from host.measuring.reference import load_s, minds_computed_shapes, time_reference
from host.sweeping.packed_models import PackedModels
from host.sweeping.probes import probe_trials, undecided
from host.sweeping.runner import Clock, Runner
from host.sweeping.sampler import Sampler
from host.sweeping.schedule import Schedule
from host.sweeping.slow_compiler import SlowCompilerSchedule, needs_packs
from host.system.errors import UserError
from host.system.terminal import format_duration, say
from host.workspace import Series
from host.workspace.trials import KERNEL, MOST_DRIFT, NETWORK, burst_latency
from predictor import Predictor
from predictor.precision import PRECISIONS
from protocol import RuntimeOptions

DEFAULT_BUDGET_S = 300.0
LONGEST_DEFAULT_BUDGET_S = 1200.0
# The default budget is plenty for a device that loads and times the reference kernel in this long, as a Pi 5 might.
_QUICK_JOB_S = 0.004
# When, as shares of the budget, a rough fit says where the errors are.
_STEERING_POINTS = (0.25, 0.55)
_PATIENCE_S = 30


class Drifted(UserError):
    """The device is in another state than when it was timed before, so the samples must not be mixed."""


@dataclass(frozen=True)
class SweepSetup:
    """Identical devices, and where their samples go."""

    devices: Sequence[Device]
    options: RuntimeOptions
    series: Series
    clock: Clock = Clock()  # noqa: RUF009 (it is frozen)

    @property
    def name(self) -> str:
        return ", ".join(device.spec for device in self.devices)


def sweep(
    setup: SweepSetup,
    budget_s: float | None = None,
    precisions: Collection[str] = PRECISIONS,
    reference_ms: float | None = None,
    seed: int | None = None,
) -> Predictor:
    """`reference_ms` is the reference kernel's time in a predictor that the result is to be merged with."""
    series, info = setup.series, setup.devices[0].info
    job_s = _check_series(setup, reference_ms)
    resumed = series.interrupted()
    stretched_s = min(max(DEFAULT_BUDGET_S * job_s / _QUICK_JOB_S, DEFAULT_BUDGET_S), LONGEST_DEFAULT_BUDGET_S)
    is_stretched = not budget_s and stretched_s > DEFAULT_BUDGET_S
    budget_s = budget_s or (resumed.budget_s if resumed else stretched_s)

    # This may refuse the sweep, so nothing is stored before it.
    schedule, sampler = _schedule(setup, budget_s * len(setup.devices), job_s, precisions, _seed_for(series, seed))
    if resumed:
        stored = resumed._replace(budget_s=budget_s)
        say(f"Resuming the sweep of {series.target}: {format_duration(max(budget_s - stored.spent_s, 0))} left.")
    else:
        stored = series.begin(budget_s, info)
        why = ", longer than usual because the device is slow" if is_stretched else ""
        say(f"Sweeping {series.target} for {format_duration(budget_s)}{why}.")
    runner = Runner(setup.devices, setup.options, series, stored, schedule, setup.clock)
    points = deque(share * stored.budget_s for share in _STEERING_POINTS if stored.budget_s >= 20)
    reconnects = [device.reconnects for device in setup.devices]

    with _progress(setup, stored.budget_s) as bar:

        def between_batches() -> None:
            bar.update(min(runner.spent_s, stored.budget_s) - bar.n)
            if reconnects != (now := [device.reconnects for device in setup.devices]):
                reconnects[:] = now
                check_reference(setup, schedule.pace.usual_ns)
            if sampler and points and runner.spent_s > points[0]:
                points.popleft()
                runner.fill(5)
                with suppress(UserError):  # no sample so far was undisturbed
                    sampler.steer(fit(series, ROUGH))

        runner.run(stored.budget_s - _fitting_s(stored.budget_s), between_batches)
    try:
        predictor = fit(series)
    except UserError:
        series.finish(stored)  # its budget is spent, so resuming it would only fail again
        raise
    series.finish(stored)  # only now, so that after a Ctrl-C in the fit the same command just fits
    return predictor


def _seed_for(series: Series, given: int | None) -> int:
    """A sweep that adds to others, or is resumed, must not draw their kernels again, even with their seed."""
    earlier = sum(count for role in (KERNEL, NETWORK) for count in series.counts(role).values())
    return random.Random(None if given is None else f"{given} {earlier}").getrandbits(64)


def _schedule(
    setup: SweepSetup, device_s: float, job_s: float, precisions: Collection[str], seed: int
) -> tuple[Schedule | SlowCompilerSchedule, Sampler | None]:
    """With the sampler that feeds it, if kernels are timed one by one."""
    series, device, backend = setup.series, setup.devices[0], backend_of(setup.series.target)
    if needs_packs(device, series, device_s, job_s):
        models = PackedModels(backend, precisions, series, device.info.memory_bytes, seed)
        say(f"{device.spec} takes {job_s:.2g} s to load a model, so each model will hold many kernels.")
        reference_ns = burst_latency(time_reference(device, setup.options).samples_ns)
        return SlowCompilerSchedule(models, backend, reference_ns, job_s), None
    sampler = Sampler(backend, precisions, device_s, job_s, device.info.memory_bytes, series.counts(KERNEL), seed)
    sampler.minds_computed_shapes = minds_computed_shapes(device, setup.options)
    probes = undecided(probe_trials(backend, precisions), series)
    return Schedule(sampler.next, sampler.learn, probes, backend, device_s, job_s), sampler


def _check_series(setup: SweepSetup, reference_ms: float | None) -> float:
    """As `check_reference`. A fresh series that can no longer be resumed at its own pace starts again."""
    series = setup.series
    try:
        usual_ns = series.pace().usual_ns
        return check_reference(setup, reference_ms * 1e6 if reference_ms and usual_ns == inf else usual_ns)
    except Drifted:
        if not series.is_fresh:
            raise
        series.start_anew()
        return check_reference(setup, inf)


def _progress(setup: SweepSetup, budget_s: float) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    return tqdm(total=budget_s, desc=setup.name, bar_format=layout, disable=None, leave=False, smoothing=0.05)


def _fitting_s(budget_s: float) -> float:
    """Kept back for the final fit, whose time grows with the samples up to a limit."""
    return min(2 + 0.16 * budget_s, 0.3 * budget_s, 22)


def check_reference(setup: SweepSetup, expected_ns: float) -> float:
    """Waits for every device to be as fast as it was before, if it was timed before. Returns a small job's cost."""
    for device in setup.devices:
        for _ in range(_PATIENCE_S):
            result = time_reference(device, setup.options)
            drift = burst_latency(result.samples_ns) / expected_ns - 1
            if expected_ns == inf or abs(drift) <= MOST_DRIFT:
                break
            setup.clock.sleep(1)
        else:
            raise Drifted(
                f"{device.spec} now takes {1 + drift:.0%} of its earlier time for the reference kernel",
                "Let it cool and stop other programs on it, or start a new set of samples with --fresh.",
            )
    return load_s(device, setup.options, result.total_ns / 1e9)
