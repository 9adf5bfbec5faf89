"""Finds what each kernel takes from the times of whole models: the most probable parameters, and how sure they are."""

from __future__ import annotations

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
_LEAST_NOISE = 0.015

Names = Sequence[tuple]


class Timed(NamedTuple):
    graph: Graph
    ms: float
    is_pack: bool
    doubtful: Mapping[int, Names]  # the nodes that may be no kernel of their own, each with the effects that decide


class Sums:
    """There are far more parameters than models, so every system is solved in the models' dimension."""

    def __init__(self, timed: Sequence[Timed], start: Mapping[tuple, float] | None = None) -> None:
        self.parameters = parameter = Parameters()
        self.measured = np.array([each.ms for each in timed])
        self._is_pack = np.array([each.is_pack for each in timed])
        self._bounds = np.cumsum([0, *(len(each.graph.nodes) for each in timed)])
        self._graph = np.repeat(np.arange(len(timed)), np.diff(self._bounds))
        ops = [node.op for each in timed for node in each.graph.nodes]
        rows: dict[str, list[int]] = {}
        for row, op in enumerate(ops):
            rows.setdefault(family(op), []).append(row)
        named = {op: quantities(op) for op in dict.fromkeys(ops)}
        self.kernels = {name: [named[ops[row]] for row in members] for name, members in rows.items()}
        self._blocks = [(np.array(rows[name]), Block(name, each, parameter)) for name, each in self.kernels.items()]
        doubts = [
            (first + index, parameter(*name))
            for first, each in zip(self._bounds, timed)
            for index, names in each.doubtful.items()
            for name in names
        ]
        self._doubted, self._doubts = np.array(doubts, int).reshape(-1, 2).T
        # Every kernel of a pack has inputs and outputs of its own, which inside a network would never be copied.
        self._edge_bytes = np.array([_edge_bytes(each.graph) * each.is_pack for each in timed], float)
        self._whole = [parameter("unit", name) for name in ("invoke", "launch", "edge")]
        self._levels = np.array([list(_PRIORS).index(name[0]) for name in parameter.index])
        self._variance = np.array(list(_PRIORS.values()))[self._levels] ** 2
        self._noise = np.where(self._is_pack, 0.1, 0.06) ** 2
        self._mean = self._first_guess()
        self.values = np.array([(start or {}).get(name, self._mean[i]) for name, i in parameter.index.items()])

    def _first_guess(self) -> np.ndarray:
        """Units from the data, so that nothing is assumed of the device's speed."""
        per_kernel = float(np.quantile(self.measured / np.diff(self._bounds), 0.05))
        total_bytes = np.zeros(len(self.measured))
        for (rows, _), kernels in zip(self._blocks, self.kernels.values()):
            np.add.at(total_bytes, self._graph[rows], [kernel["bytes"] for kernel in kernels])
        per_byte = float(np.quantile(self.measured / total_bytes, 0.2)) / 2
        guesses = {"invoke": self.measured.min() / 2, "launch": per_kernel, "floor": per_kernel / 3}
        guesses |= {"traffic": per_byte, "edge": per_byte / 10, "elements": per_byte * 2, "products": per_byte / 8}
        known = {("unit", name): float(np.log(ms)) for name, ms in guesses.items()} | {("unit", "blend"): -1.0}
        return np.array([known.get(name, 0.0) for name in self.parameters.index])

    def whole(self) -> list[float]:
        """The milliseconds of a call, of a launch, and of a byte at a pack's edge."""
        return np.exp(self.values[self._whole]).tolist()

    def predict(self, values: np.ndarray, slopes: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each model's log time, and if asked its derivatives."""
        count, (invoke, launch, edge) = len(self.measured), np.exp(values[self._whole])
        ms, parts = np.zeros(len(self._graph)), []
        for rows, block in self._blocks:
            ms[rows], part = block.evaluate(values, slopes)
            parts.append(part)
        present = np.ones(len(ms))
        present[self._doubted] = 0.5
        np.subtract.at(present, self._doubted, values[self._doubts])
        present = np.maximum(present, -0.2)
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
            jacobian[:, self._whole] = np.column_stack([[invoke] * count, launch * launches, edge * self._edge_bytes])
        return np.log(total), jacobian / total[:, None]

    def solve(self, steps: int) -> None:
        """Gauss-Newton. On the way, the noise and each level's prior are set to what makes the timings likeliest."""
        target, weights = np.log(self.measured), np.ones(len(self.measured))

        def badness(values: np.ndarray, logs: np.ndarray) -> float:
            misfit = weights * (target - logs) ** 2 / self._noise
            return float(misfit.sum() + ((values - self._mean) ** 2 / self._variance).sum())

        for step in range(steps):
            logs, jacobian = self.predict(self.values, slopes=True)
            if step > 3:
                weights = np.minimum(1, 2 * np.sqrt(self._noise) / np.maximum(np.abs(target - logs), 1e-9))
            self._scaled = jacobian * self._variance
            self._inverse = np.linalg.inv(self._scaled @ jacobian.T + np.diag(self._noise / weights))
            dual = self._inverse @ (target - logs + jacobian @ (self.values - self._mean))
            self.held_out_ms = self.measured * np.exp(-dual / self._inverse.diagonal())
            move, before = self._mean + dual @ self._scaled - self.values, badness(self.values, logs)
            for length in min(1.0, 2 / np.abs(move).max()) * 0.5 ** np.arange(6):
                moved = self.values + length * move
                if badness(moved, self.predict(moved)[0]) < before:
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
                self._variance[members] = (squares[members].sum() + 2 * prior**2) / (determined[members].sum() + 2)
        noise = self._noise / weights
        squares, free = weights * (dual * noise) ** 2, self._inverse.diagonal() * noise
        for members in (self._is_pack, ~self._is_pack):
            self._noise[members] = max((squares[members].sum() + 0.05**2) / (free[members].sum() + 1), _LEAST_NOISE**2)

    def error_of(self, columns: Sequence[int] | np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The standard errors of quantities that have these derivatives, one in each row."""
        known = len(self.values)
        columns = np.asarray(columns)
        levels = [name[0] for name in list(self.parameters.index)[known:]]
        variance = np.concatenate([self._variance, [_PRIORS[level] ** 2 for level in levels]])
        seen = slopes[:, columns < known] @ self._scaled[:, columns[columns < known]].T
        return np.sqrt(np.maximum(slopes**2 @ variance[columns] - ((seen @ self._inverse) * seen).sum(1), 0))


def _edge_bytes(graph: Graph) -> int:
    edges = {*graph.outputs, *(port.id for port in graph.inputs)}
    return sum(tensor.nbytes for value, tensor in graph.tensors() if value in edges)
