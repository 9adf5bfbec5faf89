"""The operator catalog: which kernels a sweep generates, and which work terms the fit tries for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

from host.catalog import control, elementwise, matrices, movement, planar, reductions, windows
from host.catalog.draw import Draw
from host.catalog.entry import Entry, expand
from host.system.plugins import plugged_in
from predictor.builder import Network
from predictor.graph import Graph, Operation, graph_of
from predictor.latency import parse_term
from predictor.operators import family, operator_in, quantities
from predictor.operators.row import Quantities
from predictor.precision import PRECISIONS, convert

# How much each precision is used, roughly. Float16 weights are widened at loading, so they run as float32 kernels.
PRECISION_SHARES = {"float32": 0.42, "int8": 0.38, "uint8": 0.1, "dynamic": 0.07, "int16": 0.012}
_OTHER_SHARE = 0.005  # indices and masks
_MOST_DRAWS = 500
_NO_TILES = str.maketrans("", "", ":RCKW")


@dataclass(frozen=True)
class Family:
    entry: Entry
    precision: str

    @property
    def name(self) -> str:
        return f"{self.entry.operator}/{self.precision}"

    @property
    def types(self) -> list[str]:
        """The precisions that a model has if it holds such a kernel."""
        named = [part for part in self.precision.split(">") if part in PRECISION_SHARES]
        return [part for part in named if part != "float32"] or named

    @property
    def share(self) -> float:
        return self.entry.share * min((PRECISION_SHARES[name] for name in self.types), default=_OTHER_SHARE)

    def sample(self, draw: Draw) -> tuple[Graph, ...]:
        """A graph with one kernel of this family, and then the same without it, if the entry compares the two."""
        draw.precision = self.precision
        if self.entry.without is None:
            recipes = [(self.entry.sample, draw)]
        else:
            twin = Draw()
            twin.setstate(draw.getstate())
            twin.precision = self.precision
            recipes = [(self.entry.sample, draw), (self.entry.without, twin)]
        graphs = []
        for recipe, source in recipes:
            net = Network()
            recipe(net, source)
            graph = graph_of(*net.nodes)
            graphs.append(convert(graph, self.precision) if self.precision in PRECISIONS else graph)
        return tuple(graphs)

    def samples(self, draw: Draw) -> Iterator[tuple[Graph, ...]]:
        """Without the few that converting makes another family's."""
        drawn = (self.sample(draw) for _ in range(_MOST_DRAWS))
        return (graphs for graphs in drawn if family(subject(graphs[0], self.name)) == self.name)


@cache
def entries() -> dict[str, Entry]:
    """By operator. A plug-in imports this package, so its entries are added on first use. They replace ours."""
    modules = windows, matrices, elementwise, reductions, movement, control, planar
    own = [entry for module in modules for entry in module.ENTRIES]
    return {entry.operator: entry for entry in (*own, *plugged_in("lathost.catalog", Entry, _try_out))}


def _try_out(entry: Entry) -> None:
    ops = [node.op for node in Family(entry, entry.precisions[0]).sample(Draw(0))[0].nodes]
    known = {name for op in ops if op.type == entry.operator for name in quantities(op)}
    if not known:
        raise ValueError(f"the sample of {entry.operator} holds no such operator")
    if unknown := {name for term in expand(entry.terms) for name, _ in parse_term(term)} - known:
        raise ValueError(f"{entry.operator} has no quantity {min(unknown)}, only {', '.join(sorted(known))}")


def subject(graph: Graph, family_name: str) -> Operation:
    """The kernel that a sampled graph is about."""
    operator = operator_in(family_name)
    return next(node.op for node in reversed(graph.nodes) if node.op.type == operator)


def main_term(operator: str) -> str:
    """Its main work, with no tiles; empty for an operator that the catalog lacks."""
    return entries()[operator].terms[0].translate(_NO_TILES) if operator in entries() else ""


def main_work(operator: str, kernel: Quantities) -> float:
    return prod(kernel[name] for name in main_term(operator).split())


def terms_to_try(family_name: str) -> tuple[str, ...]:
    entry = entries().get(operator_in(family_name))
    return expand(entry.terms if entry else ("out weight_bytes",))
