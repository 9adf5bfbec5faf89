"""Puts a predictor's figures beside measured ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from host.devices import Device
from host.errors import UserError
from host.fitting.scores import Score, is_hit, score
from host.measuring.bench import Measurement, file_job, measure
from host.measuring.jobs import graph_job, time_reference
from host.measuring.targets import evidence_ms, require_target
from host.measuring.trial import same_pace, undisturbed
from host.networks.zoo import ARCHITECTURES, architecture
from host.terminal import say
from predictor import Graph, LathostError, Predictor
from predictor.readers import Shapes
from protocol import RuntimeOptions

# How long to wait for a slow phase, or a boost of the clock, to pass.
_PATIENCE_S = 20.0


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
    reference_ms = _pace_of_the_sweep(predictor, device, options) if sent else None
    for (row, _), outcome in zip(sent, measure(device, options, [job for _, job in sent], reference_ms)):
        if isinstance(outcome, Measurement):
            row.measured_ms = outcome.latency_ms
        else:
            row.error = f"{row.model} does not run on {device.spec}: {outcome}"
    return rows


def _pace_of_the_sweep(predictor: Predictor, device: Device, options: RuntimeOptions) -> float | None:
    """The reference kernel's time in the sweep, once the device keeps that pace again. None if it does not."""
    reference_ms = evidence_ms(predictor, "reference_ms")
    if not reference_ms:
        return None
    waited_s = 0.0
    while waited_s < _PATIENCE_S:
        result = time_reference(device, options, 1 if waited_s else 5, burst_ms=100.0 if waited_s else 1.0)
        ratio = undisturbed(result.samples_ns) / 1e6 / reference_ms
        if same_pace(ratio):
            return reference_ms
        waited_s += result.total_ns / 1e9
    say(f"{device.spec} now takes {ratio:.0%} of the sweep's time for the reference kernel, so expect that much bias.")
    return None


def summarize(rows: Sequence[Comparison]) -> Score:
    return score((row.measured_ms, row.predicted_ms) for row in rows)
