"""The piecewise-linear latency model of one family of kernels. Fitting and predicting both evaluate it here."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Iterator, Mapping, NamedTuple, Sequence, Tuple, Union

import numpy as np

from .operators.row import Quantities

# How much a kernel's relative spread grows for each factor of e by which it lies outside what was swept.
SPREAD_PER_EXTRAPOLATION = 0.08


@lru_cache(maxsize=4096)
def parse_term(term: str) -> tuple[tuple[str, int], ...]:
    """`rows:6 depth` is rows rounded up to a multiple of 6, times depth. The empty term is 1."""
    factors = (factor.partition(":") for factor in term.split())
    return tuple((name, int(tile or 0)) for name, _, tile in factors)


def table_of(kernels: Sequence[Quantities], names: Sequence[str]) -> np.ndarray:
    """One row for each kernel and one column for each name."""
    return np.array(list(map(itemgetter(*names), kernels)), float).reshape(len(kernels), len(names))


class Terms:
    """Work terms, made ready to evaluate on a table whose columns are `names`."""

    def __init__(self, terms: Sequence[str], names: Sequence[str]) -> None:
        parsed = [parse_term(term) for term in terms]
        position = {factor: i for i, factor in enumerate(dict.fromkeys(f for term in parsed for f in term))}
        self._columns = np.array([names.index(name) for name, _ in position], int)
        self._tiles = np.array([tile or 1 for _, tile in position], float)
        self._rounded = np.array([tile > 0 for _, tile in position], bool)
        longest = max([1, *map(len, parsed)])
        padded = [[position[factor] for factor in term] + [-1] * (longest - len(term)) for term in parsed]
        self._factors = np.array(padded, int).reshape(len(terms), longest).T

    def __call__(self, table: np.ndarray) -> np.ndarray:
        values = table[:, self._columns]
        factors = np.ones((len(table), len(self._columns) + 1))
        factors[:, :-1] = np.where(self._rounded, np.ceil(values / self._tiles) * self._tiles, values)
        work = factors[:, self._factors[0]]
        for more in self._factors[1:]:
            work *= factors[:, more]
        return work


class Region(NamedTuple):
    terms: Tuple[int, ...]  # indices into the family's terms
    ns: Tuple[float, ...]  # nanoseconds for one unit of each
    spread: float  # mean relative error on kernels that the fit did not see


class Split(NamedTuple):
    quantity: str
    at_most: float
    below: Tree
    above: Tree


Tree = Union[Region, Split]


class Correction(NamedTuple):
    """Measured over modelled time for one layer of a user's model, at several sizes."""

    bytes: Tuple[float, ...]
    factors: Tuple[float, ...]


class TimedLayers(NamedTuple):
    """The timings that a family's corrections come from. With them, a later fit can be corrected in its turn."""

    quantities: Tuple[str, ...] = ()
    rows: Tuple[Tuple[float, ...], ...] = ()  # each a kernel's quantities, its milliseconds, and those of its model


def regions(tree: Tree, path: tuple[tuple[str, float, bool], ...] = ()) -> Iterator[tuple[Region, tuple]]:
    """Each region with the tests that lead to it: quantity, threshold, and whether it lies above."""
    if isinstance(tree, Region):
        yield tree, path
    else:
        yield from regions(tree.below, (*path, (tree.quantity, tree.at_most, False)))
        yield from regions(tree.above, (*path, (tree.quantity, tree.at_most, True)))


@dataclass(frozen=True)
class KernelModel:
    terms: Tuple[str, ...]
    tree: Tree
    swept: Mapping[str, Tuple[float, float]]  # the range of each quantity in the terms
    samples: int = 0
    error: float = 0.0
    scale: float = 1.0  # time inside a network over time alone
    corrected_by: Tuple[str, ...] = ()  # the quantities that identify a corrected layer
    corrections: Mapping[Tuple[float, ...], Correction] = field(default_factory=dict)
    layers: TimedLayers = TimedLayers()  # noqa: RUF009 (it is a tuple)
    corrected_only: bool = False  # it was never swept, so it prices only the corrected layers, at their measured sizes

    @cached_property
    def names(self) -> list[str]:
        """The quantities that it reads."""
        tested = (name for _, path in regions(self.tree) for name, _, _ in path)
        multiplied = (name for term in self.terms for name, _ in parse_term(term))
        return list(dict.fromkeys(("bytes", *self.swept, *multiplied, *tested, *self.corrected_by)))

    @cached_property
    def _compiled(self) -> tuple[Terms, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        leaves = list(regions(self.tree))
        low = np.full((len(leaves), len(self.names)), -np.inf)
        high = np.full_like(low, np.inf)
        ms = np.zeros((len(leaves), len(self.terms)))
        for index, (region, path) in enumerate(leaves):
            np.add.at(ms[index], list(region.terms), np.array(region.ns) / 1e6)
            for name, threshold, above in path:
                at = index, self.names.index(name)
                low[at], high[at] = (
                    (max(low[at], threshold), high[at]) if above else (low[at], min(high[at], threshold))
                )
        swept = np.array([self.swept.get(name, (0.0, np.inf)) for name in self.names], float).T + 1
        return Terms(self.terms, self.names), low, high, ms, np.array([region.spread for region, _ in leaves]), swept

    def locate(self, table: np.ndarray) -> np.ndarray:
        """The index of each row's region. The table's columns are `names`."""
        _, low, high, _, _, _ = self._compiled
        return ((table[:, None] > low) & (table[:, None] <= high)).all(2).argmax(1)

    def evaluate(self, kernels: Sequence[Quantities]) -> tuple[np.ndarray, np.ndarray]:
        """Each kernel's milliseconds when it runs alone, or NaN if it is not measured, and its relative spread."""
        terms, _, _, ms_per_unit, spreads, (least, most) = self._compiled
        table = table_of(kernels, self.names)
        region = self.locate(table)
        ms = np.einsum("ij,ij->i", terms(table), ms_per_unit[region])
        outside = np.maximum((table + 1) / most, least / (table + 1)).max(1, initial=1.0)
        spread = spreads[region] + SPREAD_PER_EXTRAPOLATION * np.log(outside)
        for row, kernel in enumerate(kernels if self.corrections else ()):
            found = self.corrections.get(tuple(kernel[name] for name in self.corrected_by))
            if self.corrected_only and (found is None or not found.bytes[0] <= kernel["bytes"] <= found.bytes[-1]):
                ms[row] = np.nan
            elif found is not None:
                ms[row] *= np.interp(kernel["bytes"], found.bytes, found.factors)
        return ms, spread
