"""Fits a runtime that compiles slowly, of which only some hundred packs and networks were timed.

Such a runtime mostly drives an accelerator, so the fit from first principles is given two more things to find: the
queue through which kernels are launched, and which kernels vanish. Both turn on what the kernels take, so it is
repeated, and each pass starts from what the last one found.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.backends import backend_of
from host.backends.record import Backend
from host.fitting.fusions import FUSED_SHARE
from host.fitting.intervals import calibrated
from host.fitting.parts import NO_TIME
from host.fitting.priors import PriorFit
from host.fitting.regions import significant
from host.fitting.samples import timed_graphs
from host.fitting.whole_models import Guesses, WholeModelFit
from host.networks.probes import chain_of
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.trials import ANY_PACE, NETWORK, PACK
from predictor import Graph, Predictor
from predictor.context import Context, waits_ms
from predictor.costing import Kernels
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule, Splitter
from predictor.graph import graph_of
from predictor.lowering.folding import LINEAR_LAYERS
from predictor.operators import operator_in, row_named
from predictor.operators.row import Kind

_FEWEST_NETWORKS, _MOST_MODELS = 10, 600  # of each role; the fit's time grows with the square of their number
# A longer chain comes into question only once its first pair is fused, so the search takes several passes. A verdict of
# fused is final, so each pass asks for a margin of this many standard errors.
_MARGINS = (2.0, 2.0, 2.0, 2.0, 0.0)
_VIEWS = "views"  # stands beside the kinds of chain, since a change of shape may be no kernel at all
# Of the share of a kernel that vanishes, before anything is timed. With a narrower one, the fit may take the pack of a
# fused chain for an outlier.
_VANISHING_DEVIATION = 3.0


class Chains(NamedTuple):
    """Chains of operators that a compiler is taken to fuse alike, so that one verdict holds for them all."""

    rules: list[FusionRule]
    graphs: list[Graph]


def kinds_of_chain(backend: Backend) -> dict[str, Chains]:
    """The backend's plain probes that start or end with a linear layer or an addition, in each main precision."""
    kinds: dict[str, Chains] = {}
    plain = [probe for probe in backend.probes if probe.form == "chain" and len(probe.steps) <= 3]
    for probe, precision in itertools.product(plain, ("float32", "int8", "uint8")):
        source, nodes = chain_of(probe, precision, backend.probe_size)
        pattern, keeps, _ = json.loads(source)
        steps = ["linear" if name in LINEAR_LAYERS else name.removesuffix("6") for name in map(operator_in, pattern)]
        if steps[keeps] in ("linear", "ADD"):
            chains = kinds.setdefault(" ".join(steps), Chains([], []))
            chains.rules.append(FusionRule(tuple(pattern), keeps, verdict=FUSED))
            chains.graphs.append(graph_of(*nodes))
    return kinds


def fit_packed(series: Series) -> Predictor:
    if (count := sum(series.counts(NETWORK).values())) < _FEWEST_NETWORKS:
        raise UserError(
            f"only {count} networks have been timed on {series.target}, and a fit needs {_FEWEST_NETWORKS}",
            "Repeat the sweep, with a longer --budget: it adds to them.",
        )
    nothing_known = Predictor(series.target, {})
    networks, network_ms = timed_graphs(series.trials(NETWORK, _MOST_MODELS), ANY_PACE, nothing_known)
    packs, pack_ms = timed_graphs(series.trials(PACK, _MOST_MODELS), ANY_PACE, nothing_known)
    passes = _Passes([*networks, *packs], [*network_ms, *pack_ms], nothing_known)
    chains = kinds_of_chain(backend_of(series.target))
    for margin in _MARGINS:
        passes.search(chains, margin)
    passes.refit(lambda _: {})

    found = passes.found
    evidence = {"packs": len(packs), "call_ms": significant(found.context.invoke_ms + found.context.launch_ms)}
    return calibrated(replace(found, evidence=evidence), Kernels(networks, found.splitter), passes.fit)


