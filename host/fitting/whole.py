"""A predictor from the times of a few whole models, for a device that cannot run the agent.

There are far more work terms than models, so none is chosen: each starts from a guess, and the times correct them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from host.catalog import ENTRIES
from host.catalog.entry import COMMON_TERMS, expand
from host.fitting.factors import Effects, Factors
from host.fitting.fit import summary_of
from host.fitting.regions import significant, swept_ranges
from predictor import Graph, Predictor, Target
from predictor.context import Context
from predictor.graph import Operation
from predictor.latency import KernelModel, Region, Split, Terms, Tree, table_of
from predictor.lowering import lower
from predictor.operators import ONCE_ONLY, family, quantities

FEWEST_MODELS = 5

# First guesses, in the time of one multiply-add of a matrix product. The fit finds the device's speed.
_UNITS = {"": 1e4, "activation_bytes": 2.0, "weight_bytes": 1.0}
_ELEMENT = 6.0  # one step of an operator that reuses nothing, such as a depthwise convolution
_SIDE_SHARE = 0.05  # of a family's time, for each of the catalog's lesser terms
_TILED_SHARE = 2 / 3  # of a term, spread over the tiles that it might be rounded to
# Where a kernel may turn slower, mostly as it outgrows a cache of unknown size: the quantity, its rising thresholds,
# the term that gets dearer at each (by default the main one), and a guess at by how much.
_STEPS = (
    ("activation_bytes", [round(2 ** (half / 2)) for half in range(36, 48)], "activation_bytes", 0.1),
    ("weight_bytes", [1 << 14, 1 << 16, 1 << 18, 1 << 20], None, 0.03),
    ("stride", [1], None, 0.1),
)
_NEGLIGIBLE = 1e-4  # a term with less of its family's time is left out of the file
# A 90% interval is this many standard errors wide, with some allowance for long tails.
_INTERVAL_ERRORS = 2.0
# Half the interval is at least this over the number of models: a few held-out errors can all be small by luck.
_LUCK = 0.6


class _Part(NamedTuple):
    """One term with its guessed coefficient, in all of a family's kernels or in those above a threshold."""

    term: str
    guess: float
    effects: Effects
    above: tuple[str, float] | None = None


class _Family:
    """One family's kernels in all the models, and the parts that their time is taken to have."""

    def __init__(self, name: str, owners: Mapping[Operation, list[int]], models: int) -> None:
        kernels = [quantities(op) for op in owners]
        self.names = list(kernels[0])
        self.table = table_of(kernels, self.names)
        kernel, owner = np.array([(row, model) for row, each in enumerate(owners.values()) for model in each]).T
        self._uses = np.bincount(kernel)
        self.parts = list(self._guess(name))
        ms = Terms([part.term for part in self.parts], self.names)(self.table) * [part.guess for part in self.parts]
        for column, part in enumerate(self.parts):
            if part.above:
                ms[:, column] *= self._column(part.above[0]) > part.above[1]
        self.by_model = np.zeros((models, len(self.parts)))
        np.add.at(self.by_model, owner, ms[kernel])

    def _column(self, quantity: str) -> np.ndarray:
        return self.table[:, self.names.index(quantity)]

    def _totals(self, terms: Sequence[str]) -> list[float]:
        return (self._uses @ Terms(terms, self.names)(self.table)).tolist()

    def _guess(self, name: str) -> Iterator[_Part]:
        operator, _, precision = name.rpartition("/")
        groups = _term_groups(operator)
        main = next(iter(groups))
        units = {**_UNITS, main: 1.0 if "depth" in main.split() else _ELEMENT}
        spent = {term: total * units[term] for term, total in zip(units, self._totals(list(units)))}
        in_precision: Effects = {("precision", precision): 0.5}
        own = {**in_precision, ("operator", operator): 0.7}
        for plain, tiled in groups.items():
            role = "main" if plain == main else plain if plain in units else "side"
            shared = {**own, ("family", name): 0.3, ("role", role): 0.5, ("term", operator, plain): 0.7}
            whole = spent.get(plain, _SIDE_SHARE * sum(spent.values()))
            shares = [1 - _TILED_SHARE, *[_TILED_SHARE / len(tiled)] * len(tiled)] if tiled else [1.0]
            for term, share, total in zip((plain, *tiled), shares, self._totals([plain, *tiled])):
                if total:
                    yield _Part(term, whole * share / total, {**shared, ("tile", operator, term): 1.5})
        for quantity, thresholds, slowed, share in _STEPS:
            for threshold in thresholds:
                if quantity in self.names and self._column(quantity).max() > threshold:
                    effects = {
                        **(in_precision if slowed else own),
                        ("steps", quantity): 1.0,
                        ("step", quantity, threshold): 0.8,
                        ("own steps", quantity, operator): 0.5,
                    }
                    yield _Part(slowed or main, units[slowed or main] * share, effects, (quantity, threshold))

    def model(self, factors: np.ndarray, doubt: float, spread: float) -> KernelModel:
        spent = self.by_model.sum(0) * factors
        kept = [
            part._replace(guess=part.guess * factor * 1e6)
            for part, factor, ms in zip(self.parts, factors.tolist(), spent)
            if ms >= _NEGLIGIBLE * spent.sum()
        ]
        terms = tuple(dict.fromkeys(part.term for part in kept))

        def tree(ns: Mapping[str, float], steps: Sequence[_Part]) -> Tree:
            """A kernel below one threshold is below the higher ones of that quantity too."""
            if not steps:
                return Region(tuple(map(terms.index, ns)), tuple(map(significant, ns.values())), round(spread, 3))
            (term, more, _, above), *rest = steps
            assert above is not None
            others = [step for step in rest if step.above and step.above[0] != above[0]]
            return Split(*above, tree(ns, others), tree({**ns, term: ns.get(term, 0) + more}, rest))

        root = tree({part.term: part.guess for part in kept if not part.above}, [part for part in kept if part.above])
        return KernelModel(terms, root, swept_ranges(terms, self.names, self.table), len(self.table), round(doubt, 3))


