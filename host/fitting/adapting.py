"""Carries a predictor over to another device, from the times of a few whole models or from a short sweep.

The guesses are the base predictor's regions. The worse those explain the times, the less alike the two devices are
taken to be, and the more the guesses are drawn towards first principles.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from host.backends import backend_of
from host.catalog import subject
from host.catalog.draw import Draw
from host.fitting.context import fit_context
from host.fitting.intervals import calibrated, summary_of
from host.fitting.parts import Part, call_guess, corrected_model, guesses_of, parts_ms, region_parts, with_parts
from host.fitting.priors import first_principles, main_costs, width_in
from host.fitting.regions import Sample, significant
from host.fitting.samples import samples_of, timed_graphs
from host.fitting.whole_models import Guesses, WholeModelFit
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.trials import KERNEL, NETWORK
from predictor import Graph, Predictor, Target
from predictor.context import Cache, Context
from predictor.costing import Kernels
from predictor.fusion import UNDECIDED
from predictor.latency import KernelModel
from predictor.operators import operator_in, precision_in, quantities
from predictor.operators.row import Quantities
from predictor.precision import PRECISIONS

# Two devices differ in these independently. A term's kind goes by how many quantities it multiplies.
_KINDS = ("overhead", "traffic", "traffic", "arithmetic")
# Where the base's errors scatter by this much, apart from the device's speed, the devices count as half alike.
_HALF_ALIKE = 0.15
# Between unlike devices, models of another kind than those timed are off by more than the held-out ones suggest.
_UNLIKE_INTERVAL = 0.4
# A region that takes this many times as long as first principles say is a slow path, which another device may lack.
_SLOW_PATH = 4.0
_SLOW_PATH_TRACE = 0.02  # of what is taken away from one, as a guess that the times can raise again
# Kernels that are drawn from the catalog to look at a family's regions: this many, and more for its share of real time.
_EXAMPLES, _EXAMPLES_BY_SHARE = 30, 1500
_FEWEST_SAMPLES, _FEWEST_FAMILIES = 4, 20
_MOST_SAMPLES = 300  # of one family
_MOST_MODELS = 100  # networks, and as many kernels, that set the speed of the families which a sweep has not timed


def adapt_to_models(
    base: Predictor, graphs: Sequence[Graph], measured_ms: Sequence[float], target: Target
) -> Predictor:
    """A family that none of the models holds moves with its kin, and is less sure."""
    before = base.predict_many(graphs)
    before_ms = np.array([each.latency_ms for each in before])
    kernels = Kernels([each.graph for each in before], base.splitter)
    ms, members = kernels.modelled(base.kernels)[0], kernels.members(base.kernels)
    timed = {name: kernels.quantities(each) for name, each in members.items()}
    unit_ns = ms.sum() / sum(_main_costs_ms(name, each).sum() for name, each in timed.items())
    widths = [width_in(max(each.kernels, key=lambda kernel: kernel.latency_ms or 0).family) for each in before]
    blend = _Blend(base, timed, unit_ns, _unlikeness(np.log(measured_ms / before_ms), np.array(widths)))

    parts = {name: list(blend.parts(name)) for name in base.kernels}
    groups = {name: guesses_of(parts[name], kernels, members.get(name, np.zeros(len(ms), bool))) for name in parts}
    call_ms = max(base.context.invoke_ms, 1e-9)
    context_ms = before_ms - kernels.per_graph(ms) - base.context.invoke_ms
    context = Guesses(context_ms[:, None], [{("kind", "traffic"): 0.25, ("context",): 0.5}])
    fit = WholeModelFit({**groups, "call": call_guess(kernels, call_ms), "context": context}, measured_ms)

    models = {
        name: corrected_model(fit, name, parts[name], timed.get(name, blend.examples[name]), replace(model, scale=1.0))
        for name, model in base.kernels.items()
    }
    slowed = _slowed(base.context, fit.factors("context").item(), call_ms * fit.factors("call").item())
    adapted = Predictor(target, models, base.fusions, slowed, evidence={"adapted_from": str(base.target)})
    base_interval = float(np.median([each.high_ms for each in before] / before_ms)) - 1
    return calibrated(adapted, kernels, fit, max(base_interval, _UNLIKE_INTERVAL * blend.unlikeness))


def _unlikeness(log_ratios: np.ndarray, widths: np.ndarray) -> float:
    """From 0, where the devices differ only in each width's speed, to 1. It rises steeply, so noise counts for none."""
    usual = {width: np.median(log_ratios[widths == width]) for width in set(widths)}
    scatter = float(np.mean(np.abs(log_ratios - [usual[width] for width in widths])))
    return scatter**4 / (scatter**4 + _HALF_ALIKE**4)


