"""The operator catalog: which kernels a sweep generates, and which work terms the fit tries for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod

from host.catalog import (
    control,
    elementwise,
    matrices,
    movement,
    onnx_own,
    planar,
    reductions,
    selections,
    volumes,
    windows,
)
from host.catalog.draw import Draw
from host.catalog.entry import Entry, expand
from host.catalog.forms import STORED_AS_INT4, STORED_AS_INT8, in_its_form
from host.system.plugins import plugged_in
from predictor.builder import Network
from predictor.graph import Graph, Operation, graph_of
from predictor.latency import parse_term
from predictor.operators import family, operator_in, quantities, row_named
from predictor.operators.row import INTEGER_PRECISIONS, Quantities
from predictor.precision import PRECISIONS, convert

# How much each precision is used, roughly. Float16 weights are widened at loading, so they run as float32 kernels.
PRECISION_SHARES = {"float32": 0.46, "int8": 0.36, "uint8": 0.05, "dynamic": 0.09, "int16": 0.012, "int4": 0.02}
_OTHER_SHARE = 0.005  # indices and masks
_VARIANT_SHARE = 0.06  # of its precision's
# The precision that a model is converted to if it holds such a family, where that is not the family's own.
_ASKED_AS = {"float32-int4": "int4", STORED_AS_INT8: "dynamic", STORED_AS_INT4: "int4"}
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
    def plain(self) -> str:
        """Its precision without any variant."""
        return self.precision.partition(" (")[0]

    @property
    def variant(self) -> str:
        return self.precision.partition(" (")[2].removesuffix(")")

    @property
    def types(self) -> list[str]:
        """The precisions that a model has if it holds such a kernel."""
        asked = _ASKED_AS.get(self.variant) or _ASKED_AS.get(self.plain, self.plain)
        named = [part for part in asked.split(">") if part in PRECISION_SHARES]
        return [part for part in named if part != "float32"] or named

    @property
    def share(self) -> float:
        precision_share = min((PRECISION_SHARES[name] for name in self.types), default=_OTHER_SHARE)
        return self.entry.share * precision_share * (_VARIANT_SHARE if self.variant else 1)

    def sample(self, draw: Draw) -> tuple[Graph, ...]:
        """A graph with one kernel of this family, and then the same without it, if the entry compares the two."""
        draw.precision, draw.variant = _ASKED_AS.get(self.plain, self.plain), self.variant
        recipes = [(self.entry.sample, draw)]
        if self.entry.without is not None:
            twin = Draw()
            twin.setstate(draw.getstate())
            twin.precision = draw.precision
            recipes.append((self.entry.without, twin))
        graphs = []
        for recipe, source in recipes:
            net = Network()
            recipe(net, source)
            graphs.append(self._converted(graph_of(*net.nodes), draw.precision))
        return in_its_form(graphs[0], draw), *graphs[1:]

    def _converted(self, graph: Graph, precision: str) -> Graph:
        """An operator gets each precision that its entry lists, even where `convert` would leave it in float.

        For `dynamic` that is a layer with few weights, which today's quantisers take too.
        """
        operator = self.entry.operator
        has_no_kernel = precision in INTEGER_PRECISIONS and precision not in row_named(operator).integer_kernels
        is_forced = has_no_kernel or precision == "dynamic"
        only = frozenset({operator}) if is_forced and precision in self.entry.precisions else None
        return convert(graph, precision, only) if precision in PRECISIONS else graph

    def samples(self, draw: Draw) -> Iterator[tuple[Graph, ...]]:
        """Without the few that converting makes another family's."""
        drawn = (self.sample(draw) for _ in range(_MOST_DRAWS))
        return (graphs for graphs in drawn if family(subject(graphs[0], self.name)) == self.name)


@cache
def entries() -> dict[str, Entry]:
    """By operator. A plug-in imports this package, so its entries are added on first use. They replace ours."""
    modules = windows, matrices, elementwise, reductions, movement, control, selections, volumes, planar, onnx_own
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
