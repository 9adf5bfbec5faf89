"""A smooth model of every kernel's time, with parameters shared so widely that a few hundred sums can fix them.

A kernel takes a floor, plus a blend of its arithmetic and its memory traffic that can be anything from their sum to
the larger. The logarithm of each part is a sum of effects: one for all kernels, one for the operator, one for the
precision, one for the family, and others for tiles and shapes. Each has a normal prior, so what no timing speaks of
stays as it is for similar kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from host.catalog import ENTRIES
from predictor.latency import table_of
from predictor.operators.row import Quantities

# Which of a kernel's parts an effect acts on.
_FLOOR, _WORK, _ACTIVATIONS, _WEIGHTS = np.eye(4)
_PARTS = {"floor": _FLOOR, "work": _WORK, "traffic": _ACTIVATIONS + _WEIGHTS}

# Standard deviations before anything is measured, in natural logarithms. The fit then adjusts each level's.
PRIORS = {
    "unit": 2.0,
    "operator": 0.7,
    "precision": 0.7,
    "family": 0.3,
    "tile": 0.2,
    "own tile": 0.1,
    "size": 0.2,
    "shape": 0.12,
    "own shape": 0.06,
}
_TILES = (2, 4, 8, 16, 32, 64, 128)
_STEPS = np.log([1.5, 5, 16, 64, 256, 2048, 16384, 131072, 1 << 20, 1 << 23])
# These all run as matrix products, with these quantities as rows, columns and depth.
_MATRICES = {
    "CONV_2D": ("rows", "filters", "patch"),
    "FULLY_CONNECTED": ("rows", "channels", "depth"),
    "BATCH_MATMUL": ("rows", "channels", "depth"),
    "TRANSPOSE_CONV": ("in_rows", "channels", "depth"),
}
_PICKERS = ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SLICE", "STRIDED_SLICE")  # they read only what they write
# What sets a kernel apart beyond its amount of work.
_SHAPES = ("rows", "channels", "depth", "window", "stride", "dilation", "groups", "multiplier", "inner", "alignment")


class Parameters:
    """Named numbers, each with a level that sets its prior."""

    def __init__(self) -> None:
        self.index: dict[tuple, int] = {}

    def __call__(self, *name: object) -> int:
        """The name starts with the level."""
        return self.index.setdefault(name, len(self.index))


class _Effect(NamedTuple):
    name: tuple
    parts: np.ndarray
    values: np.ndarray | float = 1.0


class Block:
    """Kernels of one family."""

    def __init__(self, name: str, kernels: Sequence[Quantities], parameters: Parameters) -> None:
        operator, _, precision = name.rpartition("/")
        named = dict(zip(kernels[0], table_of(kernels, list(kernels[0])).T))
        main = ENTRIES[operator].terms[0] if operator in ENTRIES else "out"
        factors = [factor.partition(":")[0] for factor in main.split()]
        work = np.prod([named[factor] for factor in factors], axis=0)
        amounts = np.ones(len(kernels)), work, named["activation_bytes"], named["weight_bytes"]
        if operator in _PICKERS:
            moved = 2 * named["bytes"] * named["out"] / np.maximum(named["in"] + named["out"], 1)
            amounts = *amounts[:2], moved, np.zeros(len(kernels))
        self._logs = np.log(np.maximum(np.column_stack(amounts), 1e-3))
        effects = [e for e in _effects(operator, precision, factors, named) if np.max(np.abs(e.values)) > 0.02]
        self.columns = np.array([parameters("unit", "blend"), *(parameters(*effect.name) for effect in effects)])
        self._parts = np.array([effect.parts for effect in effects])
        self._features = np.column_stack([np.broadcast_to(effect.values, len(kernels)) for effect in effects])

    def evaluate(self, values: np.ndarray, slopes: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Milliseconds, and if asked their derivatives by `columns`."""
        blend, effects = 1 / (1 + np.exp(-values[self.columns[0]])), values[self.columns[1:]]
        logs = np.minimum(self._logs + self._features @ (effects[:, None] * self._parts), 30)
        power, log_traffic = 1 + 5 * blend, np.logaddexp(logs[:, 2], logs[:, 3])
        log_busy = np.logaddexp(power * logs[:, 1], power * log_traffic) / power
        floor, busy = np.exp(logs[:, 0]), np.exp(log_busy)
        if not slopes:
            return floor + busy, np.empty(0)
        working = np.exp(power * (logs[:, 1] - log_busy))
        moving = busy * (1 - working) * np.exp(logs[:, 2:].T - log_traffic)
        by_part = np.column_stack([floor, busy * working, *moving])
        by_power = busy * (working * logs[:, 1] + (1 - working) * log_traffic - log_busy) / power
        by_effect = self._features * (by_part @ self._parts.T)
        return floor + busy, np.column_stack([by_power * 5 * blend * (1 - blend), by_effect])


