"""A predictor from the times of whole models alone, for a device that cannot run the agent or compiles slowly.

There are far more work terms than models, so none is chosen: each starts from a guess, and the times correct them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from host.catalog import entries, main_term
from host.catalog.entry import COMMON_TERMS, expand
from host.fitting.intervals import calibrated
from host.fitting.parts import NO_TIME, Part, call_guess, corrected_model, guesses_of, parts_ms
from host.fitting.regions import significant, swept_ranges
from host.fitting.whole_models import Effects, Guesses, WholeModelFit
from predictor import Graph, Predictor, Target
from predictor.context import Context
from predictor.costing import Kernels
from predictor.latency import table_of
from predictor.operators import operator_in, precision_in, row_named
from predictor.operators.row import Quantities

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
# Accelerators often run a 3x3 convolution with no stride by Winograd's method, which takes far fewer multiplications.
_NINE_TAPS = (("window", 8, True), ("window", 9, False))
_WINOGRAD = (*_NINE_TAPS, ("stride", 1, False))
_NOT_WINOGRAD = ((("window", 8, False),), (("window", 9, True),), (*_NINE_TAPS, ("stride", 1, True)))


def main_costs(operator: str) -> dict[str, float]:
    """Of starting a kernel, of its memory traffic and of its main work."""
    main = main_term(operator) or "out"
    costs = {**_UNITS, main: 1.0 if _is_matrix_product(main) else _ELEMENT}
    return {term: cost for term, cost in costs.items() if _may_cost(operator, term)}


def _is_matrix_product(term: str) -> bool:
    return "depth" in term.split()


def _may_cost(operator: str, term: str) -> bool:
    """An operator that only picks values reads a few of its constant's, however large that table is."""
    return not (row_named(operator).keeps_scale and "weight_bytes" in term)


def first_principles(operator: str, kernels: Sequence[Quantities]) -> dict[str, float]:
    """The main costs, and the catalog's lesser terms in proportion to what these kernels take. None has a tile."""
    costs, terms = main_costs(operator), list(_term_groups(operator))
    totals = _totals(terms, kernels)
    side_share = _SIDE_SHARE * sum(totals[term] * cost for term, cost in costs.items())
    return {term: side_share / total for term, total in totals.items() if total} | costs


def _totals(terms: Sequence[str], kernels: Sequence[Quantities]) -> dict[str, float]:
    return dict(zip(terms, parts_ms([Part({term: 1e6}, {}) for term in terms], kernels).sum(0).tolist()))


def _term_parts(name: str, kernels: Sequence[Quantities]) -> Iterator[Part]:
    """A part for each of the catalog's terms, and for each tile that it might be rounded to."""
    operator = operator_in(name)
    groups, costs = _term_groups(operator), first_principles(operator, kernels)
    totals = _totals([*groups, *itertools.chain(*groups.values())], kernels)
    for plain, tiled in groups.items():
        shares = [1 - _TILED_SHARE, *[_TILED_SHARE / len(tiled)] * len(tiled)] if tiled else [1.0]
        for term, share in zip((plain, *tiled), shares) if totals[plain] else ():
            cost = costs[plain] * share * totals[plain] / totals[term]
            yield Part({term: cost}, {**_effects(name, plain), ("tile", operator, term): 1.5})


def _effects(name: str, term: str) -> Effects:
    operator, precision = operator_in(name), precision_in(name)
    main = main_term(operator) or "out"
    own: Effects = {("family", name): 0.3, ("family's term", name, term): 0.4}
    if term != main and term in _UNITS:  # starting a kernel and moving a byte cost much the same everywhere
        shared = {("role", term): 1.0, ("precision", precision): 0.2, ("operator", operator): 0.2}
        return {**own, **shared, ("term", operator, term): 0.3}
    work = {("role", term == main): 1.0, ("precision", precision): 0.5, ("term", operator, term): 0.7}
    if _is_matrix_product(main):  # they all run on the same units, which may be far quicker in 8 bits
        return {**own, **work, ("operator", operator): 0.3, ("matrices",): 0.7, ("matrices", width_in(name)): 0.7}
    return {**own, **work, ("operator", operator): 0.7, ("elements",): 0.7}


