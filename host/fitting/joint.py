"""From the times of packs and networks alone to a predictor of the usual kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.catalog import Family, families, subject
from host.catalog.draw import Draw
from host.fitting.chains import Chain, candidates, rules_of
from host.fitting.context import interval
from host.fitting.edges import lowered_networks
from host.fitting.regions import Sample, fit_families, significant
from host.fitting.roofline import Block
from host.fitting.sums import Model, Names, Sums
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.trials import ANY_PACE, NETWORK, PACK, Trial, with_clean_rounds
from predictor import Target
from predictor.context import Context
from predictor.costing import Kernels
from predictor.fusion import FUSED, FusionRule, Splitter
from predictor.graph import Graph
from predictor.latency import KernelModel, Region, Split, Tree
from predictor.operators import family, quantities

_FEWEST_MODELS, _MOST_MODELS = 10, 600  # of each role. The fit's time grows with the square of their number.
# Gauss-Newton steps: while fusion is in doubt, and once it is settled.
_STEPS = (12, 12)
# The smooth model is copied into regions and terms through this many kernels of each family, at least and at most.
_FEWEST_COPIED, _MOST_COPIED = 24, 2500
_SPLITS = 800
_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class JointFit(NamedTuple):
    kernels: dict[str, KernelModel]
    rules: tuple[FusionRule, ...]
    context: Context
    edge_ns_per_byte: float  # to copy a model's inputs in and its outputs out
    shares: dict[str, float]  # of the networks' time, by family
    held_out: list[tuple[float, float]]  # measured and predicted ms of each network, left out of the last step


def sampled(of: Family, draw: Draw) -> Iterator[Graph]:
    """Graphs with a kernel of the family. Converting makes a few of them another family's, and those are skipped."""
    graphs = (of.sample(draw)[0] for _ in range(500))
    return (graph for graph in graphs if family(subject(graph, of.name)) == of.name)


def fit_jointly(series: Series) -> JointFit:
    stored = (trial for role in (NETWORK, PACK) for trial in series.trials(role, _MOST_MODELS))
    trials = list(with_clean_rounds(stored, ANY_PACE))
    networks = [trial.graphs[0] for trial in trials if trial.role == NETWORK]
    if len(networks) < _FEWEST_MODELS:
        raise UserError(
            f"only {len(networks)} networks have been timed on {series.target}, and a fit needs {_FEWEST_MODELS}",
            "Repeat the sweep, with a longer --budget: it adds to them.",
        )
    doubting = Doubting(series.target, _STEPS[0])
    for _ in range(2):  # longer chains come into question only once their pairs are known
        doubting.fit(trials)
    rules, splitter = doubting.rules, Splitter(doubting.rules)
    families_seen = doubting.sums.models.kernels
    free = {name for name in families_seen if _view(name) and doubting.saving(_view(name))[0] > 0.5}

    def remaining(graph: Graph) -> Graph:
        absorbed = splitter.absorbed(graph)
        kept = [node for i, node in enumerate(graph.nodes) if i not in absorbed and family(node.op) not in free]
        return graph._replace(nodes=tuple(kept) or graph.nodes[:1])

    graphs = lowered_networks(trials, series.target, rules)
    settled = [Model(remaining(graph), trial.role == PACK, {}) for trial, graph in zip(trials, graphs)]
    sums = Sums(settled, _times_ms(trials), doubting.sums)
    sums.solve(_STEPS[1])
    models = _as_regions(sums, sorted({*families_seen, *sums.models.kernels} - free), series.target)
    models |= {name: KernelModel((), Region((), (), 0.0), {}, len(families_seen[name])) for name in sorted(free)}

    invoke_ms, launch_ms, edge_ms = np.exp(sums.values[sums.models.whole]).tolist()
    networks = graphs[: len(networks)]
    measured, held_out = sums.measured[: len(networks)], sums.held_out_ms[: len(networks)]
    kernels = Kernels(networks, splitter)
    ms, spread = kernels.modelled(models)
    total = np.maximum(kernels.per_graph(ms), 1e-12)
    base, per_spread = interval(held_out / measured, kernels.per_graph(ms * spread) / total)
    context = Context(significant(invoke_ms), 0.0, (), base, per_spread, launch_ms=significant(launch_ms))
    shares = np.bincount(kernels.family_index(), ms / total[kernels.graph]) / len(networks)
    by_family = dict(zip(kernels.families, shares.tolist()))
    return JointFit(
        models, rules, context, significant(edge_ms * 1e6), by_family, list(zip(measured.tolist(), held_out.tolist()))
    )