class _Passes:
    def __init__(self, graphs: Sequence[Graph], measured_ms: Sequence[float], known: Predictor) -> None:
        self._graphs, self._measured_ms, self._views_are_free = graphs, measured_ms, False
        prior = PriorFit(graphs, known, is_accelerated=True)
        self.fit = WholeModelFit(prior.guesses(), measured_ms)
        # The models with the quickest kernels go at the pace of their launches.
        launch_ms = float(np.quantile(measured_ms / np.diff(prior.kernels.bounds), 0.05))
        self.found = replace(prior.predictor(self.fit), context=Context(launch_ms=launch_ms))

    def search(self, chains: Mapping[str, Chains], margin: float) -> None:
        """Refits with a share of each doubtful kernel vanishing, and gives each kind of chain its verdict."""
        fused = [rule for rule in self.found.fusions if rule.verdict == FUSED]
        doubtful = {
            name: each.rules for name, each in chains.items() if each.rules[0].pattern not in {r.pattern for r in fused}
        }

        def vanishing(kernels: Kernels) -> dict[str, np.ndarray]:
            by_kind = {name: self._absorbed(kernels, Splitter([*fused, *rules])) for name, rules in doubtful.items()}
            return {**by_kind, _VIEWS: _are_views(kernels)}

        self.refit(vanishing)
        self._views_are_free |= self.fit.factors(_VIEWS).item() > FUSED_SHARE
        judged = []
        for name, rules in doubtful.items():
            share, error = self.fit.factors(name).item(), self.fit.doubt(name, np.ones(1))
            is_fused, is_apart = share - margin * error > FUSED_SHARE, share + error < FUSED_SHARE
            verdict = FUSED if is_fused else NOT_FUSED if is_apart else UNDECIDED
            saving = tuple(round(each, 2) for each in (share - error, share, share + error))
            judged += [replace(rule, verdict=verdict, saving=saving) for rule in rules]
        self.found = replace(self.found, fusions=(*fused, *judged))

    def _absorbed(self, kernels: Kernels, splitter: Splitter) -> np.ndarray:
        """Which of the kernels would be no kernel of their own by other rules."""
        found = []
        for graph, already in zip(self._graphs, kernels.absorbed):
            absorbed = splitter.absorbed(graph)
            found += [index in absorbed for index in range(len(graph.nodes)) if index not in already]
        return np.array(found)

    def refit(self, vanishing: Callable[[Kernels], Mapping[str, np.ndarray]]) -> None:
        prior, launch_ms = PriorFit(self._graphs, self.found, is_accelerated=True), self.found.context.launch_ms
        kernels = prior.kernels
        ms = np.nan_to_num(kernels.modelled(self.found.kernels)[0])
        is_present = ~(_are_views(kernels) & self._views_are_free)
        # Up to a model's last kernel that had to wait, the launches set the pace. From there on, the kernels do.
        waits, order = waits_ms(ms * is_present, launch_ms * is_present, kernels.bounds), np.arange(len(ms))
        last = np.maximum.reduceat(np.where(waits > 0, order, -1), kernels.bounds[:-1])[kernels.graph]
        is_working, launches_ms = is_present & (order >= last), launch_ms * (is_present & (order <= last))

        # The other guesses are in a unit of their own, which the last fit's speed turns into milliseconds.
        unit = 1 / self.fit.speed
        prior.call_ms = unit * min(self._measured_ms) / 2
        groups = prior.guesses(is_working)
        groups["launch"] = Guesses(unit * kernels.per_graph(launches_ms)[:, None], [{("launch",): 1.0}])
        for name, members in vanishing(kernels).items():
            saved_ms = kernels.per_graph(members * (ms * is_working + launches_ms))
            groups[name] = Guesses(-saved_ms[:, None], [{(name,): _VANISHING_DEVIATION}], are_signed=True)
        self.fit = WholeModelFit(groups, self._measured_ms)

        found = prior.predictor(self.fit)
        context = replace(found.context, launch_ms=significant(unit * launch_ms * self.fit.factors("launch").item()))
        free = {name: NO_TIME for name in found.kernels if self._views_are_free and _is_view(name)}
        self.found = replace(found, kernels={**found.kernels, **free}, context=context)


def _is_view(family: str) -> bool:
    return row_named(operator_in(family)).kind is Kind.VIEW


def _are_views(kernels: Kernels) -> np.ndarray:
    return np.any([members & _is_view(name) for name, members in kernels.members().items()], axis=0)
