"""Keeps what happens at a timed model's edges, the call and any changes of layout, out of its kernel's cost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from host.catalog import subject
from host.catalog.planar import call_of
from host.fitting.regions import Sample, fit_families
from host.workspace.trials import Pace, Trial
from predictor import Target
from predictor.fusion import FusionRule
from predictor.graph import Graph, Operation
from predictor.latency import KernelModel
from predictor.lowering import lower
from predictor.lowering.types import retyped
from predictor.operators import family, quantities
from predictor.operators.planar import PLANAR

_CALL = "CALL/float32"
# In int8 a change of layout is a whole transpose. At some sizes, such as planes of 4096 bytes, it is several times
# slower than the fit says, so `sweep --for` times those that a model has.
TRANSPOSING = "REORDER/int8"
# The families that stand for the edges, with how many regions each may have beyond its first.
_EDGES = {"CALL": 0, "REORDER": 12}


class _Edge(NamedTuple):
    op: Operation
    sign: int  # -1 in the graph without the kernel
    rows: list[Sample]
    row: int


def lowered_networks(trials: Iterable[Trial], target: Target, rules: Collection[FusionRule]) -> list[Graph]:
    """The workspace does not keep the mark of float16 weights, which in ONNX make a whole network float16."""
    halved = {"float32": "float16"} if target.model_format == "onnx" else {}
    graphs = (retyped(each.graphs[0], halved) if each.source == "float16" else each.graphs[0] for each in trials)
    return [lower(graph, target, rules) for graph in graphs]


def lowered_samples(
    trials: Iterable[Trial], target: Target, pace: Pace, invoke_ms: float, known: Mapping[str, KernelModel]
) -> dict[str, list[Sample]]:
    """Each trial's kernel as the runtime runs it, less the edges.

    Those are costed by the `known` models or, where there are none, by a fit to the trials that timed them.
    """
    samples: dict[str, list[Sample]] = {}
    edges: dict[str, list[_Edge]] = {}
    for trial in trials:
        measured, without, *_ = *trial.latencies_ms(pace), 0.0
        op = subject(trial.graphs[0], trial.source)
        graphs = [] if op.type in _EDGES else [lower(graph, target) for graph in trial.graphs]
        nodes = graphs[0].nodes[::-1] if graphs else ()
        op = next((node.op for node in nodes if node.op.type in (op.type, PLANAR + op.type)), op)
        rows = samples.setdefault(family(op), [])
        for sign, graph in zip((1, -1), graphs):
            reorders = (node.op for node in graph.nodes if node.op.type == "REORDER")
            for each in (call_of(len(graph.inputs), len(graph.outputs)), *reorders):
                edges.setdefault(family(each), []).append(_Edge(each, sign, rows, len(rows)))
        rows.append(Sample(quantities(op), measured - without, measured))
    for name, alike in edges.items():
        model = known.get(name)
        if model is None and name in samples:
            model = fit_families({name: samples[name]}, {name: 1.0}, _EDGES[alike[0].op.type])[name]
        unmodelled = [invoke_ms * (name == _CALL)] * len(alike)
        costs = model.evaluate([quantities(edge.op) for edge in alike])[0].tolist() if model else unmodelled
        for (_, sign, rows, row), ms in zip(alike, costs):
            rows[row] = rows[row]._replace(ms=rows[row].ms - sign * ms)
    return samples
