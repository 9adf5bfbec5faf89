"""Puts a predictor's figures beside measured ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from host.devices import Device
from host.errors import UserError
from host.fitting.scores import Score, is_hit, score
from host.measuring.bench import Measurement, file_job, measure
from host.measuring.jobs import graph_job
from host.measuring.targets import require_target
from host.networks.zoo import ARCHITECTURES, architecture
from predictor import Graph, LathostError, Predictor
from predictor.readers import Shapes


@dataclass
class Comparison:
    model: str
    measured_ms: float | None = None
    predicted_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    error: str | None = None  # why a figure is missing

    @property
    def hit(self) -> bool:
        return bool(self.measured_ms and self.predicted_ms and is_hit(self.measured_ms, self.predicted_ms))


def well_known(predictor: Predictor) -> dict[str, Graph]:
    """The generated architectures, in each of the two main precisions that the predictor has."""
    precisions = [name for name in ("float32", "int8") if f"CONV_2D/{name}" in predictor.kernels]
    return {f"{name} {precision}": architecture(name, precision) for name in ARCHITECTURES for precision in precisions}


def validate(
    predictor: Predictor,
    device: Device,
    models: Sequence[tuple[str, Path | Graph]],
    shapes: Shapes = None,
    signature: str | None = None,
) -> list[Comparison]:
    options = require_target(device, predictor.target, predictor.source)
    model_format = predictor.target.model_format
    rows, sent = [Comparison(name) for name, _ in models], []
    for row, (_, model) in zip(rows, models):
        try:
            job = (
                graph_job(model, model_format)
                if isinstance(model, Graph)
                else file_job(model, model_format, shapes, signature)
            )
            sent.append((row, job))
            found = predictor.predict(model, shapes=shapes, signature=signature)
            row.predicted_ms, row.low_ms, row.high_ms = found.latency_ms, found.low_ms, found.high_ms
        except (UserError, LathostError) as error:
            row.error = str(error)
    for (row, _), outcome in zip(sent, measure(device, options, [job for _, job in sent])):
        if isinstance(outcome, Measurement):
            row.measured_ms = outcome.latency_ms
        else:
            row.error = f"{row.model} does not run on {device.spec}: {outcome}"
    return rows


def summarize(rows: Sequence[Comparison]) -> Score:
    return score((row.measured_ms, row.predicted_ms) for row in rows)
