"""Fits each family's latency model: a tree of regions, and in each a non-negative sum of work terms."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add
from typing import NamedTuple

import numpy as np

from host.catalog import terms_to_try
from host.fitting.nonnegative import NOISE_FLOOR, Normal, solve_sparse
from predictor.latency import KernelModel, Region, Split, Terms, Tree, parse_term, table_of
from predictor.operators.row import Quantities

# A few odd samples can make a region of their own, which then prices many usual kernels by a fluke. So a family that
# has samples to spare needs more in each region: this share of them, within these limits.
_REGION_SHARE, _REGION_SAMPLES = 1 / 120, (5, 12)
_THRESHOLDS_TRIED = 24  # for each quantity
_SPLITS_REFITTED = 2  # of those that look best with the parent's terms
_SIGNIFICANT_SPLIT = 9.0  # times the remaining variance
_OUTLIER = 0.12  # a larger log error comes from a disturbance, or from another path that a split has yet to find
_MOST_PASSES = 5
_ANCHORS = 100
# A region is also fitted to its parent's shape, which keeps it sensible in the directions in which its own samples do
# not vary. The parent weighs as much as this share of the family's samples, within these limits.
_PARENT_SHARE, _PARENT_SAMPLES = 1 / 600, (0.08, 1.5)
_UNKNOWN_SPREAD = 0.15  # what a region is taken to have before its own samples say otherwise


class Sample(NamedTuple):
    quantities: Quantities
    ms: float  # what the kernel itself took
    measured_ms: float  # what was timed to find that out, to which the noise is proportional


def significant(value: float, digits: int = 3) -> float:
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e9 else rounded


@dataclass
class _Node:
    rows: np.ndarray
    columns: list[int]
    coefficients: np.ndarray
    log_errors: np.ndarray  # log of predicted over measured, for each row
    split: tuple[int, float, _Node, _Node] | None = None
    is_split: bool = False

    @cached_property
    def loss(self) -> float:
        """Squared log errors, counted linearly beyond `_OUTLIER`."""
        size = np.abs(self.log_errors)
        inner = np.minimum(size, _OUTLIER)
        return float(inner @ (2 * size - inner))


def _weights(log_errors: np.ndarray) -> np.ndarray:
    """Row weights with which least squares on relative errors has the slope of the loss at these errors.

    Plain relative error would follow the quickest samples: 20 times too high costs it 361, and too low under 1.
    """
    errors = np.where(np.abs(log_errors) < 1e-6, 1e-6, log_errors)
    return np.sqrt(np.clip(errors, -_OUTLIER, _OUTLIER) / (np.exp(errors) * np.expm1(errors)))


class _Family:
    """Every row is divided by its measured time, so residuals are relative errors."""

    def __init__(self, name: str, samples: Sequence[Sample]) -> None:
        self.names = list(samples[0].quantities)
        self.terms = terms_to_try(name)
        self.table = table_of([sample.quantities for sample in samples], self.names)
        ms, measured = np.array([sample[1:] for sample in samples]).T
        self.design = Terms(self.terms, self.names)(self.table) / measured[:, None]
        self.target = ms / measured
        # For each term, the samples in which it is largest for their time: where a wrong term would do most harm.
        self.oddest = np.unique(np.argsort(-self.design, axis=0)[:3])
        self.fewest = int(np.clip(_REGION_SHARE * len(samples), *_REGION_SAMPLES))
        self.parent_weight = float(np.clip(_PARENT_SHARE * len(samples), *_PARENT_SAMPLES))
        self.root = self._fit(np.arange(len(samples)), _MOST_PASSES)

    def plan_split(self, node: _Node) -> float:
        """Finds the node's best split, and returns the loss that it would remove."""
        count = len(node.rows)
        if count < 2 * self.fewest + 2 or node.loss < count * NOISE_FLOOR**2:
            return 0.0
        best, prior = 0.0, self._prior(node)
        for column, threshold in self._promising(node):
            below = self.table[node.rows, column] <= threshold
            left, right = (self._fit(node.rows[side], 2, node, prior) for side in (below, ~below))
            unknowns = len(left.columns) + len(right.columns)
            variance = max((left.loss + right.loss) / max(count - unknowns, 1), NOISE_FLOOR**2)
            extra = max(unknowns - len(node.columns), 0)
            gain = node.loss - left.loss - right.loss - (_SIGNIFICANT_SPLIT + 3 * extra) * variance
            if gain > best:
                best, node.split = gain, (column, threshold, left, right)
        return best

    def _prior(self, node: _Node) -> np.ndarray:
        """The Gram matrix of made-up samples that lie on the node's model: some of its own, and the oddest of all."""
        rows = np.concatenate([node.rows[:: len(node.rows) // _ANCHORS + 1], self.oddest])
        design = self.design[rows]
        modelled = design[:, node.columns] @ node.coefficients + 1 - self.target[rows]
        design = design / np.maximum(modelled, 0.05)[:, None]
        return design.T @ design * (self.parent_weight / len(rows))

    def _fit(self, rows: np.ndarray, passes: int, parent: _Node | None = None, gram: np.ndarray | None = None) -> _Node:
        """Reweighted least squares, which starts from the parent's terms, scaled to these rows."""
        design, target = self.design[rows], self.target[rows]

        def log_errors_of(modelled: np.ndarray) -> np.ndarray:
            return np.log(np.clip(modelled + 1 - target, 1e-3, 1e3))

        def to_median(modelled: np.ndarray) -> float:
            """Rows in which the kernel is a small part of what was timed say little about its scale."""
            telling = (target > 0.3) & (modelled > 0)
            ratios = target[telling] / modelled[telling]
            return float(np.partition(ratios, len(ratios) // 2)[len(ratios) // 2]) if len(ratios) else 1.0

        modelled, prior = target, None
        if parent is not None and gram is not None:
            modelled = design[:, parent.columns] @ parent.coefficients
            ratio, moment = to_median(modelled), gram[:, parent.columns] @ parent.coefficients
            prior = Normal(gram / ratio**2, moment / ratio, float(moment[parent.columns] @ parent.coefficients), 0)
        for _ in range(passes):
            before = log_errors_of(modelled * to_median(modelled))
            weights = _weights(before)
            own = Normal.of(design * weights[:, None], target * weights)
            columns, coefficients, _ = solve_sparse(own if prior is None else Normal(*map(add, own, prior)))
            modelled = design[:, columns] @ coefficients
            after = log_errors_of(modelled)
            if np.abs(after - before).max() < 2 * _OUTLIER:
                break
        return _Node(rows, columns, coefficients, after)

    def _promising(self, node: _Node) -> list[tuple[int, float]]:
        """Scores every threshold at once, by plain least squares on both sides with the node's own terms."""
        table, count = self.table[node.rows], len(node.rows)
        ordered = np.sort(table, axis=0)
        shares = 1 / (1 + np.exp(np.linspace(4.5, -4.5, _THRESHOLDS_TRIED)))  # denser towards both ends
        positions = np.clip((shares * count).astype(int), self.fewest - 1, count - self.fewest - 1)
        tests = [
            (column, value)
            for column, values in enumerate(ordered[positions].T.tolist())
            for value in dict.fromkeys(values)
            if value < ordered[count - self.fewest, column]
        ]
        if not tests:
            return []
        columns, thresholds = (np.array(side) for side in zip(*tests))
        kept = sorted({0, *node.columns})[: max(count // 8, 2)]
        basis = self.design[node.rows[:, None], kept]
        basis = np.column_stack([basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300), self.target[node.rows]])
        basis *= _weights(node.log_errors)[:, None]
        products = (basis[:, :, None] * basis[:, None, :]).reshape(count, -1)
        below = (table[:, columns] <= thresholds).T.astype(float) @ products
        sides = np.concatenate([below, products.sum(0) - below]).reshape(-1, len(kept) + 1, len(kept) + 1)
        moments = sides[:, :-1, -1:]
        explained = (np.linalg.solve(sides[:, :-1, :-1] + 1e-7 * np.eye(len(kept)), moments) * moments).sum((1, 2))
        best_by_column: dict[int, float] = {}
        for index in np.argsort(-explained.reshape(2, -1).sum(0)):
            best_by_column.setdefault(*tests[index])
            if len(best_by_column) == _SPLITS_REFITTED:
                break
        return [(column, _between(ordered[:, column], value)) for column, value in best_by_column.items()]

    def model(self) -> KernelModel:
        used: dict[int, int] = {}
        spreads: list[float] = []

        def tree(node: _Node) -> Tree:
            if node.is_split and node.split:
                column, threshold, left, right = node.split
                return Split(self.names[column], threshold, tree(left), tree(right))
            spread = self._spread(node)
            spreads.append(spread * len(node.rows))
            terms = tuple(used.setdefault(column, len(used)) for column in node.columns)
            return Region(terms, tuple(significant(ms * 1e6) for ms in node.coefficients), round(spread, 3))

        root = tree(self.root)
        terms = tuple(self.terms[column] for column in used)
        swept = swept_ranges(terms, self.names, self.table)
        return KernelModel(terms, root, swept, len(self.target), round(sum(spreads) / len(self.target), 3))

    def _spread(self, node: _Node) -> float:
        """The region's mean leave-one-out error."""
        design = self.design[node.rows][:, node.columns] * node.coefficients * _weights(node.log_errors)[:, None]
        inverse = np.linalg.inv(design.T @ design + 0.02 * np.eye(len(node.columns)))
        leverage = np.einsum("ij,ij->i", design @ inverse, design)
        errors = np.minimum(np.abs(node.log_errors) / np.maximum(1 - leverage, 0.05), 1)
        return float((errors.sum() + _UNKNOWN_SPREAD) / (len(errors) + 1))


def swept_ranges(terms: Sequence[str], names: Sequence[str], table: np.ndarray) -> dict[str, tuple[float, float]]:
    """The least and most of the quantities beyond which the terms are less sure."""
    used = {name for term in terms for name, _ in parse_term(term)}
    sized = {"bytes"} | used & {"channels", "depth", "window", "inner"}
    return {
        name: (significant(values.min(), 2), significant(values.max(), 2))
        for name, values in zip(names, table.T)
        if name in sized
    }


def _between(ordered: np.ndarray, value: float) -> float:
    """A short number that parts `value` from the next larger one."""
    following = float(ordered[np.searchsorted(ordered, value, side="right")])
    middle = ((value + 1) * (following + 1)) ** 0.5 - 1
    return next(
        (short for digits in range(1, 16) if value <= (short := significant(middle, digits)) < following), value
    )


def fit_families(
    samples: Mapping[str, Sequence[Sample]], shares: Mapping[str, float], most_splits: int
) -> dict[str, KernelModel]:
    """All trees grow together, always where a split removes the most error from real models' time."""
    families = {name: _Family(name, rows) for name, rows in sorted(samples.items()) if rows}
    queue: list[tuple[float, int, str, _Node]] = []
    order = itertools.count()

    def offer(name: str, node: _Node, gain: float) -> None:
        if gain > 0:
            heapq.heappush(queue, (-gain / len(families[name].target) * shares[name], next(order), name, node))

    # A node's split is only looked for once half of its error would be worth more than any split found so far.
    for name, family in families.items():
        offer(name, family.root, family.root.loss / 2)
    while queue and most_splits:
        _, _, name, node = heapq.heappop(queue)
        if node.split is None:
            offer(name, node, families[name].plan_split(node))
            continue
        node.is_split, most_splits = True, most_splits - 1
        for child in node.split[2:]:
            offer(name, child, child.loss / 2)
    return {name: family.model() for name, family in families.items()}
