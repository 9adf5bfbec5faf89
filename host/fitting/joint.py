"""From the times of packs and networks alone to a predictor of the usual kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.catalog import ENTRIES, Family, families, subject
from host.catalog.draw import Draw
from host.errors import UserError
from host.fitting.chains import Chain, candidates, chain_probes, rules_of
from host.fitting.context import interval
from host.fitting.regions import Sample, fit_families, significant
from host.fitting.roofline import Block
from host.fitting.sums import Names, Sums, Timed
from host.measuring.trial import NETWORK, PACK, Trial
from host.workspace import Series
from predictor.context import Context
from predictor.costing import Kernels
from predictor.fusion import FusionRule, Splitter
from predictor.graph import Graph
from predictor.latency import KernelModel, Region, Split, Tree
from predictor.operators import family, quantities
from predictor.precision import PRECISIONS

_FEWEST_MODELS, _MOST_MODELS = 10, 600  # of each role. The fit's time grows with the square of their number.
# Gauss-Newton steps: while fusion is in doubt, and once it is settled.
_STEPS = (14, 12)
# The smooth model is copied into regions and terms through this many kernels of each family, at least and at most.
_FEWEST_COPIED, _MOST_COPIED = 24, 2500
_SPLITS = 500


class JointFit(NamedTuple):
    kernels: dict[str, KernelModel]
    rules: tuple[FusionRule, ...]
    context: Context
    shares: dict[str, float]  # of the networks' time, by family
    held_out: list[tuple[float, float]]  # measured and predicted ms of each network, left out of the last step


def sampled(of: Family, draw: Draw) -> Iterator[Graph]:
    """Graphs with a kernel of the family. Converting makes a few of them another family's, and those are skipped."""
    graphs = (of.sample(draw)[0] for _ in range(500))
    return (graph for graph in graphs if family(subject(graph, of.name)) == of.name)


def fit_jointly(series: Series) -> JointFit:
    trials = [trial for role in (NETWORK, PACK) for trial in series.trials(role, _MOST_MODELS)]
    networks = [trial.graphs[0] for trial in trials if trial.role == NETWORK]
    if len(networks) < _FEWEST_MODELS:
        raise UserError(
            f"only {len(networks)} networks have been timed on {series.target}, and a fit needs {_FEWEST_MODELS}",
            "Repeat the sweep, with a longer --budget: it adds to them.",
        )
    chains = chain_probes(PRECISIONS, longest=4)
    pairs = {chain.pattern: chain for chain in chains if len(chain.pattern) == 2}
    doubting = Sums([_timed(trial, trial.graphs[0], _doubts(trial.graphs[0], pairs)) for trial in trials])
    doubting.solve(_STEPS[0])
    savings = {pattern: found for pattern, chain in pairs.items() if (found := _saving(doubting, _pair(chain)))}
    rules = rules_of(chains, savings)
    splitter = Splitter(rules)
    views = {name: _saving(doubting, _view(name)) for name in doubting.kernels}
    free = {name for name, saving in views.items() if saving and saving[0] > 0.5}

    def remaining(graph: Graph) -> Graph:
        absorbed = splitter.absorbed(graph)
        kept = [node for i, node in enumerate(graph.nodes) if i not in absorbed and family(node.op) not in free]
        return graph._replace(nodes=tuple(kept) or graph.nodes[:1])

    start = dict(zip(doubting.parameters.index, doubting.values.tolist()))
    sums = Sums([_timed(trial, remaining(trial.graphs[0]), {}) for trial in trials], start)
    sums.solve(_STEPS[1])
    models = _as_regions(sums, [name for name in doubting.kernels if name not in free])
    models |= {name: KernelModel((), Region((), (), 0.0), {}, len(doubting.kernels[name])) for name in sorted(free)}

    invoke_ms, launch_ms, _ = sums.whole()
    measured, held_out = sums.measured[: len(networks)], sums.held_out_ms[: len(networks)]
    kernels = Kernels(networks, splitter)
    ms, spread = kernels.modelled(models)
    total = np.maximum(kernels.per_graph(ms), 1e-12)
    base, per_spread = interval(held_out / measured, kernels.per_graph(ms * spread) / total)
    context = Context(significant(invoke_ms), 0.0, (), base, per_spread, launch_ms=significant(launch_ms))
    shares = np.bincount(kernels.family_index(), ms / total[kernels.graph]) / len(networks)
    by_family = dict(zip(kernels.families, shares.tolist()))
    return JointFit(models, rules, context, by_family, list(zip(measured.tolist(), held_out.tolist())))