def _main_costs_ms(name: str, kernels: Sequence[Quantities]) -> np.ndarray:
    return parts_ms([Part(main_costs(operator_in(name)), {})], kernels)[:, 0]


class _Blend:
    """Makes each family's guesses. `unit_ns` brings first principles to the base's speed."""

    def __init__(
        self, base: Predictor, timed: Mapping[str, list[Quantities]], unit_ns: float, unlikeness: float
    ) -> None:
        self._models, self._unit_ns, self.unlikeness = base.kernels, unit_ns, unlikeness
        self.examples, draw = defaultdict(list, timed), Draw(0)
        for family in (each for each in backend_of(base.target).families(PRECISIONS) if each.name in base.kernels):
            drawn = itertools.islice(family.samples(draw), _EXAMPLES + round(_EXAMPLES_BY_SHARE * family.share))
            kernels = [quantities(subject(graphs[0], family.name)) for graphs in drawn]
            self.examples[family.name] = [*kernels, *timed.get(family.name, ())]
        # All precisions of an operator get the same first principles, so that what one shows holds for the others.
        self._timed_by_operator: dict[str, list[Quantities]] = defaultdict(list)
        for name, kernels in timed.items():
            self._timed_by_operator[operator_in(name)] += kernels
        # A whole precision may be slow on the base for want of an instruction, which its convolutions show.
        convolutions = [name for name in base.kernels if operator_in(name) == "CONV_2D"]
        self._precision_slowness = {
            precision_in(name): self._slowness(name, region_parts(base.kernels[name])) for name in convolutions
        }

    def _slowness(self, name: str, regions: Sequence[Part]) -> float:
        """How many times as long as by first principles the family's kernels take in these regions."""
        ratios = parts_ms(regions, self.examples[name]).sum(1) / _main_costs_ms(name, self.examples[name])
        return float(np.median(ratios[ratios > 0])) / self._unit_ns if ratios.any() else 1.0

    def parts(self, name: str) -> Iterator[Part]:
        model, operator, unlikeness = self._models[name], operator_in(name), self.unlikeness
        evened = model.scale / self._precision_slowness.get(precision_in(name), 1.0) ** unlikeness
        for index, region in enumerate(each.times(evened) for each in region_parts(model)):
            slowness = self._slowness(name, [region])
            kept = (_SLOW_PATH / 2 / slowness) ** unlikeness if slowness > _SLOW_PATH else 1.0
            own = {("base", width_in(name)): 0.3 * unlikeness, ("region", name, index): 0.3 * unlikeness}
            yield from _by_kind(name, region.times(kept)._replace(effects=own))
            if kept < 1:
                trace = region.times((1 - kept) * _SLOW_PATH_TRACE)
                yield trace._replace(effects={("slow paths",): 1.0, ("slow path", name, index): 1.5})
        if not unlikeness:
            return
        for term, cost in first_principles(operator, self._timed_by_operator[operator] or self.examples[name]).items():
            own = {("principles",): 1.0, ("principles", width_in(name)): 0.3, ("principles", operator, term): 0.7}
            own |= {("principles", term): 0.5} if term in main_costs(operator) else {}
            yield from _by_kind(name, Part({term: cost * self._unit_ns * unlikeness}, own))


