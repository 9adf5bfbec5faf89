"""Keeps the changes of layout at a timed model's edges out of its kernel's cost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from host.catalog import subject
from host.fitting.regions import Sample, fit_families
from host.measuring.trial import Pace, Trial
from predictor import Target
from predictor.fusion import FusionRule
from predictor.graph import Graph, Operation
from predictor.latency import KernelModel
from predictor.lowering import lower
from predictor.lowering.types import retyped
from predictor.operators import family, quantities
from predictor.operators.planar import PLANAR

_REORDER = "REORDER"
_REORDER_SPLITS = 24


def lowered_networks(trials: Iterable[Trial], target: Target, rules: Collection[FusionRule]) -> list[Graph]:
    """The workspace does not keep the mark of float16 weights, which in ONNX make a whole network float16."""
    halved = {"float32": "float16"} if target.model_format == "onnx" else {}
    graphs = (retyped(each.graphs[0], halved) if each.source == "float16" else each.graphs[0] for each in trials)
    return [lower(graph, target, rules) for graph in graphs]


def lowered_samples(
    trials: Iterable[Trial], target: Target, pace: Pace, invoke_ms: float, known: Mapping[str, KernelModel]
) -> dict[str, list[Sample]]:
    """Each trial's kernel as the runtime runs it, less the reorders that the runtime adds around it.

    Those are costed by the `known` models or, where there are none, by a fit to the trials that timed them.
    """
    samples: dict[str, list[Sample]] = {}
    reorders: list[tuple[Operation, str, int, int]] = []  # with the family and the row of the sample, and a sign
    for trial in trials:
        measured, without, *_ = *trial.latencies_ms(pace), invoke_ms
        op = subject(trial.graphs[0], trial.source)
        if op.type != _REORDER:
            graphs = [lower(graph, target) for graph in trial.graphs]
            op = next((n.op for n in graphs[0].nodes[::-1] if n.op.type in (op.type, PLANAR + op.type)), op)
            row = len(samples.get(family(op), ()))
            for sign, graph in zip((1, -1), graphs):
                reorders += [(n.op, family(op), row, sign) for n in graph.nodes if n.op.type == _REORDER]
        samples.setdefault(family(op), []).append(Sample(quantities(op), measured - without, measured))
    timed = {name: rows for name, rows in samples.items() if name.startswith(_REORDER) and name not in known}
    models = {**known, **fit_families(timed, dict.fromkeys(timed, 1.0), _REORDER_SPLITS)}
    for name in {family(op) for op, *_ in reorders} & models.keys():
        alike = [each for each in reorders if family(each[0]) == name]
        costs: np.ndarray = models[name].evaluate([quantities(op) for op, *_ in alike])[0]
        for (_, owner, row, sign), ms in zip(alike, costs.tolist()):
            sample = samples[owner][row]
            samples[owner][row] = sample._replace(ms=sample.ms - sign * ms)
    return samples
