"""Finds what each kernel takes from the times of whole models: the most probable parameters, and how sure they are."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from host.fitting.roofline import PRIORS, Block, Parameters
from predictor.context import waits_ms
from predictor.graph import Graph
from predictor.operators import family, quantities

# A kernel that may vanish is there by a share, which starts at a half and is moved by effects of these levels.
_PRIORS = {**PRIORS, "fusion kind": 0.5, "fusion pair": 0.2, "fusion": 0.06}
_FIXED_LEVELS = ("unit", "fusion kind", "fusion pair", "fusion")
_TILE_GUESS = 0.12  # one of the seven tiles is probably right, and none can save work
_LEAST_NOISE = 0.015
# The degrees of freedom of the priors, whose tails are heavy: one operator on the CPU is likelier than ten slow ones.
_TAIL = 1.5

Names = Sequence[tuple]


class Model(NamedTuple):
    graph: Graph
    is_pack: bool
    doubtful: Mapping[int, Names]  # the nodes that may be no kernel of their own, each with the effects that decide


class Models:
    """The times of several models, as a function of the parameters."""

    def __init__(self, models: Sequence[Model], parameter: Parameters) -> None:
        self.is_pack = np.array([each.is_pack for each in models])
        self._bounds = np.cumsum([0, *(len(each.graph.nodes) for each in models)])
        self.counts = np.diff(self._bounds)
        self._graph = np.repeat(np.arange(len(models)), self.counts)
        ops = [node.op for each in models for node in each.graph.nodes]
        rows: dict[str, list[int]] = {}
        for row, op in enumerate(ops):
            rows.setdefault(family(op), []).append(row)
        named = {op: quantities(op) for op in dict.fromkeys(ops)}
        self.bytes = np.bincount(self._graph, [named[op]["bytes"] for op in ops])
        self.kernels = {name: [named[ops[row]] for row in members] for name, members in rows.items()}
        self._blocks = [(np.array(rows[name]), Block(name, each, parameter)) for name, each in self.kernels.items()]
        doubts = [
            (first + index, parameter(*name))
            for first, each in zip(self._bounds, models)
            for index, names in each.doubtful.items()
            for name in names
        ]
        self._doubted, self._doubts = np.array(doubts, int).reshape(-1, 2).T
        # Every kernel of a pack has inputs and outputs of its own, which inside a network would never be copied.
        self._edge_bytes = np.array([each.is_pack and _edge_bytes(each.graph) for each in models], float)
        self.whole = [parameter("unit", name) for name in ("invoke", "launch", "edge")]

    def predict(self, values: np.ndarray, slopes: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each model's log time, and if asked its derivatives."""
        count, (invoke, launch, edge) = len(self.is_pack), np.exp(values[self.whole])
        ms, parts = np.zeros(len(self._graph)), []
        for rows, block in self._blocks:
            ms[rows], part = block.evaluate(values, slopes)
            parts.append(part)
        present = np.ones(len(ms))
        present[self._doubted] = 0.5
        np.subtract.at(present, self._doubted, values[self._doubts])
        waits = waits_ms(ms * present, launch * present, self._bounds)
        total = invoke + edge * self._edge_bytes + np.bincount(self._graph, ms * present + waits, count)
        total = np.maximum(total, 1e-9)
        jacobian = np.zeros((count, len(values) * slopes))
        if slopes:
            # Up to the last kernel that had to wait, the launches set the pace. From there on, the kernels do.
            order = np.arange(len(ms))
            last = np.maximum.reduceat(np.where(waits > 0, order, -1), self._bounds[:-1])[self._graph]
            working, launching = order >= last, order <= last
            for (rows, block), part in zip(self._blocks, parts):
                graphs, firsts = np.unique(self._graph[rows], return_index=True)
                weighted = part * (present * working)[rows, None]
                jacobian[np.ix_(graphs, block.columns)] += np.add.reduceat(weighted, firsts)
            by_presence = (ms * working + launch * launching)[self._doubted]
            np.subtract.at(jacobian, (self._graph[self._doubted], self._doubts), by_presence)
            launches = np.bincount(self._graph, present * launching, count)
            jacobian[:, self.whole] = np.column_stack([[invoke] * count, launch * launches, edge * self._edge_bytes])
        return np.log(total), jacobian / total[:, None]


