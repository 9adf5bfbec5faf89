"""Turns timed trials into kernels' times, without what happens at a model's edges: the call and changes of layout."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from host.backends import backend_of
from host.catalog import subject
from host.catalog.planar import call_of
from host.fitting.regions import Sample, fit_families
from host.workspace.trials import Pace, Trial, with_clean_rounds
from predictor import Graph, Predictor
from predictor.graph import Operation
from predictor.lowering import lowering_for
from predictor.lowering.types import retyped
from predictor.operators import family, operator_in, precision, quantities
from predictor.operators.planar import PLANAR

_CALL = "CALL/float32"
# In int8 a change of layout is a whole transpose. At some sizes, such as planes of 4096 bytes, it is several times
# slower than the fit says, so `sweep --for` times those that a model has.
TRANSPOSING = "REORDER/int8"
# The operators that stand for the edges, with how many regions each may have beyond its first.
_EDGES = {"CALL": 0, "REORDER": 12}


class _Edge(NamedTuple):
    op: Operation
    sign: int  # -1 in the graph without the kernel
    rows: list[Sample]
    row: int


def timed_graphs(trials: Iterable[Trial], pace: Pace, known: Predictor) -> tuple[list[Graph], list[float]]:
    """Whole models as the `known` predictor's runtime runs them, and their times.

    If that predictor has any families, a model with another is left out.
    """
    timed = list(with_clean_rounds(trials, pace))
    # The workspace does not keep the mark of float16 weights, which on some runtimes make a whole network float16.
    halved = {"float32": "float16"} if backend_of(known.target).halves_networks else {}
    graphs = (retyped(each.graphs[0], halved) if each.source == "float16" else each.graphs[0] for each in timed)
    kept = [
        (found.graph, max(trial.latencies_ms(pace)[0], 1e-6))
        for found, trial in zip(known.predict_many(graphs, partial=True), timed)
        if not (known.kernels and found.unmeasured)
    ]
    return [graph for graph, _ in kept], [ms for _, ms in kept]


def _as_run(op: Operation, lowered: Graph) -> Operation:
    """What lowering made of a swept kernel.

    A small one keeps its 64 bits. Narrowed, it would start a family of small kernels, which would price large ones too.
    """
    found = next((node.op for node in lowered.nodes[::-1] if node.op.type in (op.type, PLANAR + op.type)), op)
    return op if "int64" in precision(op) and "int64" not in precision(found) else found


def samples_of(
    trials: Iterable[Trial], pace: Pace, known: Predictor, swept: Iterable[str] | None = None
) -> dict[str, list[Sample]]:
    """By family. A kernel takes what its graph took, less the edges and less any graph without the kernel.

    The edges are costed by the `known` models or, where there are none, by a fit to the trials that timed them. Where
    none did, a call takes what an idle one did. Given the trials' families as `swept`, it holds one trial at a time.
    """
    if swept is None:
        trials = list(trials)
        swept = {trial.source for trial in trials}
    lower = lowering_for(known.target, swept={*known.kernels, *swept})
    samples: dict[str, list[Sample]] = {}
    edges: dict[str, list[_Edge]] = {}
    for trial in with_clean_rounds(trials, pace):
        measured, without, *_ = *trial.latencies_ms(pace), 0.0
        op = subject(trial.graphs[0], trial.source)
        graphs = [] if op.type in _EDGES else list(map(lower, trial.graphs))
        op = _as_run(op, graphs[0]) if graphs else op
        rows = samples.setdefault(family(op), [])
        for sign, graph in zip((1, -1), graphs):
            edges.setdefault(_CALL, []).append(
                _Edge(call_of(len(graph.inputs), len(graph.outputs)), sign, rows, len(rows))
            )
            for reorder in (node.op for node in graph.nodes if node.op.type == "REORDER"):
                edges.setdefault(family(reorder), []).append(_Edge(reorder, sign, rows, len(rows)))
        rows.append(Sample(quantities(op), measured - without, measured))
    for name, alike in edges.items():
        model = known.kernels.get(name)
        if model is None and name in samples:
            model = fit_families({name: samples[name]}, {name: 1.0}, _EDGES[operator_in(name)])[name]
        unmodelled = [known.call_ms if name == _CALL else 0.0] * len(alike)
        costs = model.evaluate([quantities(edge.op) for edge in alike])[0].tolist() if model else unmodelled
        for (_, sign, rows, row), ms in zip(alike, costs):
            rows[row] = rows[row]._replace(ms=rows[row].ms - sign * ms)
    return samples
