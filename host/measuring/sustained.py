"""Runs one model without a pause, to show what heat does to it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from statistics import median

from host.devices import Device
from protocol import Job, RuntimeOptions

_POINTS = 20


@dataclass(frozen=True)
class Point:
    at_s: float
    median_ms: float
    temperature_c: float | None
    frequency_khz: int | None
    throttled: bool | None


def sustain(device: Device, options: RuntimeOptions, job: Job, duration_s: float) -> list[Point]:
    slice_s = duration_s / _POINTS
    job = replace(job, burst_ms=1000 * slice_s, min_runs=1, max_runs=1_000_000, timeout_s=600 + slice_s)
    points: list[Point] = []
    at_s = 0.0
    while at_s < duration_s:
        (result,) = device.run(options, [job], wait_for_cool=False)
        if result.error:
            break
        at_s += result.total_ns / 1e9
        now = device.last_condition
        points.append(
            Point(round(at_s, 1), median(result.samples_ns) / 1e6, now.temperature_c, now.frequency_khz, now.throttled)
        )
    return points
