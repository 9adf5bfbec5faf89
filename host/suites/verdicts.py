"""Tells a real change in speed from noise, where a time can only be compared with stored ones."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from host.measuring.comparing import BAND, RESOLUTION_MS, Change
from host.workspace.history import IMPROVED, REGRESSED, SIMILAR, Record
from host.workspace.trials import MOST_DRIFT

# A slowdown that hides in more noise than this cannot be called none. A drift counts twice in the noise.
_MOST_NOISE = 2 * MOST_DRIFT


class Timing(NamedTuple):
    latency_ms: float
    spread: float
    reference_ms: float | None  # the reference kernel's time at the pace at which the device gave `latency_ms`


def verdict_of(change: Change) -> str:
    return SIMILAR if not change.is_real else REGRESSED if change.share > 0 else IMPROVED


def is_lost_in_noise(change: Change, latency_ms: float) -> bool:
    slower_ms = latency_ms - latency_ms / (1 + change.share)
    return not change.is_real and change.share > BAND and change.noise > _MOST_NOISE and slower_ms > RESOLUTION_MS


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
