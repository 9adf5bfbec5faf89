"""A family's time as a sum of guessed parts, which the fit to whole models corrects and which then become its model."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.fitting.regions import significant
from host.fitting.whole_models import Effects, Guesses, WholeModelFit
from predictor.costing import Kernels
from predictor.latency import KernelModel, Region, Split, Terms, Tree, regions, table_of
from predictor.operators.row import Quantities

Test = tuple[str, float, bool]  # a quantity, a threshold, and whether the quantity must lie above it
NO_TIME = KernelModel((), Region((), (), 0.0), {})
_NEGLIGIBLE = 1e-4  # a part with less of its family's time is left out of the file
_LEAST_SPREAD_SHARE = 0.2


class Part(NamedTuple):
    ns: Mapping[str, float]  # work terms with their guessed coefficients
    effects: Effects
    where: tuple[Test, ...] = ()  # which of the family's kernels have it
    spread: float = 0.0  # of the region that it comes from

    def times(self, factor: float, doubt: float = 0.0) -> Part:
        ns = {term: each * factor for term, each in self.ns.items()}
        return self._replace(ns=ns, spread=math.hypot(self.spread, doubt))


def region_parts(model: KernelModel) -> list[Part]:
    """One for each of its regions, with no effects."""
    return [
        Part({model.terms[term]: ns for term, ns in zip(region.terms, region.ns)}, {}, path, region.spread)
        for region, path in regions(model.tree)
    ]


def with_parts(model: KernelModel, parts: Sequence[Part]) -> KernelModel:
    """The model with the sum of these parts in place of its own terms and regions."""
    terms = tuple({term: None for part in parts for term in part.ns})
    return replace(model, terms=terms, tree=_tree(parts, terms))


def call_guess(kernels: Kernels, call_ms: float) -> Guesses:
    return Guesses(np.full((len(kernels.absorbed), 1), call_ms), [{("call",): 1.5}])


def parts_ms(parts: Sequence[Part], kernels: Sequence[Quantities]) -> np.ndarray:
    """A row for each kernel and a column for each part."""
    if not kernels:
        return np.zeros((0, len(parts)))
    names = list(kernels[0])
    table, terms = table_of(kernels, names), list({term: None for part in parts for term in part.ns})
    work = dict(zip(terms, Terms(terms, names)(table).T))
    ms = np.zeros((len(kernels), len(parts)))
    for column, part in enumerate(parts):
        ms[:, column] = sum(work[term] * ns / 1e6 for term, ns in part.ns.items())
        for quantity, threshold, above in part.where:
            ms[:, column] *= (table[:, names.index(quantity)] > threshold) == above
    return ms


def guesses_of(parts: Sequence[Part], kernels: Kernels, members: np.ndarray) -> Guesses:
    """For the family whose `members` these are."""
    by_model = np.zeros((len(kernels.absorbed), len(parts)))
    np.add.at(by_model, kernels.graph[members], parts_ms(parts, kernels.quantities(members)))
    return Guesses(by_model, [part.effects for part in parts])


def corrected_model(
    fit: WholeModelFit, name: str, parts: Sequence[Part], kernels: Sequence[Quantities], model: KernelModel
) -> KernelModel:
    """The model with the parts as the fit has corrected them. The kernels are a usual mix of the family's, if any."""
    typical_ms = parts_ms(parts, kernels).sum(0) if kernels else np.ones(len(parts))
    doubt, factors = fit.doubt(name, typical_ms), fit.factors(name)
    # The errors of families that share a model cancel out, so a family counts less the more of some model it was.
    spread = doubt * max(1 - fit.shares(name).max(), _LEAST_SPREAD_SHARE)
    matters = typical_ms * factors >= _NEGLIGIBLE * (typical_ms @ factors)
    corrected = [
        part.times(factor, spread)
        for part, factor, is_kept in zip(parts, factors.tolist(), matters)
        if is_kept or part.spread  # a swept region stays, even if none of these kernels falls in it
    ]
    return replace(with_parts(model, corrected), error=round(math.hypot(model.error, doubt), 3))


def _tree(parts: Sequence[Part], terms: Sequence[str]) -> Tree:
    for part in parts:
        for quantity, threshold, _ in part.where:
            sides = (list(_given(parts, (quantity, threshold, above))) for above in (False, True))
            return Split(quantity, threshold, *(_tree(side, terms) for side in sides))
    ns: Counter[str] = Counter()
    for part in parts:
        ns.update(part.ns)
    spread = max((part.spread for part in parts), default=0.0)
    return Region(tuple(map(terms.index, ns)), tuple(significant(each, 4) for each in ns.values()), round(spread, 3))


def _given(parts: Iterable[Part], known: Test) -> Iterator[Part]:
    """The parts that a kernel which passes the `known` test may have, each with the tests that are still open."""
    quantity, threshold, above = known

    def is_decided(test: Test) -> bool:
        return test[0] == quantity and (test[1] <= threshold if above else test[1] >= threshold)

    for part in parts:
        if all(test[2] == above for test in part.where if is_decided(test)):
            yield part._replace(where=tuple(itertools.filterfalse(is_decided, part.where)))