def _timed(trial: Trial, graph: Graph, doubtful: Mapping[int, Names]) -> Timed:
    return Timed(graph, trial.rounds[0].latencies_ns[0] / 1e6, trial.role == PACK, doubtful)


def _pair(chain: Chain) -> Names:
    return ("fusion kind", chain.kind), ("fusion pair", *chain.operators), ("fusion", *chain.pattern)


def _view(name: str) -> Names:
    """A change of shape may be no kernel at all, and then it is not even launched."""
    entry = ENTRIES.get(name.rpartition("/")[0])
    return (("fusion kind", "view"), ("fusion pair", entry.operator)) if entry and entry.without else ()


def _doubts(graph: Graph, pairs: Mapping[tuple[str, ...], Chain]) -> dict[int, Names]:
    views = {index: names for index, node in enumerate(graph.nodes) if (names := _view(family(node.op)))}
    return views | {index: _pair(chain) for index, chain in candidates(graph, pairs).items()}


def _saving(sums: Sums, names: Names) -> tuple[float, float] | None:
    """The share of such a kernel that vanishes, and its standard error, if any was timed."""
    if not names or names[-1] not in sums.parameters.index:
        return None
    columns = [sums.parameters(*name) for name in names]
    return 0.5 + float(sums.values[columns].sum()), float(sums.error_of(columns, np.ones((1, len(columns))))[0])


def _as_regions(sums: Sums, names: Sequence[str]) -> dict[str, KernelModel]:
    """The usual fit, on the smooth model's times for the timed kernels and for some more from the catalog."""
    draw, catalog = Draw(0), {each.name: each for each in families()}
    samples, errors = {}, {}
    for name in names:
        timed = list({tuple(kernel.values()): kernel for kernel in sums.kernels.get(name, ())}.values())
        kernels = draw.sample(timed, min(len(timed), _MOST_COPIED))
        if name in catalog:
            graphs = zip(range(max(_FEWEST_COPIED - len(kernels), len(kernels) // 8)), sampled(catalog[name], draw))
            kernels += [quantities(subject(graph, name)) for _, graph in graphs]
        if kernels:
            block = Block(name, kernels, sums.parameters)
            ms, slopes = block.evaluate(np.pad(sums.values, (0, len(sums.parameters.index))), slopes=True)
            assert slopes is not None
            samples[name] = [Sample(kernel, each, each) for kernel, each in zip(kernels, ms.tolist())]
            errors[name] = float(np.median(sums.error_of(block.columns, (slopes / ms[:, None])[:_FEWEST_COPIED])))
    shares = {name: (catalog[name].share if name in catalog else 1e-4) ** 0.75 for name in samples}
    return {
        name: replace(
            model,
            tree=_widened(model.tree, errors[name]),
            error=round(float(np.hypot(model.error, errors[name])), 3),
            samples=len(sums.kernels.get(name, ())),
        )
        for name, model in fit_families(samples, shares, _SPLITS).items()
    }


def _widened(tree: Tree, error: float) -> Tree:
    """A region's own spread says only how well it copies the smooth model, not how well that is known."""
    if isinstance(tree, Split):
        return tree._replace(below=_widened(tree.below, error), above=_widened(tree.above, error))
    return tree._replace(spread=round(float(np.hypot(tree.spread, error)), 3))
