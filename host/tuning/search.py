"""Searches the mixes. Estimates choose which to try, each try is really quantised and run, and the estimates learn."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from host.system.errors import UserError
from host.tuning.judge import Error, Judge
from host.tuning.space import DYNAMIC, FLOAT16, FLOAT32, INT8, LATENCY, PRECISIONS, SIZE, Space, layers_of, precision_of
from predictor import LathostError, Prediction, Predictor
from predictor.operators import quantities, weights_of
from predictor.readers import Shapes

if TYPE_CHECKING:
    from host.tuning.quantizer import Quantizer

Mix = tuple[int, ...]

# What measuring the layers should take, and what the search may. With the finalists, that is under two minutes.
_SENSITIVITY_S, _SEARCH_S = 35.0, 35.0
_FEWEST_SENSITIVITY_SAMPLES = 4
_HALVINGS = 6
# A mix is tried if it may gain this share, and its estimated error is within this factor of the budget.
_WORTHWHILE, _DOUBT = 0.003, 1.3
_CHILDREN, _MOST_PARENTS = 600, 150
_FIRST_GENERATIONS, _LATER_GENERATIONS = 60, 4


@dataclass(frozen=True)
class Budget:
    max_error: float
    max_bytes: float = float("inf")
    goal: str = LATENCY


@dataclass(frozen=True)
class TriedMix:
    mix: Mix
    predicted_ms: float
    size_bytes: int
    error: Error

    def cost(self, goal: str) -> float:
        return self.predicted_ms if goal == LATENCY else self.size_bytes


class Search:
    def __init__(self, quantizer: Quantizer, predictor: Predictor, judge: Judge, shapes: Shapes) -> None:
        self.quantizer, self._predictor, self.judge, self._shapes = quantizer, predictor, judge, shapes
        self._float = predictor.predict(quantizer.working_copy, shapes=shapes)
        self.layers = layers_of(self._float)
        self._space = Space(predictor, self._float.graph, self.layers)
        self._float_bytes = len(quantizer.restored(quantizer.working_copy))
        self._name_bytes = self._float_bytes - len(quantizer.working_copy)
        self._random = np.random.default_rng(0)
        self._output_errors: dict[Mix, float] = {}
        self.trials: dict[Mix, TriedMix | None] = {}  # None for a mix that cannot be made, predicted or run
        self.obstacles: Counter[str] = Counter()  # why mixes were left out

    def options(self) -> list[list[int]]:
        return [np.flatnonzero(row).tolist() for row in self._space.allowed]

    def model(self, mix: Iterable[int]) -> bytes:
        """The weights' precisions concern the layer's main operator, and int8 all that are fused with it."""
        chosen = zip(self.layers, (PRECISIONS[index] for index in mix))
        return self.quantizer.quantize(
            {node.name: name for layer, name in chosen for node in (layer if name == INT8 else layer[:1])}
        )

    def _predicted(self, model: bytes) -> Prediction:
        prediction = self._predictor.predict(model, shapes=self._shapes, partial=True)
        if prediction.unmeasured:
            raise UserError(f"{self._predictor.source} has not measured {min(prediction.unmeasured)}")
        return prediction

    def measure_layers(self, on_progress: Callable[[float], object] = lambda share: None) -> None:
        """Changes one layer at a time, for its error, its time and its size in each precision that it can have.

        Each change means writing the whole model, so in a very large one, neighbours are changed together.
        """
        weighted = [index for index, layer in enumerate(self.layers) if weights_of(layer[0].op)]
        candidates = {FLOAT16: weighted, DYNAMIC: weighted, INT8: list(range(len(self.layers)))}
        changes = max(sum(map(len, candidates.values())), 1)
        started = time.monotonic()
        self._predicted(self.quantizer.restored(self.quantizer.working_copy))  # about as long as quantising
        writing_s = time.monotonic() - started
        self.judge.error(self.quantizer.working_copy, _FEWEST_SENSITIVITY_SAMPLES)
        running_s = time.monotonic() - started - writing_s + 1e-6
        together = math.ceil(changes * (writing_s + running_s) / _SENSITIVITY_S)
        spare_s = _SENSITIVITY_S * together / changes - writing_s
        count = max(int(min(spare_s / running_s, 8) * _FEWEST_SENSITIVITY_SAMPLES), _FEWEST_SENSITIVITY_SAMPLES)
        for name, positions in candidates.items():
            for start in range(0, len(positions), together):
                self._measure(positions[start : start + together], PRECISIONS.index(name), count)
                on_progress(len(positions[start : start + together]) / changes)
        # One sensitive layer would taint all its neighbours, so the worst groups are halved.
        halved: set[Mix] = set()
        for _ in range(_HALVINGS):
            groups = [mix for mix in self._output_errors if np.count_nonzero(mix) > 1 and mix not in halved]
            if groups:
                halved.add(worst := max(groups, key=self._output_errors.__getitem__))
                for half in np.array_split(np.flatnonzero(worst), 2):
                    self._measure(half.tolist(), max(worst), count)

    def _measure(self, positions: list[int], choice: int, count: int) -> None:
        mix = np.zeros(len(self.layers), int)
        mix[positions] = choice
        try:
            model = self.model(mix)
            prediction = self._predicted(model)
            # The quantizer passes over, in silence, what it has no rule for.
            changed = {node.name for node in prediction.graph.nodes if precision_of(node) == PRECISIONS[choice]}
            taken = [position for position in positions if self.layers[position][0].name in changed]
            if not taken:
                return
            mix[list(set(positions) - set(taken))] = 0
            self._output_errors[tuple(mix.tolist())] = self.judge.error(model, count).output
        except (UserError, LathostError) as error:
            if len(positions) == 1:
                self.obstacles[str(error).partition("\n")[0]] += 1
            for half in (positions[::2], positions[1::2]) if len(positions) > 1 else ():
                self._measure(half, choice, count)
            return
        sizes = np.array([quantities(self.layers[position][0].op)["weight_bytes"] + 1 for position in taken])
        self._space.allowed[taken, choice] = True
        self._space.extra_bytes[taken, choice] = (len(model) - len(self.quantizer.working_copy)) * sizes / sizes.sum()
        for position in taken:
            names = {node.name for node in self.layers[position]}
            self._space.extra_ms[position, choice] = _ms(prediction, names) - _ms(self._float, names)

    def attempt(self, mix: Mix) -> TriedMix | None:
        if mix not in self.trials:
            try:
                model = self.model(mix)
                predicted_ms, error = self._predicted(model).latency_ms, self.judge.error(model)
                self.trials[mix] = TriedMix(mix, predicted_ms, len(model) + self._name_bytes, error)
                self._output_errors[mix] = error.output
            except (UserError, LathostError) as error:
                self.obstacles[str(error).partition("\n")[0]] += 1
                self.trials[mix] = None
        return self.trials[mix]

    def within(self, budget: Budget) -> list[TriedMix]:
        """The tried mixes that keep the budget, best first."""
        kept = (t for t in self.trials.values() if t and t.error.bound <= budget.max_error)
        fitting = (trial for trial in kept if trial.size_bytes <= budget.max_bytes)
        return sorted(fitting, key=lambda trial: (trial.cost(budget.goal), trial.error.output))

    def run(self, budget: Budget, on_try: Callable[[], object] = lambda: None) -> None:
        """Most tries go to the goal. The rest give the Pareto set its other ends: less error, and the other cost."""
        for choice in range(len(PRECISIONS)):
            self.attempt(tuple((choice * self._space.allowed[:, choice]).tolist()))
        if not self._space.allowed[:, 1:].any():
            return
        other = SIZE if budget.goal == LATENCY else LATENCY
        aims = ((budget.goal, 1.0, 60), (budget.goal, 0.8, 6), (budget.goal, 0.5, 6), (other, 1.0, 12))
        for goal, share, tries in aims:
            aim = Budget(budget.max_error * share, budget.max_bytes, goal)
            deadline = time.monotonic() + _SEARCH_S * tries / sum(each[2] for each in aims)
            parents = np.array(list(self.trials))
            for number in range(tries):
                parents, mix = self._next(aim, parents, _LATER_GENERATIONS if number else _FIRST_GENERATIONS, deadline)
                if mix is None or (number > 1 and time.monotonic() > deadline):
                    break
                self.attempt(mix)
                on_try()
        half = PRECISIONS.index(FLOAT16)
        for best in self.within(budget)[:1]:  # float16 halves what is left in float32, at no cost in time
            unchanged = (np.array(best.mix) == PRECISIONS.index(FLOAT32)) & self._space.allowed[:, half]
            self.attempt(tuple(np.where(unchanged, half, best.mix).tolist()))

    def _next(
        self, aim: Budget, parents: np.ndarray, generations: int, deadline: float
    ) -> tuple[np.ndarray, Mix | None]:
        """The best mix that should keep the budget, or else the better one that is likeliest to."""
        space = self._space
        space.learn(np.array(list(self._output_errors)), np.array(list(self._output_errors.values())))
        for _ in range(generations):
            pool = np.vstack([parents, self._children(parents)])
            excess = np.maximum(self._float_bytes + space.extra(pool, SIZE) - aim.max_bytes, 0)
            pool = pool[excess == excess.min()]
            costs, errors = space.extra(pool, aim.goal), space.error(pool)
            parents = pool[_front(costs, errors)]
            if time.monotonic() > deadline:
                break
        best = self.within(aim)
        most = (
            space.extra(np.array([best[0].mix]), aim.goal)[0] - _WORTHWHILE * best[0].cost(aim.goal) if best else np.inf
        )
        bounds = errors * self._bound_per_error()
        hopeful = np.flatnonzero((costs < most) & (bounds <= _DOUBT * aim.max_error) & (excess.min() == 0))
        order = hopeful[np.lexsort((costs[hopeful], np.maximum(bounds[hopeful], aim.max_error)))]
        return parents, next((mix for index in order if (mix := tuple(pool[index].tolist())) not in self.trials), None)

    def _bound_per_error(self) -> float:
        """Turns an output error into what the budget is about, as the latest tries did."""
        errors = [trial.error for trial in self.trials.values() if trial][-8:]
        return sum(max(each.bound, 0) for each in errors) / max(sum(each.output for each in errors), 1e-30)

    def _children(self, parents: np.ndarray) -> np.ndarray:
        """Each changes one or two runs of layers, mostly short: a lone int8 layer seldom repays its conversions."""
        children, count = parents[self._random.integers(len(parents), size=_CHILDREN)], parents.shape[1]
        positions = np.arange(count)
        for share in (1.0, 0.5):
            starts = self._random.integers(count, size=(_CHILDREN, 1))
            lengths = (count + 1) ** (self._random.random((_CHILDREN, 1)) ** 2) // 1
            choices = self._random.integers(len(PRECISIONS), size=(_CHILDREN, 1))
            inside = (
                (positions >= starts) & (positions < starts + lengths) & (self._random.random((_CHILDREN, 1)) < share)
            )
            children = np.where(inside, choices * self._space.allowed[positions, choices], children)
        return children


def _ms(prediction: Prediction, names: set[str]) -> float:
    return sum(kernel.latency_ms or 0.0 for kernel in prediction.kernels if kernel.node.name in names)


def _front(costs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The indices of the mixes that no other beats in both, thinned out evenly."""
    order = np.lexsort((errors, costs))
    ordered = errors[order]
    front = order[np.r_[True, ordered[1:] < np.minimum.accumulate(ordered)[:-1]]]
    return front[np.unique(np.linspace(0, len(front) - 1, _MOST_PARENTS).round().astype(int))]
