"""Tells from the scheduler's clocks whether another program took a measured core during a burst."""

from __future__ import annotations

import os
import sys
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple, Sequence

from device_agent import hardware

if sys.platform == "linux":
    import resource

# Interrupts take far less than this share of a burst, plus one's length; a competing process takes far more.
_LOST_SHARE, _INTERRUPT_NS = 0.1, 20_000
# A run that takes no more than this beyond the burst's mean, less what was lost, had its cores to itself.
_WHOLE_RUN = 1.02


class Clocks(NamedTuple):
    wall_ns: int = 0
    cpu_ns: int = 0  # of this thread
    preempted: int = 0  # how often this thread has had its core taken
    slept: int = 0  # how often it has given its core up by choice
    queued_ns: int = 0  # how long all of the threads have waited for a core, where the runtime has several


def read_clocks(threads: int) -> Clocks:
    if sys.platform != "linux":
        return Clocks()
    queued_ns = sum(map(_queued_ns, os.listdir("/proc/self/task"))) if threads > 1 else 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return Clocks(perf_counter_ns(), thread_time_ns(), usage.ru_nivcsw, usage.ru_nvcsw, queued_ns)


def _queued_ns(thread: str) -> int:
    return int((hardware.read(f"proc/self/task/{thread}/schedstat") or "0 0").split()[1])


def lost_core(before: Clocks, after: Clocks, samples_ns: Sequence[int], self_timed: bool) -> bool:
    burst = Clocks(*(now - then for now, then in zip(after, before)))
    # A runtime that waits for a GPU or for its other threads gives the core up by choice.
    taken_ns = burst.wall_ns - burst.cpu_ns if burst.preempted >= burst.slept else 0
    lost_ns = max(taken_ns, burst.queued_ns)
    if lost_ns <= _LOST_SHARE * burst.wall_ns + _INTERRUPT_NS or not samples_ns:
        return False
    # Most runs of a quick model fit between another program's turns. The host reads the lower quartile.
    quartile_ns = sorted(samples_ns)[len(samples_ns) // 4]
    return self_timed or quartile_ns > _WHOLE_RUN * (burst.wall_ns - lost_ns) / len(samples_ns)