class Doubting:
    """A fit in which every kernel that might vanish is there by a share. Each starts from the one before."""

    sums: Sums

    def __init__(self, target: Target, steps: int) -> None:
        self._target, self._steps = target, steps
        self.rules: tuple[FusionRule, ...] = ()

    def fit(self, trials: Sequence[Trial]) -> None:
        models, chains = self.models_of(trials)
        self.sums = Sums(models, _times_ms(trials), self.sums if self.rules else None)
        self.sums.solve(self._steps)
        self.rules = rules_of(chains, lambda chain: self.saving(chain.effects))

    def models_of(self, trials: Sequence[Trial]) -> tuple[list[Model], set[Chain]]:
        fused = {rule.pattern for rule in self.rules if rule.verdict == FUSED and not rule.keeps}
        models, seen = [], set[Chain]()
        for trial, graph in zip(trials, lowered_networks(trials, self._target, ())):
            chains = candidates(graph, fused)
            effects = {chain: chain.effects for chain in set(chains.values())}
            views = {index: names for index, node in enumerate(graph.nodes) if (names := _view(family(node.op)))}
            models.append(Model(graph, trial.role == PACK, views | {i: effects[each] for i, each in chains.items()}))
            seen.update(effects)
        return models, seen

    def saving(self, names: Names) -> tuple[float, float]:
        """The share of such a kernel that vanishes, and its standard error."""
        columns = [self.sums.parameters(*name) for name in names]
        variance = float(self.sums.covariance(np.ones((1, len(columns))), columns)[0, 0])
        return 0.5 + float(self.sums.all_values[columns].sum()), max(variance, 0) ** 0.5


def _times_ms(trials: Sequence[Trial]) -> list[float]:
    return [max(trial.latencies_ms(ANY_PACE)[0], 1e-6) for trial in trials]


def _view(name: str) -> Names:
    """A change of shape may be no kernel at all, and then it is not even launched."""
    operator = name.rpartition("/")[0]
    return (("fusion kind", "view"), ("fusion pair", operator)) if operator in _VIEWS else ()


def _as_regions(sums: Sums, names: Sequence[str], target: Target) -> dict[str, KernelModel]:
    """The usual fit, on the smooth model's times for the timed kernels and for some more from the catalog."""
    draw, catalog = Draw(0), {each.name: each for each in families(target=target)}
    samples, errors = {}, {}
    for name in names:
        timed = list({tuple(kernel.values()): kernel for kernel in sums.models.kernels.get(name, ())}.values())
        kernels = draw.sample(timed, min(len(timed), _MOST_COPIED))
        if name in catalog:
            graphs = zip(
                range(max(_FEWEST_COPIED - len(kernels), round(_MOST_COPIED * catalog[name].share ** 0.6))),
                sampled(catalog[name], draw),
            )
            kernels += [quantities(subject(graph, name)) for _, graph in graphs]
        if kernels:
            block = Block(name, kernels, sums.parameters)
            ms, slopes = block.evaluate(sums.all_values, slopes=True)
            samples[name] = [Sample(kernel, each, each) for kernel, each in zip(kernels, ms.tolist())]
            variances = sums.covariance((slopes / ms[:, None])[:_FEWEST_COPIED], block.columns).diagonal()
            errors[name] = float(np.median(np.abs(variances))) ** 0.5
    shares = {name: (catalog[name].share if name in catalog else 1e-4) ** 0.75 for name in samples}
    return {
        name: replace(
            model,
            tree=_widened(model.tree, errors[name]),
            error=round(float(np.hypot(model.error, errors[name])), 3),
            samples=len(sums.models.kernels.get(name, ())),
        )
        for name, model in fit_families(samples, shares, _SPLITS).items()
    }


def _widened(tree: Tree, error: float) -> Tree:
    """A region's own spread says only how well it copies the smooth model, not how well that is known."""
    if isinstance(tree, Split):
        return tree._replace(below=_widened(tree.below, error), above=_widened(tree.above, error))
    return tree._replace(spread=round(float(np.hypot(tree.spread, error)), 3))
