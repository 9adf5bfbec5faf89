"""Extends a predictor with the kernels that were cut out of users' own models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from host.catalog import main_term
from host.fitting.regions import Sample, significant
from predictor import Predictor
from predictor.latency import Correction, KernelModel, Region, TimedLayers
from predictor.operators import operator_in
from predictor.stand_ins import priced_as

# The quantities that change when a model's input does. The others say which layer a kernel is.
_SIZES = {
    *("in", "out", "bytes", "activation_bytes", "rows", "lines", "width", "in_rows", "in_lines", "in_width", "runs"),
    *("inner", "alignment", "leftover", "smaller", "reduced", "added", "taps", "zoom", "read", "written", "planes"),
    *("read_alignment", "matrices", "right_matrices", "steps", "batch", "anchors", "trips", "edge_rows"),
    *("length", "lanes", "updates", "passes", "boxes", "transforms", "bins", "unread_bytes"),
}
_NO_LAYERS: dict[str, Any] = {"corrected_by": (), "corrections": {}, "layers": TimedLayers()}
_LAYER_SPREAD = 0.05  # how far a layer's time in a model is taken to stray from its own time alone


def extend(predictor: Predictor, samples: Mapping[str, Sequence[Sample]]) -> Predictor:
    """Every layer gets a correction, and no entry is lost. A family that was never swept prices those layers only."""
    kernels = dict(predictor.kernels)
    for name, rows in samples.items():
        kernels[name] = corrected(_base(name, predictor.kernels) or _in_proportion(name, rows), rows)
    return replace(predictor, kernels=kernels)


def _base(name: str, models: Mapping[str, KernelModel]) -> KernelModel | None:
    """The family's own model, or that of its stand-in without the layers that were timed for that one."""
    model = models.get(priced_as(name, models))
    return model if model is None or name in models else replace(model, **_NO_LAYERS)


def _in_proportion(name: str, samples: Sequence[Sample]) -> KernelModel:
    """A few layers say nothing of others. Between one layer's sizes, its time follows its main work."""
    term = main_term(operator_in(name)) or "bytes"
    work = sum(prod(sample.quantities[factor] for factor in term.split()) for sample in samples)
    ns = significant(max(sum(sample.ms for sample in samples) * 1e6, 1) / max(work, 1))
    return KernelModel(("", term), Region((0, 1), (1, ns), _LAYER_SPREAD), {}, error=_LAYER_SPREAD, corrected_only=True)


def corrected(model: KernelModel, samples: Sequence[Sample]) -> KernelModel:
    """A layer that was timed before at the same size gets its new time."""
    # Where no sample tells its operator's attributes, any attributes match.
    ignored = {*_SIZES, *(() if any(sample.quantities.get("attributes") for sample in samples) else ["attributes"])}
    names = model.corrected_by or tuple(name for name in samples[0].quantities if name not in ignored)
    modelled, _ = replace(model, corrections={}).evaluate([sample.quantities for sample in samples])
    seen: dict[tuple[float, ...], dict[float, list[float]]] = {}
    for sample, ms in zip(samples, modelled.tolist()):
        # What is far below the call's own time cannot be measured well enough to overrule a sweep.
        noise_ms = 0.0 if model.corrected_only else 0.1 * max(sample.measured_ms - sample.ms, 0)
        larger_ms = max(sample.ms, ms)
        factor = 1 + (max(sample.ms, 0) / ms - 1) * larger_ms / (larger_ms + noise_ms) if ms > 0 else 1.0
        key = tuple(_exactly(sample.quantities[name]) for name in names)
        seen.setdefault(key, {}).setdefault(sample.quantities["bytes"], []).append(factor)
    corrections = dict(model.corrections)
    for key, by_size in seen.items():
        points = dict(zip(*corrections[key])) if key in corrections else {}
        points.update({size: significant(float(np.median(factors))) for size, factors in by_size.items()})
        corrections[key] = Correction(*zip(*sorted(points.items())))
    layers = _as_table([*timed_layers(model), *samples])
    count = len(layers.rows) if model.corrected_only else model.samples
    return replace(model, corrected_by=names, corrections=corrections, layers=layers, samples=count)


def timed_layers(model: KernelModel) -> list[Sample]:
    return [Sample(dict(zip(model.layers.quantities, row)), *row[-2:]) for row in model.layers.rows]


def _as_table(samples: Sequence[Sample]) -> TimedLayers:
    names = tuple(samples[-1].quantities)
    times = {
        tuple(_exactly(sample.quantities.get(name, 0)) for name in names): (max(sample.ms, 0), sample.measured_ms)
        for sample in samples
    }
    return TimedLayers(names, tuple((*row, *(significant(ms, 6) for ms in pair)) for row, pair in times.items()))


def _exactly(value: float) -> float:
    """As a number that JSON gives back unchanged."""
    return significant(value, 17)
