"""How predictions are scored against measurements, and held to a limit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from host.system.terminal import format_ms
from predictor import Prediction

# Below these, the call itself and the timer are a large part of what is measured.
_HIT_FLOOR_MS = 0.003
_SHORTEST_SCORED_MS = 0.03


def is_hit(measured_ms: float, predicted_ms: float, tolerance: float = 0.1) -> bool:
    return abs(predicted_ms - measured_ms) <= max(tolerance * measured_ms, _HIT_FLOOR_MS)


@dataclass(frozen=True)
class Score:
    count: int
    hits: float  # share within 10% or 3 µs
    within_5: float
    mean_error: float | None  # over those that were predicted and take at least 30 µs

    def __str__(self) -> str:
        error = "" if self.mean_error is None else f", mean error {self.mean_error:.1%}"
        return f"{self.hits:.0%} within 10%, {self.within_5:.0%} within 5%{error} (n={self.count})"


def score(pairs: Iterable[tuple[float | None, float | None]]) -> Score:
    """Pairs are measured and predicted milliseconds. One that lacks either is a miss."""
    every = list(pairs)
    known = [(measured, predicted) for measured, predicted in every if measured is not None and predicted is not None]
    errors = [abs(predicted / measured - 1) for measured, predicted in known if measured >= _SHORTEST_SCORED_MS]
    hits, close = (round(sum(is_hit(*pair, share) for pair in known) / max(len(every), 1), 4) for share in (0.1, 0.05))
    return Score(len(every), hits, close, round(sum(errors) / len(errors), 4) if errors else None)


def over_limit(prediction: Prediction, max_ms: float | None) -> str | None:
    """Why it does not keep the limit, as the rest of a sentence. The whole 90% interval has to."""
    if max_ms is None:
        return None
    if prediction.unmeasured:
        return f"has only a lower bound, so it cannot be held under {max_ms:g} ms"
    if prediction.high_ms > max_ms:
        return f"may take {format_ms(prediction.high_ms)}, over the limit of {max_ms:g} ms"
    return None
