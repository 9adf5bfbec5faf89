"""The unit of a sweep: a few graphs that are timed one after another, in several rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from predictor.graph import Graph

# What a trial is for. Its `source` is a family for KERNEL and CUT, a precision for NETWORK and a rule for PROBE.
KERNEL, NETWORK, PROBE, CUT = "kernel", "network", "probe", "cut"
PACK = "pack"  # many kernels side by side in one model, for a runtime that compiles slowly

# The reference kernel repeats within 2-3% on an undisturbed core; neighbours and heat slow it by 15% or more.
SAME_PACE = 1.03
_SLOW_PHASE = 1.06
_LARGEST_BOOST = 1.11


def undisturbed(samples_ns: Sequence[int]) -> int:
    """A burst's latency. The lower quartile ignores interrupts but, unlike the minimum, not the burst's length."""
    return sorted(samples_ns)[len(samples_ns) // 4]


def same_pace(ratio: float) -> bool:
    """Whether the reference kernel, at this multiple of its usual time, is neither boosted nor in a slow phase."""
    return 1 / SAME_PACE <= ratio <= _SLOW_PHASE


class Round(NamedTuple):
    latencies_ns: tuple[int, ...]  # one for each graph
    reference_ns: int  # the slower of the reference kernel's times before and after
    disturbed: bool
    cost_ns: int  # the device time that the round took, loading included


class Pace(NamedTuple):
    """The reference kernel's time when nothing disturbs the device, and the slowest that still counts as that."""

    usual_ns: float
    limit_ns: float

    @classmethod
    def of(cls, references_ns: Sequence[int]) -> Pace:
        """The quickest pace that the device keeps up for long or, within a boost of the clock, the more common one."""
        if not len(references_ns):
            return cls(np.inf, np.inf)
        ordered = np.sort(references_ns)
        starts = np.arange(len(ordered) // 2 + 1)
        alike = np.searchsorted(ordered, ordered[starts] * SAME_PACE, side="right") - starts
        first = int(np.argmax(alike >= min(len(ordered) / 4, 0.7 * alike.max())))
        first += int(np.argmax(alike[first:] * (ordered[starts[first:]] <= ordered[first] * _LARGEST_BOOST)))
        usual = float(ordered[first + alike[first] // 2])
        # However noisy the device, its best third counts as undisturbed: there is nothing better to wait for.
        return cls(usual, max(usual * _SLOW_PHASE, float(ordered[len(ordered) // 3])))

    @classmethod
    def at(cls, usual_ns: float) -> Pace:
        return cls(usual_ns, usual_ns * _SLOW_PHASE)

    def unboosted(self, timed: Round) -> tuple[float, ...]:
        """The round's latencies at the usual pace, if the clock was faster than that."""
        boost = self.usual_ns / timed.reference_ns
        return tuple(ns * boost for ns in timed.latencies_ns) if SAME_PACE < boost < np.inf else timed.latencies_ns

    def is_clean(self, timed: Round) -> bool:
        return not timed.disturbed and timed.reference_ns <= self.limit_ns


@dataclass
class Trial:
    role: str
    source: str
    graphs: tuple[Graph, ...]
    rounds: list[Round] = field(default_factory=list)
    id: int | None = None  # in the workspace, once it has been timed

    def latencies_ms(self, pace: Pace) -> list[float]:
        """Each graph's least time. If no round was clean, it is corrected by how slow the reference kernel was."""
        least = [min(times) / 1e6 for times in zip(*map(pace.unboosted, self.rounds))]
        if any(map(pace.is_clean, self.rounds)):
            return least
        # A round has the slower of two reference times, which overstates the slowdown a little.
        reference_ns = min(each.reference_ns for each in self.rounds)
        return [ms * 1.02 * pace.usual_ns / reference_ns for ms in least] if reference_ns > pace.limit_ns else least
