"""The unit of a sweep: a few graphs that are timed one after another, in several rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from predictor.graph import Graph

# What a trial is for. Its `source` is a family for KERNEL and CUT, a precision for NETWORK and a rule for PROBE.
KERNEL, NETWORK, PROBE, CUT = "kernel", "network", "probe", "cut"

# The reference kernel repeats within 2-3% on an undisturbed core; neighbours and heat slow it by 15% or more.
_SLOW_PHASE = 1.06


def undisturbed(samples_ns: Sequence[int]) -> int:
    """A burst's latency. The lower quartile ignores interrupts but, unlike the minimum, not the burst's length."""
    return sorted(samples_ns)[len(samples_ns) // 4]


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
        # However noisy the device, its best third counts as undisturbed: there is nothing better to wait for.
        usual, third = np.quantile(references_ns, [0.1, 0.33]) if len(references_ns) else (np.inf, np.inf)
        return cls(float(usual), float(max(usual * _SLOW_PHASE, third)))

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
        least = [min(times) / 1e6 for times in zip(*(each.latencies_ns for each in self.rounds))]
        if any(map(pace.is_clean, self.rounds)):
            return least
        slowdown = max(min(each.reference_ns for each in self.rounds) / pace.limit_ns, 1)
        return [ms / slowdown for ms in least]
