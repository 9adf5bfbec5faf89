"""Fits what running inside a model changes, from whole generated networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.fitting.regions import significant
from predictor.context import Cache, Context
from predictor.costing import Kernels
from predictor.fusion import Splitter
from predictor.graph import Graph
from predictor.latency import KernelModel

_CACHE_BYTES = [float(32 << 10 << step) for step in range(12)]  # 32 KB to 64 MB
_FOLDS = 5
# How far each thing is expected to move before the networks are seen, as a share of a network's time.
_NOISE = 0.03
_FAMILY_PRIOR = 0.06
_PRECISION_PRIOR = 0.05
_OVERHEAD_PRIOR = 0.3
_CACHE_PRIOR = 0.4
# Where no kernel was timed alone, real models hold much that the fit never saw, and their errors run this much wider.
_UNSEEN_MARGIN = 1.3


class ContextFit(NamedTuple):
    context: Context
    kernels: dict[str, KernelModel]  # with their scales
    shares: dict[str, float]  # of the networks' time, by family
    held_out: list[tuple[float, float]]  # measured and predicted ms, each from a fit that did not see the network


def fit_context(
    networks: Sequence[Graph],
    measured_ms: Sequence[float],
    models: Mapping[str, KernelModel],
    splitter: Splitter,
    invoke_ms: float,
) -> ContextFit:
    kernels = Kernels(networks, splitter)
    ms, spread = kernels.modelled(models)
    complete = ~np.isnan(kernels.per_graph(ms))
    if complete.sum() < 2 * _FOLDS:
        # Too few to learn from. A plain sum of kernels can be a third too low, so the interval is that wide.
        return ContextFit(Context(invoke_ms, interval_base=0.3, interval_per_spread=2), dict(models), {}, [])
    measured, names = np.array(measured_ms)[complete], kernels.families
    by_family = np.zeros((len(networks), len(names)))
    np.add.at(by_family, (kernels.graph, kernels.family_index()), np.nan_to_num(ms))
    precisions = sorted({name.rpartition("/")[2] for name in names})
    membership = np.array([[name.endswith(f"/{precision}") for precision in precisions] for name in names], float)
    evicted = kernels.evicted(_CACHE_BYTES)
    moved = [
        kernels.per_graph(share * size / 1e6)
        for size in (kernels.weight_bytes, kernels.activation_bytes)
        for share in evicted.T
    ]
    overheads = np.column_stack([np.ones(len(networks)), np.diff(kernels.bounds), *moved])

    design = np.column_stack([by_family, by_family @ membership, overheads])[complete] / measured[:, None]
    target = 1 - (by_family[complete].sum(1) + invoke_ms) / measured
    scaled = len(names) + len(precisions)
    reach = np.maximum(design[:, scaled : scaled + 2].max(0), 1e-12)
    overhead_priors = np.minimum(_OVERHEAD_PRIOR / reach, invoke_ms or np.inf)
    # Few networks may be large enough to show a cache, so its cost is expected to be like that of the quickest copies.
    copy_ns_per_byte = np.nanquantile(ms * 1e6 / np.maximum(kernels.weight_bytes + kernels.activation_bytes, 1), 0.2)
    scale_priors = [_FAMILY_PRIOR] * len(names) + [_PRECISION_PRIOR] * len(precisions)
    priors = np.concatenate([scale_priors, overhead_priors, [_CACHE_PRIOR * copy_ns_per_byte] * len(moved)])
    non_negative = np.arange(design.shape[1]) >= scaled + 2

    fold = np.arange(len(measured)) % _FOLDS
    ratio = np.ones(len(measured))
    for index in range(_FOLDS):
        unseen = fold == index
        fitted = ridge(design[~unseen], target[~unseen], priors, non_negative)
        ratio[unseen] = np.maximum(1 + design[unseen] @ fitted - target[unseen], 0.01)
    fitted = ridge(design, target, priors, non_negative)

    scales = 1 + fitted[: len(names)] + membership @ fitted[len(names) : scaled]
    more_invoke_ms, kernel_ms, *per_byte = fitted[scaled:].tolist()
    costs = zip(_CACHE_BYTES, per_byte, per_byte[len(_CACHE_BYTES) :])
    caches = tuple(Cache(int(size), significant(a), significant(b)) for size, a, b in costs if a or b)
    mean_spread = (kernels.per_graph(ms * spread) / np.maximum(kernels.per_graph(ms), 1e-12))[complete]
    context = Context(
        significant(max(invoke_ms + more_invoke_ms, 0)),
        significant(kernel_ms),
        caches,
        *interval(ratio, mean_spread, margin=1),
    )
    rescaled = {
        name: replace(models[name], scale=round(max(s, 0.1), 3))
        for name, s in zip(names, scales.tolist())
        if name in models
    }
    shares = dict(zip(names, design[:, : len(names)].mean(0).tolist()))
    return ContextFit(
        context, {**models, **rescaled}, shares, list(zip(measured.tolist(), (measured * ratio).tolist()))
    )


def ridge(design: np.ndarray, target: np.ndarray, priors: np.ndarray, non_negative: np.ndarray) -> np.ndarray:
    """Least squares drawn towards zero, with outliers played down and some coefficients kept from going negative."""
    design = design * priors
    x, weights = np.zeros(design.shape[1]), np.ones(len(target))
    for _ in range(3):
        gram = (design.T * weights) @ design + _NOISE**2 * np.eye(len(x))
        moment = design.T @ (weights * target)
        free = np.ones(len(x), bool)
        while True:
            x = np.zeros(len(x))
            x[free] = np.linalg.solve(gram[np.ix_(free, free)], moment[free])
            if (x[non_negative] >= 0).all():
                break
            free[np.where(non_negative, x, 0).argmin()] = False
        residual = np.abs(design @ x - target)
        weights = np.minimum(1, 2 * max(float(np.median(residual)), 0.005) / np.maximum(residual, 1e-12))
    return x * priors


def interval(ratio: np.ndarray, spread: np.ndarray, margin: float = _UNSEEN_MARGIN) -> tuple[float, float]:
    """The two numbers that make the interval hold 90% of the held-out networks, half by each at a typical spread."""
    typical = max(float(np.median(spread)), 1e-3)
    excess = (np.maximum(ratio, 1 / ratio) - 1) / np.hypot(typical, spread)
    factor = float(np.quantile(excess, min(0.9 * (1 + 1 / len(excess)), 1))) * margin
    return significant(factor * typical), significant(factor)
