"""Carries a predictor over to a similar device: its tiles and regions stay, and its coefficients are rescaled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from host.fitting.context import fit_context
from host.fitting.edges import lowered_networks
from host.fitting.factors import Effects, Factors
from host.fitting.fit import samples_of, summary_of
from host.fitting.regions import Sample, significant
from host.fitting.whole import calibrated, doubts
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.trials import KERNEL, NETWORK, Trial, with_clean_rounds
from predictor import Graph, Predictor, Target
from predictor.context import Cache, Context
from predictor.costing import Kernels
from predictor.fusion import UNDECIDED, Splitter
from predictor.latency import KernelModel, Region, Split, Tree

# Two devices differ in these independently. A term's kind goes by how many quantities it multiplies.
_KINDS = ("overhead", "traffic", "arithmetic")
_KIND_BY_LENGTH = (0, 1, 1, 2)
_FEWEST_SAMPLES, _FEWEST_FAMILIES = 4, 20
_MOST_SAMPLES = 300  # of one family: three factors need no more


def _rescaled(model: KernelModel, by_kind: Sequence[float], doubt: float = 0.0) -> KernelModel:
    factors = [by_kind[_KIND_BY_LENGTH[min(len(term.split()), 3)]] for term in model.terms]

    def tree(node: Tree) -> Tree:
        if isinstance(node, Split):
            return node._replace(below=tree(node.below), above=tree(node.above))
        ns = tuple(significant(ns * factors[term], 4) for term, ns in zip(node.terms, node.ns))
        return Region(node.terms, ns, round(float(np.hypot(node.spread, doubt)), 3))

    return replace(model, tree=tree(model.tree), error=round(float(np.hypot(model.error, doubt)), 3))


def _by_kind(model: KernelModel) -> list[KernelModel]:
    return [_rescaled(model, only) for only in np.eye(len(_KINDS)).tolist()]


def _effects(name: str, kind: str) -> Effects:
    operator, _, precision = name.rpartition("/")
    width = "8 bits" if precision in ("int8", "uint8") else precision
    return {
        ("kind", kind): 0.25,
        ("width", width): 0.3,  # a chip with dot-product instructions is twice as fast in 8 bits, and only there
        ("precision", precision, kind): 0.15,
        ("operator", operator): 0.15,
        ("family", name): 0.2,
    }


def adapt_to_models(
    base: Predictor, graphs: Sequence[Graph], measured_ms: Sequence[float], target: Target
) -> Predictor:
    """From the times of a few whole models. A family that none of them holds moves with its kin, and is less sure."""
    predictions = base.predict_many(graphs)
    kernels = Kernels([each.graph for each in predictions], base.splitter)
    names = list(base.kernels)
    column = np.array([names.index(name) for name in kernels.families])[kernels.family_index()]
    split = {name: _by_kind(base.kernels[name]) for name in kernels.families}
    parts = np.zeros((len(graphs), len(names), len(_KINDS)))
    for kind in range(len(_KINDS)):
        ms, _ = kernels.modelled({name: models[kind] for name, models in split.items()})
        np.add.at(parts[:, :, kind], (kernels.graph, column), ms)
    # What running inside a model adds is shared out over its kernels.
    call_ms = max(base.context.invoke_ms, 1e-9)
    inside = np.maximum([each.latency_ms - call_ms for each in predictions], 0)
    parts *= (inside / np.maximum(parts.sum((1, 2)), 1e-300))[:, None, None]
    effects = [
        *(_effects(name, kind) for name in names for kind in _KINDS),
        {("kind", "overhead"): 0.25, ("call",): 1.0},
    ]
    flat = np.column_stack([parts.reshape(len(graphs), -1), np.full(len(graphs), call_ms)])
    factors = Factors(flat, np.array(measured_ms), effects)

    membership = np.pad(np.repeat(np.eye(len(names)), len(_KINDS), axis=1), ((0, 0), (0, 1)))
    by_family, (_, spreads) = factors.values[:-1].reshape(len(names), -1).tolist(), doubts(factors, membership)
    models = {name: _rescaled(base.kernels[name], by_family[i], spreads[i]) for i, name in enumerate(names)}
    speed = float(np.median(flat @ factors.values / flat.sum(1)))
    context = replace(_slowed(base.context, speed), invoke_ms=significant(call_ms * float(factors.values[-1])))
    own_half = float(np.median([each.high_ms / each.latency_ms - 1 for each in predictions]))
    adapted = Predictor(target, models, base.fusions, context)
    return calibrated(adapted, graphs, factors, {"adapted_from": str(base.target)}, own_half)


def _slowed(context: Context, factor: float) -> Context:
    caches = tuple(Cache(size, *(significant(ns * factor) for ns in costs)) for size, *costs in context.caches)
    kernel_ms, launch_ms = significant(context.kernel_ms * factor), significant(context.launch_ms * factor)
    return replace(context, kernel_ms=kernel_ms, launch_ms=launch_ms, caches=caches)


def adapt_to_sweep(base: Predictor, own: Predictor, series: Series) -> Predictor:
    """`own` was fitted to the series, a short sweep. Each family gets whichever model explains its samples better."""
    pace, call_ms = series.pace(), own.evidence["call_ms"]
    samples = samples_of(series.trials(KERNEL), pace, call_ms, own)
    carried = {
        name: found
        for name, rows in samples.items()
        if name in base.kernels and (found := _carried(name, base.kernels[name], rows[-_MOST_SAMPLES:]))
    }
    networks = list(with_clean_rounds(series.trials(NETWORK), pace))
    if len(carried) < _FEWEST_FAMILIES:  # too slow a device, or too slow a compiler, to tell the families apart
        return _adapt_to_trials(base, series, [*networks, *with_clean_rounds(series.trials(KERNEL), pace)])
    speeds = np.log([speed for _, speed in carried.values()])
    speed, scatter = float(np.exp(np.median(speeds))), float(np.std(speeds))
    unsupported = series.failures().keys()
    models = {
        name: _rescaled(base.kernels[name], [speed] * len(_KINDS), scatter)
        for name in base.kernels.keys() - unsupported
    }
    models |= {name: model for name, (model, _) in carried.items()}
    for name, model in own.kernels.items():
        if (
            name not in models
            or models[name].corrected_only
            or (model.samples >= _FEWEST_SAMPLES and (name not in carried or model.error < models[name].error))
        ):
            models[name] = model
    models = {name: replace(model, scale=1.0) for name, model in sorted(models.items())}

    decided = {(rule.pattern, rule.form): rule for rule in own.fusions if rule.verdict != UNDECIDED}
    rules = tuple(({(rule.pattern, rule.form): rule for rule in (*own.fusions, *base.fusions)} | decided).values())
    measured = [trial.latencies_ms(pace)[0] for trial in networks]
    whole = fit_context(lowered_networks(networks, own.target, rules), measured, models, Splitter(rules), call_ms)
    evidence: Mapping[str, object] = {
        **own.evidence,
        "adapted_from": str(base.target),
        "kernels": summary_of([]),
        "networks": summary_of(whole.held_out),
    }
    return replace(own, kernels=whole.kernels, fusions=rules, context=whole.context, evidence=evidence)


def _adapt_to_trials(base: Predictor, series: Series, trials: Sequence[Trial]) -> Predictor:
    pace, graphs = series.pace(), [trial.graphs[0] for trial in trials]
    known = [trial for trial, each in zip(trials, base.predict_many(graphs, partial=True)) if not each.unmeasured]
    if not known:
        raise UserError(
            f"nothing that {base.source} knows has been timed on {series.target}", "Give a longer --budget."
        )
    measured = [trial.latencies_ms(pace)[0] for trial in known]
    return adapt_to_models(base, [trial.graphs[0] for trial in known], measured, series.target)


def _carried(name: str, model: KernelModel, samples: Sequence[Sample]) -> tuple[KernelModel, float] | None:
    """The model rescaled to the samples, with its error on them, and how many times as long they took."""
    kernels = [sample.quantities for sample in samples]
    parts = np.column_stack([each.evaluate(kernels)[0] for each in _by_kind(model)])
    ms, measured = np.array([(sample.ms, sample.measured_ms) for sample in samples]).T
    clear = (ms > 0.2 * measured) & (parts.sum(1) > 0)  # the others are mostly the call itself
    if clear.sum() < _FEWEST_SAMPLES:
        return None
    factors = Factors(parts[clear], ms[clear], [{(kind,): 0.3} for kind in _KINDS]).values
    error = float(np.minimum(np.abs(parts @ factors - ms) / measured, 1).sum() / (len(ms) - len(_KINDS) / 2))
    rescaled = _rescaled(model, factors.tolist(), max(error**2 - model.error**2, 0) ** 0.5)
    return replace(rescaled, error=round(error, 3)), float(np.median(ms[clear] / parts[clear].sum(1)))