class Sums:
    """There are far more parameters than models, so every system is solved in the models' dimension."""

    values: np.ndarray

    def __init__(self, models: Sequence[Model], measured_ms: Sequence[float], start: Sums | None = None) -> None:
        self.parameters, self.measured = Parameters(), np.array(measured_ms)
        self.models = Models(models, self.parameters)
        self._levels = np.array([list(_PRIORS).index(name[0]) for name in self.parameters.index])
        self._variance = np.array(list(_PRIORS.values()))[self._levels] ** 2
        self._noise = np.where(self.models.is_pack, 0.1, 0.06) ** 2
        self._mean = self._first_guess()
        known = dict(zip(start.parameters.index, start.values)) if start else {}
        self.values = np.array([known.get(name, self._mean[i]) for name, i in self.parameters.index.items()])

    def _first_guess(self) -> np.ndarray:
        """Units from the data, so that nothing is assumed of the device's speed."""
        per_kernel = float(np.quantile(self.measured / self.models.counts, 0.05))
        per_byte = float(np.quantile(self.measured / self.models.bytes, 0.2)) / 2
        guesses = {"invoke": self.measured.min() / 2, "launch": per_kernel, "floor": per_kernel / 3}
        guesses |= {"traffic": per_byte, "edge": per_byte / 10, "elements": per_byte * 2, "products": per_byte / 8}
        known = {("unit", name): float(np.log(ms)) for name, ms in guesses.items()} | {("unit", "blend"): -1.0}
        return np.array([known.get(name, _TILE_GUESS * (name[0] == "tile")) for name in self.parameters.index])

    def solve(self, steps: int) -> None:
        """Gauss-Newton. On the way, the noise and each level's prior are set to what makes the timings likeliest."""
        target, weights = np.log(self.measured), np.ones(len(self.measured))

        def badness(values: np.ndarray, logs: np.ndarray) -> float:
            misfit = weights * (target - logs) ** 2 / self._noise
            return float(misfit.sum() + ((values - self._mean) ** 2 / self._variance).sum())

        for step in range(steps):
            logs, jacobian = self.models.predict(self.values, slopes=True)
            if step > 3:
                weights = np.minimum(1, 2 * np.sqrt(self._noise) / np.maximum(np.abs(target - logs), 1e-9))
            self._scaled = jacobian * self._variance
            self._inverse = np.linalg.inv(self._scaled @ jacobian.T + np.diag(self._noise / weights))
            dual = self._inverse @ (target - logs + jacobian @ (self.values - self._mean))
            self.held_out_ms = self.measured * np.exp(-dual / self._inverse.diagonal())
            move, before = self._mean + dual @ self._scaled - self.values, badness(self.values, logs)
            for length in min(1.0, 2 / np.abs(move).max()) * 0.5 ** np.arange(6):
                moved = self.values + length * move
                if badness(moved, self.models.predict(moved)[0]) < before:
                    self.values = moved
                    break
            if 3 < step < steps - 3:
                self._reweigh(jacobian, dual, weights)

    def _reweigh(self, jacobian: np.ndarray, dual: np.ndarray, weights: np.ndarray) -> None:
        """MacKay's rule: a variance is the squared values over how many of them the timings determine."""
        determined = np.einsum("ij,ij->j", self._inverse @ jacobian, self._scaled)
        squares = (self.values - self._mean) ** 2
        for level, (name, prior) in enumerate(_PRIORS.items()):
            if name not in _FIXED_LEVELS:
                members = self._levels == level
                usual = (np.minimum(squares[members], 9 * prior**2).sum() + 2 * prior**2) / (
                    determined[members].sum() + 2
                )
                own = squares[members] + self._variance[members] * (1 - determined[members])
                self._variance[members] = (_TAIL * usual + own) / (_TAIL + 1)
        noise = self._noise / weights
        squares, free = weights * (dual * noise) ** 2, self._inverse.diagonal() * noise
        for members in (self.models.is_pack, ~self.models.is_pack):
            self._noise[members] = max((squares[members].sum() + 0.05**2) / (free[members].sum() + 1), _LEAST_NOISE**2)

    @property
    def all_values(self) -> np.ndarray:
        """With a zero for each parameter that has been named since the fit, and so had no part in it."""
        return np.pad(self.values, (0, len(self.parameters.index) - len(self.values)))

    def covariance(self, slopes: np.ndarray, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Of the errors of quantities that have these derivatives by these parameters, one in each row."""
        known, columns = len(self.values), np.asarray(columns)
        later = itertools.islice(reversed(self.parameters.index), len(self.parameters.index) - known)
        variance = np.concatenate([self._variance, [_PRIORS[name[0]] ** 2 for name in later][::-1]])
        seen = slopes[:, columns < known] @ self._scaled[:, columns[columns < known]].T
        return (slopes * variance[columns]) @ slopes.T - seen @ self._inverse @ seen.T

    def most_telling(self, offered: Sequence[Model], worth: Sequence[float], count: int) -> list[int]:
        """Those whose times would most lower the errors of all, each error weighted by its model's `worth`."""
        models = Models(offered, self.parameters)
        _, slopes = models.predict(self.all_values, slopes=True)
        errors = self.covariance(slopes, np.arange(slopes.shape[1]))
        # An error matters less and less once it is a miss anyway.
        weights = np.array(worth) / (errors.diagonal() + 0.1**2)
        noise = np.where(models.is_pack, self._noise.max(), self._noise[~self.models.is_pack].mean())
        chosen: list[int] = []
        for _ in range(count):
            gains = weights @ errors**2 / (errors.diagonal() + noise)
            gains[chosen] = -1
            chosen.append(best := int(gains.argmax()))
            errors = errors - np.outer(errors[best], errors[best]) / (errors[best, best] + noise[best])
        return chosen


def _edge_bytes(graph: Graph) -> int:
    edges = {*graph.outputs, *(port.id for port in graph.inputs)}
    return sum(tensor.nbytes for value, tensor in graph.tensors() if value in edges)
