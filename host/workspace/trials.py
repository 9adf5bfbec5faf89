"""The unit of measuring: a few models that are timed one after another, in rounds. Latency is defined here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from predictor.graph import Graph
from protocol import Result

# What a trial is for. Its `source` is a family for KERNEL and CUT, a precision for NETWORK and a rule for PROBE.
KERNEL, NETWORK, PROBE, CUT = "kernel", "network", "probe", "cut"
PACK = "pack"  # many kernels side by side in one model, for a runtime that compiles slowly
MODEL = "model"  # a whole model that a command asked about, which is never stored

# The reference kernel repeats within 2-3% on an undisturbed core; neighbours and heat slow it by 15% or more.
SAME_PACE = 1.03
_SLOW_PHASE = 1.06
_LARGEST_BOOST = 1.11
# A pace lasts if it holds this share of all times, or nearly as many as the most common pace does.
_LASTING_SHARE, _LASTING_BESIDE_LARGEST = 0.25, 0.7
# A device whose reference kernel is further than this from its usual time is in another state: hot, busy or changed.
MOST_DRIFT = 0.2
_ROUNDS_TO_SPARE_ONE = 5


def burst_latency(samples_ns: Sequence[int]) -> int:
    """A burst's latency. The lower quartile ignores interrupts but, unlike the minimum, not the burst's length."""
    return sorted(samples_ns)[len(samples_ns) // 4]


def latency_of(times: Iterable[float]) -> float:
    """The latency that clean rounds show. Noise only adds time, but among many rounds the quickest may be a fluke."""
    ordered = sorted(times)
    return ordered[1 if len(ordered) >= _ROUNDS_TO_SPARE_ONE else 0]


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
        # Each time in the quicker half starts a cluster of those that are at the same pace.
        starts = ordered[: len(ordered) // 2 + 1]
        sizes = np.searchsorted(ordered, starts * SAME_PACE, side="right") - np.arange(len(starts))
        is_lasting = sizes >= min(_LASTING_SHARE * len(ordered), _LASTING_BESIDE_LARGEST * sizes.max())
        quickest = int(np.argmax(is_lasting))
        is_within_boost = starts[quickest:] <= starts[quickest] * _LARGEST_BOOST
        chosen = quickest + int(np.argmax(sizes[quickest:] * is_within_boost))
        usual = float(ordered[chosen + sizes[chosen] // 2])
        # However noisy the device, its best third counts as undisturbed: there is nothing better to wait for.
        return cls(usual, max(usual * _SLOW_PHASE, float(ordered[len(ordered) // 3])))

    @classmethod
    def at(cls, usual_ns: float) -> Pace:
        return cls(usual_ns, usual_ns * _SLOW_PHASE)

    def at_usual_pace(self, timed: Round) -> tuple[float, ...]:
        """The round's latencies, scaled if the device kept another pace. One predictor's samples must share one."""
        ratio = timed.reference_ns / self.usual_ns
        if not ratio or same_pace(ratio):
            return timed.latencies_ns
        return tuple(ns / ratio for ns in timed.latencies_ns)

    def is_clean(self, timed: Round) -> bool:
        return not timed.disturbed and timed.reference_ns <= self.limit_ns


ANY_PACE = Pace(np.inf, np.inf)  # where the reference kernel is not timed, only the agent can tell a disturbance


@dataclass
class Trial:
    role: str
    source: str
    graphs: tuple[Graph, ...]
    rounds: list[Round] = field(default_factory=list)
    id: int | None = None  # in the workspace, once it has been timed

    def latencies_ms(self, pace: Pace) -> list[float]:
        """One for each graph, from the clean rounds only. Empty if there is no such round."""
        clean = (pace.at_usual_pace(each) for each in self.rounds if pace.is_clean(each))
        return [latency_of(times) / 1e6 for times in zip(*clean)]


def with_clean_rounds(trials: Iterable[Trial], pace: Pace) -> Iterator[Trial]:
    return (trial for trial in trials if any(map(pace.is_clean, trial.rounds)))


class RoundResult(NamedTuple):
    """One round of one trial: what came back for each of its jobs, or why it has no round."""

    trial: Trial
    timed: Round | None
    results: Sequence[Result] = ()
    error: str | None = None
