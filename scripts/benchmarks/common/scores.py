"""The figures by which predictions are judged. What a hit is, host/scoring/latency.py says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from host.measuring.validation import ValidationRow, summarize
from predictor import Graph, Prediction, Predictor
from scripts.benchmarks.common.tables import percent, signed

Timings = list[tuple[Graph, float]]  # models, each with its measured milliseconds
COLUMNS = ("Refused", "Hits", "Within 5%", "Mean error", "Interval holds", "Half-width")


@dataclass(frozen=True)
class Figures:
    refused: int
    hits: float
    within_5: float
    mean_error: float | None
    holds: float | None  # the share of the predicted models whose 90% interval holds the measured time
    half_width: float | None  # the median of those intervals, as a share of the prediction

    def cells(self) -> list[str]:
        """In the order of COLUMNS."""
        shares = percent(self.hits), percent(self.within_5), percent(self.mean_error, 1)
        return [str(self.refused), *shares, percent(self.holds), percent(self.half_width, 1)]


def figures_of(rows: Sequence[ValidationRow]) -> Figures:
    scored = summarize(rows)
    bounded = [row for row in rows if row.measured_ms and row.high_ms]
    holds = [row.low_ms <= row.measured_ms <= row.high_ms for row in bounded]
    half_widths = [(row.high_ms - row.low_ms) / 2 / row.predicted_ms for row in bounded]
    return Figures(
        refused=sum(row.predicted_ms is None for row in rows),
        hits=scored.hits,
        within_5=scored.within_5,
        mean_error=scored.mean_error,
        holds=mean(holds) if bounded else None,
        half_width=median(half_widths) if bounded else None,
    )


def row_of(name: str, measured_ms: float | None, prediction: Prediction | None) -> ValidationRow:
    """A prediction that lacks a kernel is a refusal."""
    if prediction is None or prediction.unmeasured:
        return ValidationRow(name, measured_ms)
    return ValidationRow(name, measured_ms, prediction.latency_ms, prediction.low_ms, prediction.high_ms)


def predicted_rows(predictor: Predictor, timings: Timings) -> list[ValidationRow]:
    """The predictor is taken as its file holds it, with its numbers rounded."""
    stored = Predictor.from_json(predictor.to_json())
    predictions = stored.predict_many([graph for graph, _ in timings], partial=True)
    return [row_of("", ms, prediction) for (_, ms), prediction in zip(timings, predictions)]


def error_cell(row: ValidationRow) -> str:
    if row.predicted_ms is None:
        return "refused"
    if row.measured_ms is None:
        return "not measured"
    return signed(row.predicted_ms / row.measured_ms - 1) + ("" if row.hit else ", a miss")


def list_misses(rows: Sequence[ValidationRow]) -> str:
    return "; ".join(f"{row.model} {error_cell(row).removesuffix(', a miss')}" for row in rows if not row.hit) or "none"