def _effects(operator: str, precision: str, factors: list[str], named: Mapping[str, np.ndarray]) -> Iterator[_Effect]:
    kind = "products" if len(factors) > 2 else "elements"
    yield _Effect(("unit", "floor"), _FLOOR)
    yield _Effect(("unit", kind), _WORK)
    yield _Effect(("unit", "traffic"), _ACTIVATIONS + _WEIGHTS)
    yield _Effect(("precision", "weights"), _WEIGHTS)
    yield _Effect(("precision", kind, precision), _WORK)
    if operator in _MATRICES:
        yield _Effect(("precision", "matrix", precision.removeprefix("u")), _WORK)
    if precision in ("int8", "uint8"):
        yield _Effect(("precision", kind, "8 bits"), _WORK)
        yield _Effect(("family", operator, "8 bits"), _WORK)
    yield _Effect(("operator", "work and traffic", operator), 1 - _FLOOR, 0.5 if operator in _MATRICES else 1.0)
    own = 0.5 if operator in _MATRICES else 1.5
    for part, acts_on in _PARTS.items():
        yield _Effect(("operator", part, operator), acts_on, own if part == "work" else 0.5)
        yield _Effect(("family", part, precision), acts_on)
        yield _Effect(("family", part, operator, precision), acts_on)
    for step, values in _steps(named["bytes"]):
        if step > 5:
            yield _Effect(("size", step), _ACTIVATIONS + _WEIGHTS, values)
    if operator not in ENTRIES or ENTRIES[operator].share < 0.005:
        return
    width = "8 bits" if precision in ("int8", "uint8") else precision
    if operator in _MATRICES:
        for side, name in zip(("rows", "columns", "depth"), _MATRICES[operator]):
            for tile, waste in _wastes(named[name]):
                yield _Effect(("tile", "matrix", side, tile), _WORK, waste)
                yield _Effect(("own tile", "matrix", width, side, tile), _WORK, waste)
            for step, values in _steps(named[name]):
                yield _Effect(("shape", "matrix", side, step), _WORK, values)
        for step, values in _steps(named["out"]):
            yield _Effect(("size", "matrix", step), _WORK, values)
        for step, values in _steps(named["out"] * named[_MATRICES[operator][2]] / 256):
            yield _Effect(("size", "matrix work", step), _WORK, values)
        for tile, waste in _wastes(named["out"] / 2048):  # the last wave of tiles leaves some units idle
            yield _Effect(("own tile", "waves", tile), _WORK, waste)
    for name in (name for name in factors if kind == "products" and name in ("rows", "channels", "filters", "depth")):
        for tile, waste in _wastes(named[name]):
            yield _Effect(("own tile" if operator in _MATRICES else "tile", operator, name, tile), _WORK, waste)
    if "pointwise" in named:  # the two kinds of convolution that have algorithms of their own
        winograd = (named["window"] == 9) & (named["stride"] == 1) & (named["dilation"] == 1) & (named["depth"] > 4)
        for name, holds in (("pointwise", named["pointwise"]), ("winograd", winograd * 1.0)):
            yield _Effect(("family", name, width), _WORK, holds)
    for name in (name for name in (*_SHAPES, "out") if name in named):
        for step, values in _steps(named[name]):
            yield _Effect(("shape", operator, name, step), _WORK if kind == "products" else 1 - _FLOOR, values)
            yield _Effect(("own shape", operator, width, name, step), 1 - _FLOOR, values)


def _wastes(amount: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """How much more work there is, as a logarithm, if the amount is rounded up to each tile."""
    amount = np.maximum(amount, 1)
    return ((tile, np.log(np.ceil(amount / tile) * tile / amount)) for tile in _TILES)


def _steps(amount: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Soft steps from nothing to one, which together can follow any smooth curve."""
    logs = np.log(np.maximum(amount, 1))
    for step, at in enumerate(_STEPS):
        yield step, np.clip((logs - at) / (0.8 + 0.12 * at) + 0.5, 0, 1)
