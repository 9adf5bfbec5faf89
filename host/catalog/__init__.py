"""The operator catalog: which kernels a sweep generates, and which work terms the fit tries for each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from host.catalog import control, elementwise, matrices, movement, planar, reductions, windows
from host.catalog.draw import Draw
from host.catalog.entry import Entry, expand
from host.system.plugins import plugged_in
from predictor.builder import Network
from predictor.graph import Graph, Operation, graph_of
from predictor.latency import parse_term
from predictor.operators import quantities
from predictor.precision import PRECISIONS, convert
from predictor.target import Target

ENTRIES = {
    entry.operator: entry
    for module in (windows, matrices, elementwise, reductions, movement, control, planar)
    for entry in module.ENTRIES
}

# How much each precision is used, roughly. Float16 weights are widened at loading, so they run as float32 kernels.
PRECISION_SHARES = {"float32": 0.42, "int8": 0.38, "uint8": 0.1, "dynamic": 0.07, "int16": 0.012}
_OTHER_SHARE = 0.005  # indices and masks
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


@cache
def _add_plug_ins() -> None:
    """On first use, since a plug-in imports this package. Its entry replaces ours for the same operator."""
    ENTRIES.update((entry.operator, entry) for entry in plugged_in("lathost.catalog", Entry, _try_out))


def _try_out(entry: Entry) -> None:
    ops = [node.op for node in Family(entry, entry.precisions[0]).sample(Draw(0))[0].nodes]
    known = {name for op in ops if op.type == entry.operator for name in quantities(op)}
    if not known:
        raise ValueError(f"the sample of {entry.operator} holds no such operator")
    if unknown := {name for term in expand(entry.terms) for name, _ in parse_term(term)} - known:
        raise ValueError(f"{entry.operator} has no quantity {min(unknown)}, only {', '.join(sorted(known))}")


def families(precisions: Collection[str] = PRECISIONS, target: Target | None = None) -> list[Family]:
    """What a sweep of these precisions measures. Models with float16 or dynamic-range weights compute in float32."""
    _add_plug_ins()
    if target and target.model_format == "onnx":
        from host.catalog.onnx_families import onnx_families  # it builds on this module

        return onnx_families(target, precisions)
    wanted = {*precisions, *(["float32"] if {"float16", "dynamic"} & {*precisions} else [])}
    every = (Family(entry, precision) for entry in ENTRIES.values() for precision in entry.precisions)
    return [family for family in every if not family.types or wanted.intersection(family.types)]


def subject(graph: Graph, family_name: str) -> Operation:
    """The kernel that a sampled graph is about."""
    operator = family_name.rpartition("/")[0]
    return next(node.op for node in reversed(graph.nodes) if node.op.type == operator)


def main_term(operator: str) -> str:
    """Its main work, with no tiles; empty for an operator that the catalog lacks."""
    return ENTRIES[operator].terms[0].translate(_NO_TILES) if operator in ENTRIES else ""


def terms_to_try(family_name: str) -> tuple[str, ...]:
    _add_plug_ins()
    entry = ENTRIES.get(family_name.rpartition("/")[0])
    return expand(entry.terms if entry else ("out weight_bytes",))
