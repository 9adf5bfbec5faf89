"""Extends a predictor with the kernels that were cut out of users' own models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from host.fitting.regions import Sample, fit_families, significant
from predictor import Predictor
from predictor.latency import Correction, KernelModel

# The quantities that change when a model's input does. The others say which layer a kernel is.
_SIZES = {
    *("in", "out", "bytes", "activation_bytes", "rows", "lines", "width", "in_rows", "in_lines", "in_width", "runs"),
    *("inner", "alignment", "leftover", "smaller", "reduced", "added", "taps", "zoom", "read", "written", "planes"),
    *("read_alignment", "matrices", "right_matrices", "steps", "batch", "anchors", "trips", "edge_rows"),
}
_SPLITS_PER_NEW_FAMILY = 6


def extend(predictor: Predictor, samples: Mapping[str, Sequence[Sample]]) -> Predictor:
    """A new family gets a model of its own. Every family then gets corrections, and no entry is lost."""
    if edge_ns := predictor.evidence.get("edge_ns_per_byte"):  # a kernel alone has edges that it lacks in a model
        samples = {
            name: [row._replace(ms=max(row.ms - edge_ns * row.quantities["activation_bytes"] / 1e6, 0)) for row in rows]
            for name, rows in samples.items()
        }
    new = {name: rows for name, rows in samples.items() if name not in predictor.kernels}
    kernels = {**predictor.kernels, **fit_families(new, dict.fromkeys(new, 1.0), _SPLITS_PER_NEW_FAMILY * len(new))}
    for name, rows in samples.items():
        kernels[name] = _corrected(kernels[name], rows)
    return replace(predictor, kernels=kernels)


def _corrected(model: KernelModel, samples: Sequence[Sample]) -> KernelModel:
    names = model.corrected_by or tuple(name for name in samples[0].quantities if name not in _SIZES)
    modelled, _ = replace(model, corrections={}).evaluate([sample.quantities for sample in samples])
    seen: dict[tuple[float, ...], dict[float, list[float]]] = {}
    for sample, ms in zip(samples, modelled.tolist()):
        # What is far below the call's own time cannot be measured well enough to correct anything.
        noise_ms = 0.1 * (sample.measured_ms - sample.ms)
        factor = (max(sample.ms, 0) + noise_ms) / (ms + noise_ms) if ms > 0 else 1.0
        key = tuple(significant(sample.quantities[name], 15) for name in names)
        seen.setdefault(key, {}).setdefault(sample.quantities["bytes"], []).append(factor)
    corrections = dict(model.corrections)
    for key, by_size in seen.items():
        points = dict(zip(*corrections[key])) if key in corrections else {}
        points.update({size: significant(float(np.median(factors))) for size, factors in by_size.items()})
        corrections[key] = Correction(*zip(*sorted(points.items())))
    return replace(model, corrected_by=names, corrections=corrections)


def keep_extensions(predictor: Predictor, older: Predictor | None) -> Predictor:
    """Adds the families that only the older file of the same target has, such as those that `--for` added elsewhere."""
    if older is None or older.target != predictor.target:
        return predictor
    return replace(predictor, kernels={**older.kernels, **predictor.kernels})
