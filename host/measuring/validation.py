"""Puts a predictor's figures beside measured ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from host.backends import backend_of
from host.devices import Device
from host.measuring.bench import Measurement, measure
from host.measuring.targets import require_target
from host.models.inputs import file_job, shapes_of
from host.networks.zoo import ARCHITECTURES, architecture
from host.scoring.latency import Score, is_hit, score
from host.system.errors import UserError
from host.system.terminal import say
from host.workspace.trials import same_pace
from predictor import Graph, LathostError, Predictor
from predictor.readers import Shapes


@dataclass
class ValidationRow:
    model: str
    measured_ms: float | None = None
    predicted_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    error: str | None = None  # why a figure is missing
    runtime: str = ""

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
    arrays: Mapping[str, np.ndarray] | None = None,
) -> list[ValidationRow]:
    options = require_target(device, predictor.target, predictor.source)
    rows, sent = [ValidationRow(name, runtime=options.runtime) for name, _ in models], []
    for row, (_, model) in zip(rows, models):
        try:
            if isinstance(model, Graph):
                job, fed_shapes = backend_of(predictor.target).job(model), shapes
            else:
                job = file_job(device, options, model, shapes, signature, arrays)
                fed_shapes = shapes_of(job) if arrays else shapes
            sent.append((row, job))
            found = predictor.predict(model, shapes=fed_shapes, signature=signature)
            row.predicted_ms, row.low_ms, row.high_ms = found.latency_ms, found.low_ms, found.high_ms
        except (UserError, LathostError) as error:
            row.error = str(error)
    swept_ms = predictor.noted_amount("reference_ms")
    paces = []
    for (row, _), outcome in zip(sent, measure(device, options, [job for _, job in sent], swept_ms)):
        if isinstance(outcome, Measurement):
            row.measured_ms = outcome.latency_ms
            paces += [outcome.reference_ms / swept_ms] if outcome.reference_ms and swept_ms else []
        else:
            row.error = f"{row.model}: {outcome}"
    if paces and not same_pace(pace := median(paces)):
        say(f"{device.spec} now takes {pace:.0%} of the sweep's time for the reference kernel: expect that bias.")
    return rows


def summarize(rows: Sequence[ValidationRow]) -> Score:
    return score((row.measured_ms, row.predicted_ms) for row in rows)