def _term_groups(operator: str) -> dict[str, list[str]]:
    """The catalog's terms, the main one first, each with its variants that round one quantity up to a tile."""
    main, *lesser = ENTRIES[operator].terms if operator in ENTRIES else ("out",)
    groups: dict[str, list[str]] = {}
    for template in (main, *COMMON_TERMS, *lesser):
        plain = " ".join(factor.partition(":")[0] for factor in template.split())
        tiled = groups.setdefault(plain, [])
        tiled += [term for term in expand((template,)) if term.count(":") == 1 and term not in tiled]
    return groups


def fit_whole_models(graphs: Sequence[Graph], measured_ms: Sequence[float], target: Target) -> Predictor:
    """It knows only the families that the models hold. Fusion is not known, and shows as a kernel that costs little."""
    owners: dict[str, dict[Operation, list[int]]] = {}
    for index, graph in enumerate(graphs):
        for op in (node.op for node in lower(graph, target).nodes if node.op.type not in ONCE_ONLY):
            owners.setdefault(family(op), {}).setdefault(op, []).append(index)
    families = {name: _Family(name, owners[name], len(graphs)) for name in sorted(owners)}
    call = np.full((len(graphs), 1), _UNITS[""])
    parts = np.hstack([*(each.by_model for each in families.values()), call])
    effects = [*(part.effects for each in families.values() for part in each.parts), {("call",): 1.5}]
    factors = Factors(parts, np.array(measured_ms), effects)
    membership = np.repeat(np.eye(len(families) + 1), [*(len(each.parts) for each in families.values()), 1], axis=1)[
        :-1
    ]
    kernels = {
        name: each.model(factors.values[members > 0], doubt, spread)
        for (name, each), members, doubt, spread in zip(families.items(), membership, *doubts(factors, membership))
    }
    context = Context(significant(float(call[0, 0] * factors.values[-1])))
    return calibrated(Predictor(target, kernels, context=context), graphs, factors, {})


def doubts(factors: Factors, membership: np.ndarray) -> tuple[list[float], list[float]]:
    """Each family's relative standard error, and how much of that widens a model's interval.

    The errors of families that share a model cancel out, so a family counts less the more of some model it was.
    """
    doubt = factors.doubt(membership * np.maximum(factors.parts_ms.sum(0), 1e-12))
    spent = factors.parts_ms * factors.values
    largest_share = (spent @ membership.T / spent.sum(1, keepdims=True)).max(0)
    return doubt.tolist(), (doubt * np.maximum(1 - largest_share, 0.2)).tolist()


def calibrated(
    predictor: Predictor, graphs: Sequence[Graph], factors: Factors, evidence: Mapping[str, Any], least: float = 0.0
) -> Predictor:
    """With the held-out errors as evidence, and an interval that holds 90% of them and is at least ±`least`."""
    held_out = factors.held_out_ms()
    measured = factors.measured_ms[: len(held_out)]
    errors = np.sort(np.maximum(held_out / measured, measured / held_out) - 1).tolist() or [0.0]
    half = max(errors[min(int(0.9 * (len(errors) + 1)), len(errors) - 1)], _LUCK / len(graphs), least)
    by_spread = replace(predictor, context=replace(predictor.context, interval_base=0.0, interval_per_spread=1.0))
    typical = float(np.median([each.high_ms / each.latency_ms - 1 for each in by_spread.predict_many(graphs)]))
    per_spread = min(_INTERVAL_ERRORS, 0.8 * half / max(typical, 1e-9))
    base = (half**2 - (per_spread * typical) ** 2) ** 0.5
    context = replace(predictor.context, interval_base=significant(base), interval_per_spread=significant(per_spread))
    pairs = list(zip(measured.tolist(), held_out.tolist()))
    return replace(
        predictor, context=context, evidence={**evidence, "models": len(graphs), "networks": summary_of(pairs)}
    )