def _by_kind(name: str, part: Part) -> Iterator[Part]:
    """The part's terms of each kind, with the effects in which devices differ."""
    by_kind: dict[str, dict[str, float]] = {}
    for term, ns in (part.ns or {"": 0}).items():
        by_kind.setdefault(_KINDS[min(len(term.split()), 3)], {})[term] = ns
    for kind, terms in by_kind.items():
        effects = {
            ("kind", kind): 0.25,
            ("width", width_in(name)): 0.3,
            ("width", width_in(name), kind): 0.15,
            ("precision", precision_in(name), kind): 0.1,
            ("operator", operator_in(name)): 0.15,
            ("family", name): 0.2,
        }
        yield part._replace(ns=terms, effects={**part.effects, **effects})


def _slowed(context: Context, factor: float, call_ms: float) -> Context:
    caches = tuple(Cache(size, *(significant(ns * factor) for ns in costs)) for size, *costs in context.caches)
    kernel_ms, launch_ms = significant(context.kernel_ms * factor), significant(context.launch_ms * factor)
    return replace(context, invoke_ms=significant(call_ms), kernel_ms=kernel_ms, caches=caches, launch_ms=launch_ms)


def adapt_to_sweep(base: Predictor, own: Predictor, series: Series) -> Predictor:
    """`own` was fitted to the series, a short sweep. Each family gets whichever model explains its samples better."""
    pace, kernel_trials = series.pace(), list(series.trials(KERNEL))
    samples = samples_of(kernel_trials, pace, own)
    rescaled = {
        name: found
        for name, rows in samples.items()
        if name in base.kernels and (found := _rescaled(name, base.kernels[name], rows[-_MOST_SAMPLES:]))
    }
    whole = [*series.trials(NETWORK, _MOST_MODELS), *kernel_trials[:: len(kernel_trials) // _MOST_MODELS + 1]]
    graphs, measured_ms = timed_graphs(whole, pace, base)
    if not graphs:
        raise UserError(f"nothing that {base.source} knows was timed on {series.target}", "Give a longer --budget.")
    carried = adapt_to_models(base, graphs, measured_ms, series.target)
    if len(rescaled) < _FEWEST_FAMILIES:  # too slow a device, or too slow a compiler, to tell the families apart
        return carried

    unsupported = series.failures()
    models = {name: model for name, model in carried.kernels.items() if name not in unsupported} | rescaled
    for name, model in own.kernels.items():
        is_better = model.samples >= _FEWEST_SAMPLES and (name not in rescaled or model.error < models[name].error)
        if is_better or name not in models or models[name].corrected_only:
            models[name] = replace(model, scale=1.0)
    decided = [rule for rule in own.fusions if rule.verdict != UNDECIDED]
    rules = {(rule.pattern, rule.form): rule for rule in (*own.fusions, *base.fusions, *decided)}
    evidence = {**own.evidence, **carried.evidence, "kernels": summary_of([])}
    alone = replace(own, kernels=models, fusions=tuple(rules.values()), context=Context(own.call_ms), evidence=evidence)
    return fit_context(alone, *timed_graphs(series.trials(NETWORK), pace, alone))


def _rescaled(name: str, model: KernelModel, samples: Sequence[Sample]) -> KernelModel | None:
    """The model fitted to the samples, with its error on them. None if too few of them are more than a call."""
    parts = [each for region in region_parts(model) for each in _by_kind(name, region)]
    kernels = [sample.quantities for sample in samples]
    guessed = parts_ms(parts, kernels)
    ms, measured = np.array([(sample.ms, sample.measured_ms) for sample in samples]).T
    is_clear = (ms > 0.2 * measured) & guessed.any(1)
    if is_clear.sum() < _FEWEST_SAMPLES:
        return None
    fit = WholeModelFit({name: Guesses(guessed[is_clear], [part.effects for part in parts])}, ms[is_clear])
    errors = np.minimum(np.abs(guessed @ fit.factors(name) - ms) / measured, 1)
    error = float(errors.sum() / (len(ms) - 1.5))  # the fit takes up about one and a half degrees of freedom
    added = max(error**2 - model.error**2, 0) ** 0.5
    parts = [part.times(factor, added) for part, factor in zip(parts, fit.factors(name).tolist())]
    return replace(with_parts(model, parts), error=round(error, 3), scale=1.0)
