"""Fits each family's latency model: a tree of regions, and in each a non-negative sum of work terms."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from host.catalog import terms_to_try
from host.fitting.nonnegative import NOISE_FLOOR, Normal, Solution, solve_sparse
from predictor.latency import KernelModel, Region, Split, Terms, Tree, parse_term, table_of
from predictor.operators.row import Quantities

_FEWEST_IN_REGION = 4
_THRESHOLDS_TRIED = 14  # for each quantity
_SPLITS_REFITTED = 3  # of those that look best with the parent's terms
_SIGNIFICANT_SPLIT = 25.0  # times the remaining variance
# A region is also fitted to its parent's shape, with the weight of this many samples. That keeps it sensible in the
# directions in which its own samples do not vary.
_PARENT_WEIGHT = 0.02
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
    normal: Normal
    solution: Solution
    split: tuple[int, float, _Node, _Node] | None = None
    is_split: bool = False


class _Family:
    """Every row is divided by its measured time, so squared errors are relative ones."""

    def __init__(self, name: str, samples: Sequence[Sample]) -> None:
        self.names = list(samples[0].quantities)
        self.terms = terms_to_try(name)
        self.table = table_of([sample.quantities for sample in samples], self.names)
        ms, measured = np.array([sample[1:] for sample in samples]).T
        self.design = Terms(self.terms, self.names)(self.table) / measured[:, None]
        self.target = ms / measured
        normal = Normal.of(self.design, self.target)
        self.root = _Node(np.arange(len(samples)), normal, solve_sparse(normal))

    def plan_split(self, node: _Node) -> float:
        """Finds the node's best split, and returns the squared error that it would remove."""
        count = len(node.rows)
        if count < 2 * _FEWEST_IN_REGION + 2 or node.solution.squared_error < count * NOISE_FLOOR**2:
            return 0.0
        best = 0.0
        for column, threshold in self._promising(node):
            below = self.table[node.rows, column] <= threshold
            left, right = (self._child(node, node.rows[side]) for side in (below, ~below))
            error = left.solution.squared_error + right.solution.squared_error
            unknowns = len(left.solution.columns) + len(right.solution.columns)
            variance = max(error / max(count - unknowns, 1), NOISE_FLOOR**2)
            extra = max(unknowns - len(node.solution.columns), 0)
            gain = node.solution.squared_error - error - (_SIGNIFICANT_SPLIT + 3 * extra) * variance
            if gain > best:
                best, node.split = gain, (column, threshold, left, right)
        return best

    def _child(self, parent: _Node, rows: np.ndarray) -> _Node:
        design, target = self.design[rows], self.target[rows]
        normal = Normal.of(design, target)
        columns, coefficients, _ = parent.solution
        inherited = design[:, columns] @ coefficients
        ratio = float(target.sum() / inherited.sum()) if inherited.sum() > 0 and target.sum() > 0 else 1.0
        gram = parent.normal.gram * (_PARENT_WEIGHT / len(parent.rows) / max(ratio, 1) ** 2)
        moment = gram[:, columns] @ coefficients * ratio
        energy = float(moment[columns] @ coefficients * ratio)
        solution = solve_sparse(Normal(normal.gram + gram, normal.moment + moment, normal.energy + energy, len(rows)))
        residual = design[:, solution.columns] @ solution.coefficients - target
        return _Node(rows, normal, solution._replace(squared_error=float(residual @ residual)))

    def _promising(self, node: _Node) -> list[tuple[int, float]]:
        """Scores every threshold at once, by plain least squares on both sides with the node's own terms."""
        table, count = self.table[node.rows], len(node.rows)
        ordered = np.sort(table, axis=0)
        shares = 1 / (1 + np.exp(np.linspace(3.5, -3.5, _THRESHOLDS_TRIED)))  # denser towards both ends
        positions = np.clip((shares * count).astype(int), _FEWEST_IN_REGION - 1, count - _FEWEST_IN_REGION - 1)
        tests = [
            (column, value)
            for column, values in enumerate(ordered[positions].T.tolist())
            for value in dict.fromkeys(values)
            if value < ordered[count - _FEWEST_IN_REGION, column]
        ]
        if not tests:
            return []
        columns, thresholds = (np.array(side) for side in zip(*tests))
        kept = (
            sorted({0, *node.solution.columns})[: max(count // 8, 2)]
            if count < 40
            else sorted({0, *node.solution.columns})
        )
        basis = self.design[node.rows[:, None], kept]
        basis = np.column_stack([basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300), self.target[node.rows]])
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
            columns, coefficients, spread = self._polished(node)
            spreads.append(spread * len(node.rows))
            terms = tuple(used.setdefault(column, len(used)) for column in columns)
            return Region(terms, tuple(significant(ms * 1e6) for ms in coefficients), round(spread, 3))

        root = tree(self.root)
        terms = tuple(self.terms[column] for column in used)
        sized = {"bytes"} | {name for term in terms for name, _ in parse_term(term)} & {
            "channels",
            "depth",
            "window",
            "inner",
        }
        swept = {
            name: (significant(values.min(), 2), significant(values.max(), 2))
            for name, values in zip(self.names, self.table.T)
            if name in sized
        }
        return KernelModel(terms, root, swept, len(self.target), round(sum(spreads) / len(self.target), 3))

    def _polished(self, node: _Node) -> tuple[list[int], np.ndarray, float]:
        """The region's terms, its coefficients with outliers played down, and its leave-one-out error."""
        columns, coefficients, _ = node.solution
        design, target = self.design[node.rows[:, None], np.array(columns, int)] * coefficients, self.target[node.rows]
        factors, leverage = np.ones(len(columns)), np.zeros(len(target))
        for _ in range(3 if columns else 0):
            residual = np.abs(design @ factors - target)
            weights = np.minimum(1, 3 * max(float(np.median(residual)), NOISE_FLOOR) / np.maximum(residual, 1e-12))
            inverse = np.linalg.inv((design.T * weights) @ design + _PARENT_WEIGHT * np.eye(len(columns)))
            factors = np.maximum(inverse @ (design.T @ (weights * target) + _PARENT_WEIGHT), 0)
            leverage = np.einsum("ij,ij->i", design @ inverse, design) * weights
        errors = np.minimum(np.abs(design @ factors - target) / np.maximum(1 - leverage, 0.05), 1)
        return columns, coefficients * factors, float((errors.sum() + _UNKNOWN_SPREAD) / (len(errors) + 1))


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

    def consider(name: str, node: _Node) -> None:
        family = families[name]
        gain = family.plan_split(node)
        if gain > 0:
            heapq.heappush(queue, (-gain / len(family.target) * shares[name], next(order), name, node))

    for name, family in families.items():
        consider(name, family.root)
    for _ in range(most_splits):
        if not queue:
            break
        _, _, name, node = heapq.heappop(queue)
        assert node.split is not None
        node.is_split = True
        for child in node.split[2:]:
            consider(name, child)
    return {name: family.model() for name, family in families.items()}
