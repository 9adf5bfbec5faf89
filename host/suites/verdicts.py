"""Tells a real change in speed from noise.

A changed model file is timed in turn with the baseline's file, so whatever the device is going through hits both.
An unchanged file can only be compared with its stored times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np

from host.devices import Device
from host.measuring.trial import undisturbed
from host.workspace.history import IMPROVED, REGRESSED, SIMILAR, Record
from protocol import Job, RuntimeOptions

BAND = 0.05
# Below this, a difference is in the timer and the call, not in the model.
RESOLUTION_MS = 0.001
# Short, so that both of a pair fall in one phase of the device's noise.
_BURST_MS = 8.0
# Pairs come in sets. A change is never reported on the first set alone.
_SET_PAIRS, _FEWEST_SETS, _MOST_SETS = 8, 3, 20
# Device time after which a slow model's duel ends with the sets that it has.
_DUEL_S = 30.0
# Three standard errors of a median, in median absolute deviations.
_MEDIAN_ERRORS = 3 * 1.2533 * 1.4826


class Change(NamedTuple):
    share: float
    noise: float

    @property
    def verdict(self) -> str:
        if abs(self.share) <= max(BAND, self.noise):
            return SIMILAR
        return REGRESSED if self.share > 0 else IMPROVED


class Timing(NamedTuple):
    latency_ms: float
    spread: float
    reference_ms: float | None  # the reference kernel's time at the pace at which the device gave `latency_ms`


class Rounds(NamedTuple):
    least_ms: float
    spread: float
    ratio: float | None  # to the reference kernel


def _bursts(device: Device, options: RuntimeOptions, jobs: Sequence[Job]) -> tuple[list[float], float]:
    """Each job's milliseconds in one burst, NaN if it fails, and the seconds that all took."""
    batch = [replace(job, id=i, burst_ms=_BURST_MS, max_runs=200_000, timeout_s=600) for i, job in enumerate(jobs)]
    results = device.run(options, batch)
    times = [np.nan if result.error else undisturbed(result.samples_ns) / 1e6 for result in results]
    return times, sum(result.total_ns for result in results) / 1e9


def duel(device: Device, options: RuntimeOptions, old: Job, new: Job) -> Change | None:
    """Goes on until the change is clearly inside or outside the band. None if one of the two does not run."""
    ratios: list[float] = []
    spent_s = 0.0
    for sets in range(1, _MOST_SETS + 1):
        times, seconds = _bursts(device, options, [old, new, new, old] * (_SET_PAIRS // 2))
        if np.isnan(times).any():
            return None
        rows, spent_s = np.maximum(np.reshape(times, (-1, 4)), 1e-6), spent_s + seconds
        ratios += [*(rows[:, 1] / rows[:, 0]), *(rows[:, 2] / rows[:, 3])]
        middle = float(np.median(ratios))
        error = _MEDIAN_ERRORS * float(np.median(np.abs(np.subtract(ratios, middle)))) / len(ratios) ** 0.5
        change = Change(middle - 1, max(error, RESOLUTION_MS / float(rows[:, 0].min())))
        settled = abs(abs(change.share) - BAND) > error or spent_s > _DUEL_S
        if settled and ((change.verdict == SIMILAR and error < BAND) or sets >= _FEWEST_SETS):
            break
    return change


def against_stored(now: Timing, earlier: Sequence[Record]) -> Change:
    """The noise is how the stored times scatter, how the rounds scatter, and how far the whole device has drifted."""
    # Noise only ever adds time, so of two middle values the lower is the truer.
    times = [record.latency_ms or RESOLUTION_MS for record in earlier]
    usual_ms = median_low(times)
    scatter = 3 * median_low(abs(ms / usual_ms - 1) for ms in times)
    spread = max(now.spread, median_low(record.spread or 0.0 for record in earlier))
    # Contention can slow a model with much data far more than the small reference kernel.
    noise = scatter + spread + 2 * abs(drift(now, earlier))
    share = now.latency_ms / usual_ms - 1
    # One or two stored times may well be from a slow phase, so a gain over them shows nothing.
    return Change(share, max(noise, RESOLUTION_MS / usual_ms, -share if len(earlier) < 3 else 0.0))


def drift(now: Timing, earlier: Sequence[Record]) -> float:
    """The part of the change from the stored times that the reference kernel shares."""
    ratios = [each.latency_ms / each.reference_ms for each in earlier if each.latency_ms and each.reference_ms]
    if not ratios or not now.reference_ms:
        return 0.0
    return now.reference_ms * median_low(ratios) / median_low(each.latency_ms or RESOLUTION_MS for each in earlier) - 1


class Retake(NamedTuple):
    job: Job
    goal_ms: float = math.inf
    patience_s: float = 0.0


def beside_reference(
    device: Device, options: RuntimeOptions, retakes: Sequence[Retake], reference: Job | None
) -> list[Rounds | None]:
    """Times each job, with the reference kernel right after it, until it meets its goal or its patience ends.

    A clock may step up and down within seconds, so only neighbouring bursts are comparable. None: it stopped running.
    """
    rounds: list[list[list[float]]] = [[] for _ in retakes]
    beside, spent_s, waiting = [reference] if reference else [], 0.0, list(range(len(retakes)))
    while waiting:
        times, seconds = _bursts(device, options, [job for i in waiting for job in (retakes[i].job, *beside)])
        spent_s += seconds
        for index, pair in zip(waiting, np.reshape(times, (len(waiting), -1)).tolist()):
            rounds[index].append(pair)
        waiting = [
            i
            for i in waiting
            if len(rounds[i]) < _FEWEST_SETS
            or (spent_s < retakes[i].patience_s and min(pair[0] for pair in rounds[i]) > retakes[i].goal_ms)
        ]
    return [_summary(np.maximum(pairs, 1e-6)) for pairs in rounds]


def _summary(pairs: np.ndarray) -> Rounds | None:
    times = pairs[:, 0]
    if np.isnan(times).any():
        return None
    has_reference = pairs.shape[1] > 1 and not np.isnan(pairs).any()
    ratio = float(np.median(times / pairs[:, 1])) if has_reference else None
    return Rounds(float(times.min()), float(np.median(times) / times.min() - 1), ratio)
