"""Fits what each family's kernels cost to start inside a model, from the smallest networks.

A kernel that is looped alone keeps the runtime's code in the processor's caches. ONNX's runtimes have much of it, and
the difference is a tenth of a microsecond or so, whatever the kernel's size. Left to the families' scales, that would
be charged to large kernels in proportion.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from host.fitting.context import ridge
from host.fitting.regions import significant
from predictor.costing import Kernels
from predictor.fusion import Splitter
from predictor.graph import Graph
from predictor.latency import KernelModel, Split, Tree

# As shares of an idle call's time: the mean kernel of a network that counts as small, and a start's likely change.
_SMALL_KERNEL = 2.0
_START_PRIOR = 0.05
_FEWEST_NETWORKS = 20


def with_launches(
    models: Mapping[str, KernelModel],
    networks: Sequence[Graph],
    measured_ms: Sequence[float],
    splitter: Splitter,
    invoke_ms: float,
) -> dict[str, KernelModel]:
    kernels, measured = Kernels(networks, splitter), np.array(measured_ms)
    total = kernels.per_graph(kernels.modelled(models)[0])
    small = (measured < _SMALL_KERNEL * invoke_ms * np.diff(kernels.bounds)) & ~np.isnan(total)
    if small.sum() < _FEWEST_NETWORKS:
        return dict(models)
    counts = np.zeros((len(networks), len(kernels.families)))
    np.add.at(counts, (kernels.graph, kernels.family_index()), 1)
    # The last two columns, the call and the kernels' whole time, are left for the fit of the context to set.
    design = np.column_stack([counts, np.ones(len(networks)), total])[small] / measured[small, None]
    priors = np.array([_START_PRIOR * invoke_ms] * len(kernels.families) + [0.3 * invoke_ms, 0.1])
    target = 1 - (total[small] + invoke_ms) / measured[small]
    fitted = ridge(design, target, priors, np.zeros(len(priors), bool))
    more_ms = {name: ms for name, ms in zip(kernels.families, fitted.tolist()) if ms}
    return {name: _started(model, more_ms[name] * 1e6) if name in more_ms else model for name, model in models.items()}


def _started(model: KernelModel, more_ns: float) -> KernelModel:
    terms = model.terms if "" in model.terms else (*model.terms, "")

    def shifted(tree: Tree) -> Tree:
        if isinstance(tree, Split):
            return tree._replace(below=shifted(tree.below), above=shifted(tree.above))
        costs = dict(zip(tree.terms, tree.ns))
        costs[terms.index("")] = significant(max(costs.get(terms.index(""), 0) + more_ns, 0))
        return tree._replace(terms=tuple(costs), ns=tuple(costs.values()))

    return replace(model, terms=terms, tree=shifted(model.tree))
