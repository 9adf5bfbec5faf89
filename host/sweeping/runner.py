"""Feeds a schedule's batches to one or several identical devices, and stores what comes back."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from host.devices import Condition, Device
from host.measuring.rounds import BATCH_S, Batch
from host.sweeping.schedule import Schedule
from host.sweeping.slow_compiler import SlowCompilerSchedule
from host.system.errors import UserError
from host.system.terminal import say
from host.workspace import Series, Sweep
from protocol import Result, RuntimeOptions

# A probe gets a round in about every third batch, and needs at least eight.
_FEWEST_BATCHES = 48
_USUAL_DEPTH = 2  # batches queued for a device: the one that runs, and the next
# After this many slow batches in a row, a device with no sensors is taken to be hot and is given a rest.
_SLOW_BATCHES = 8
_CLEARLY_SLOW = 1.1  # times the slowest reference time that counts as clean
_REST_S = 4.0
_MOST_REST = 0.15  # of the budget
# How much of the gap to the last batch's stretch is closed, and how many times the present one that may count as.
_STRETCH_RATE, _LARGEST_STRETCH_STEP = 0.2, 3


@dataclass(frozen=True)
class Clock:
    """Tests run a simulated device on simulated time."""

    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


@dataclass
class _Lane:
    device: Device
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    queued: deque[tuple[Batch, Future[tuple[list[Result], Condition, float]]]] = field(default_factory=deque)
    slow_batches: int = 0
    rest_s: float = 0.0  # to take before its next batch


class Runner:
    def __init__(
        self,
        devices: Sequence[Device],
        options: RuntimeOptions,
        series: Series,
        sweep: Sweep,
        schedule: Schedule | SlowCompilerSchedule,
        clock: Clock,
    ) -> None:
        self._lanes = [_Lane(device) for device in devices]
        self._options, self._series, self._sweep, self._schedule, self._clock = options, series, sweep, schedule, clock
        self._started = clock.now() - sweep.spent_s - min(device.waited_s for device in devices)
        # Where the host has no core of its own, its work would disturb the timings, so the two take turns.
        self._overlaps = not any(d.is_local and len(d.info.cores) <= len(options.cores) for d in devices)
        self._stretch = 1.0  # a batch's real length over its planned one
        self._rested_s = 0.0

    @property
    def spent_s(self) -> float:
        """Time in which every device was cooling down or out of reach does not count."""
        return self._clock.now() - self._started - min(lane.device.waited_s for lane in self._lanes)

    def run(self, until_s: float, on_batch: Callable[[], object]) -> None:
        """Returns when the time is up or the schedule has nothing left. `on_batch` runs between batches."""
        self._until_s = until_s
        for lane in self._lanes:
            lane.thread.submit(int)  # starts the thread now, since an agent that it restarts inherits its cores
        usable = self._leave_measured_cores()
        try:
            while self.fill(_USUAL_DEPTH) or any(lane.queued for lane in self._lanes):
                wait([lane.queued[0][1] for lane in self._lanes if lane.queued], 0.5, FIRST_COMPLETED)
                for lane in list(self._lanes):
                    while lane.queued and lane.queued[0][1].done():
                        self._collect(lane)
                if self._overlaps or not any(lane.queued for lane in self._lanes):
                    on_batch()
        finally:
            for lane in self._lanes:
                lane.thread.shutdown(wait=False, cancel_futures=True)
            if usable:
                os.sched_setaffinity(0, usable)

    def _leave_measured_cores(self) -> set[int] | None:
        """Moves this thread off the cores of a local device, where the system allows it. Returns where it was."""
        if sys.platform != "linux" or not any(lane.device.is_local for lane in self._lanes):
            return None
        usable = os.sched_getaffinity(0)
        os.sched_setaffinity(0, usable - set(self._options.cores) or usable)
        return usable

    def fill(self, depth: int) -> bool:
        """Queues up to `depth` batches for each device, so that none idles while the host works."""
        if not self._overlaps:  # then one batch runs while the host waits, and none while it works
            depth = 1 if depth == _USUAL_DEPTH else 0
        added = False
        for level in range(depth):
            for lane in self._lanes:
                if len(lane.queued) <= level:
                    added |= self._submit(lane)
        return added

    def _submit(self, lane: _Lane) -> bool:
        queued_s = sum(batch.cost_s for each in self._lanes for batch, _ in each.queued)
        left_s = (self._until_s - self.spent_s) * len(self._lanes) / self._stretch - queued_s
        batch = self._schedule.next_batch(self.spent_s, left_s, min(BATCH_S, self._until_s / _FEWEST_BATCHES))
        if batch:
            lane.queued.append((batch, lane.thread.submit(self._time, lane, batch)))
        return batch is not None

    def _time(self, lane: _Lane, batch: Batch) -> tuple[list[Result], Condition, float]:
        self._clock.sleep(lane.rest_s)
        lane.rest_s, started = 0.0, self._clock.now()
        if self.spent_s > self._until_s:
            return [], lane.device.last_condition, 0.0
        results = lane.device.run(self._options, batch.jobs)
        return results, lane.device.last_condition, self._clock.now() - started

    def _collect(self, lane: _Lane) -> None:
        batch, future = lane.queued.popleft()
        try:
            results, condition, took_s = future.result()
        except UserError as error:
            if len(self._lanes) == 1:
                raise
            say(f"{error}\nThe other devices carry on without {lane.device.spec}.")
            lane.thread.shutdown(wait=False, cancel_futures=True)
            lane.queued.clear()
            self._lanes.remove(lane)
            return
        if not results:
            return
        stretch = min(took_s / batch.cost_s, _LARGEST_STRETCH_STEP * self._stretch)
        self._stretch += _STRETCH_RATE * (stretch - self._stretch)
        outcomes, reference_ns = self._schedule.settle(batch, results, self.spent_s)
        self._series.record(self._sweep, self.spent_s, lane.device.info.id, condition, reference_ns, outcomes)
        slow = condition.throttled is None and reference_ns > _CLEARLY_SLOW * self._schedule.pace.limit_ns
        lane.slow_batches = lane.slow_batches + 1 if slow else 0
        if lane.slow_batches >= _SLOW_BATCHES and self._rested_s + _REST_S < _MOST_REST * self._until_s:
            lane.slow_batches, lane.rest_s = 0, _REST_S
            self._rested_s += _REST_S