def width_in(name: str) -> str:
    """A chip with dot-product instructions is twice as fast in 8 bits of either sign, and only there."""
    return precision_in(name).replace("uint8", "int8")


def _step_parts(name: str, kernels: Sequence[Quantities]) -> Iterator[Part]:
    operator = operator_in(name)
    costs = main_costs(operator)
    for quantity, thresholds, slowed, share in _STEPS:
        term, largest = slowed or main_term(operator) or "out", max(each.get(quantity, 0) for each in kernels)
        for threshold in (each for each in thresholds if each < largest):
            effects = {
                ("precision", precision_in(name)): 0.5,
                ("operator", operator): 0.0 if slowed else 0.7,
                ("steps", quantity): 1.0,
                ("step", quantity, threshold): 0.8,
                ("own steps", quantity, operator): 0.5,
            }
            yield Part({term: costs[term] * share}, effects, ((quantity, threshold, True),))


def _with_winograd(name: str, parts: Iterable[Part]) -> Iterator[Part]:
    """Gives the main work of those convolutions a factor of its own."""
    for part in parts:
        if operator_in(name) == "CONV_2D" and ("role", True) in part.effects:
            yield part._replace(where=_WINOGRAD, effects={**part.effects, ("winograd", name): 0.4})
            yield from (part._replace(where=tests) for tests in _NOT_WINOGRAD)
        else:
            yield part


def _term_groups(operator: str) -> dict[str, list[str]]:
    """The catalog's terms, the main one first, each with its variants that round one quantity up to a tile."""
    main, *lesser = entries()[operator].terms if operator in entries() else ("out",)
    groups: dict[str, list[str]] = {}
    for template in (main, *COMMON_TERMS, *lesser):
        plain = " ".join(factor.partition(":")[0] for factor in template.split())
        tiled = groups.setdefault(plain, [])
        tiled += [term for term in expand((template,)) if term.count(":") == 1 and term not in tiled]
    return {plain: tiled for plain, tiled in groups.items() if _may_cost(operator, plain)}


class PriorFit:
    """The guesses for some models' kernels, and the predictor that a fit makes of them."""

    def __init__(self, graphs: Sequence[Graph], known: Predictor, is_accelerated: bool) -> None:
        """`known` has the target and any fusion rules.

        An accelerator's sweep has too many families for steps, which make each one's tree large.
        """
        self._known, self.kernels = known, Kernels(list(map(known.lower, graphs)), known.splitter)
        self._members, self._parts = dict(sorted(self.kernels.members().items())), {}
        for name, own in self._members.items():
            rows = self.kernels.quantities(own)
            terms = _term_parts(name, rows)
            self._parts[name] = [*_with_winograd(name, terms)] if is_accelerated else [*terms, *_step_parts(name, rows)]
        self.call_ms = _UNITS[""] / 1e6

    def guesses(self, counted: np.ndarray | bool = True) -> dict[str, Guesses]:
        """For the call, and for the time of the kernels that are `counted`."""
        groups = {
            name: guesses_of(self._parts[name], self.kernels, own & counted) for name, own in self._members.items()
        }
        return {**groups, "call": call_guess(self.kernels, self.call_ms)}

    def predictor(self, fit: WholeModelFit) -> Predictor:
        """It knows only the families that the models hold, and has no interval yet."""
        models = {}
        for name, own in self._members.items():
            parts, rows = self._parts[name], self.kernels.quantities(own)
            terms, names = [term for part in parts for term in part.ns], list(rows[0])
            ranges = swept_ranges(terms, names, table_of(rows, names))
            unfitted = replace(NO_TIME, swept=ranges, samples=len(set(map(id, rows))))
            models[name] = corrected_model(fit, name, parts, rows, unfitted)
        context = Context(significant(self.call_ms * fit.factors("call").item()))
        return replace(self._known, kernels=models, context=context, evidence={"models": len(fit.measured_ms)})


def fit_from_priors(graphs: Sequence[Graph], measured_ms: Sequence[float], target: Target) -> Predictor:
    """Fusion is not known, and shows as a kernel that costs little."""
    prior = PriorFit(graphs, Predictor(target, {}), is_accelerated=False)
    fit = WholeModelFit(prior.guesses(), measured_ms)
    return calibrated(prior.predictor(fit), prior.kernels, fit)
