"""Fits what running inside a model changes, from whole generated networks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from host.fitting.intervals import calibrated, summary_of
from host.fitting.parts import call_guess, region_parts, with_parts
from host.fitting.regions import significant
from host.fitting.whole_models import Effects, Guesses, WholeModelFit
from predictor import Graph, Predictor
from predictor.context import Cache, Context
from predictor.costing import Kernels
from predictor.latency import KernelModel
from predictor.operators import precision_in

_CACHE_BYTES = [32 << 10 << step for step in range(12)]  # 32 KiB to 64 MiB
# From a board that does nothing else, to a server whose last cache is shared with other machines.
_TRAFFIC_BYTES_PER_MS = (0, 4e6, 16e6)
_FEWEST_NETWORKS = 10
# How far the time of a family, and that of all families of one precision, is expected to move.
_FAMILY_DEVIATION, _PRECISION_DEVIATION = 0.15, 0.05
# Generated networks share a few kinds of block, so more than this many mostly repeat the same errors. Those would move
# a small family that merely appears in the block, such as its activation, unless its scale is held more tightly.
_INDEPENDENT_NETWORKS, _TIGHTENING = 100, 0.75
# A kernel that is looped alone keeps the runtime's code in the caches, so it starts at another cost inside a model.
# As shares of an idle call, this is how far that is expected to move for every kernel, and for one family's.
_START_DEVIATION, _OWN_START_DEVIATION = 0.5, 0.1
_CACHE_SHARE = 0.02  # the first guess at fetching a byte again, as a share of what the quickest kernels take for one


def fit_context(alone: Predictor, networks: Sequence[Graph], measured_ms: Sequence[float]) -> Predictor:
    """`alone` prices an idle call, and kernels as they were timed on their own."""
    if len(networks) < _FEWEST_NETWORKS:
        # Too few to learn from. A plain sum of kernels can be a third too low, so the interval is that wide.
        context = Context(alone.context.invoke_ms, interval_base=0.3, interval_per_spread=2)
        return replace(alone, context=context, evidence={**alone.evidence, "networks": summary_of([]), "shares": {}})
    kernels = Kernels(networks, alone.splitter)
    ms, _ = kernels.modelled(alone.kernels)
    call_ms = max(alone.context.invoke_ms, 1e-9)
    ns_per_byte = ms * 1e6 / np.maximum(kernels.weight_bytes + kernels.activation_bytes, 1)
    cache_ns = _CACHE_SHARE * float(np.quantile(ns_per_byte, 0.2))

    def guesses(parts_ms: Iterable[np.ndarray], effects: Iterable[Effects], are_signed: bool = False) -> Guesses:
        return Guesses(np.column_stack([kernels.per_graph(each) for each in parts_ms]), list(effects), are_signed)

    members = kernels.members(alone.kernels)
    family_deviation = _FAMILY_DEVIATION * min(_INDEPENDENT_NETWORKS / len(networks), 1) ** _TIGHTENING
    groups = {"call": call_guess(kernels, call_ms)}
    for name, own in members.items():
        scale: Effects = {("family", name): family_deviation, ("precision", precision_in(name)): _PRECISION_DEVIATION}
        groups[name] = guesses([own * ms], [scale])
    starting = [np.ones(len(ms)), *members.values()]
    start_effects: list[Effects] = [
        {("every start",): _START_DEVIATION},
        *({("start", name): _OWN_START_DEVIATION} for name in members),
    ]
    groups["starts"] = guesses((each * call_ms for each in starting), start_effects, are_signed=True)

    def fitted_in(context: Context) -> WholeModelFit:
        refetching = {}
        for what, sizes in zip(("weights", "activations"), kernels.refetched(ms, _CACHE_BYTES, context)):
            effects = ({("caches", what): 1.0, ("cache", what, size): 1.0} for size in _CACHE_BYTES)
            refetching[what] = guesses(sizes.T * cache_ns / 1e6, effects)
        return WholeModelFit({**groups, **refetching}, measured_ms)

    contexts = [Context(by_kind=True, traffic_bytes_per_ms=each) for each in _TRAFFIC_BYTES_PER_MS]
    context, fit = min(zip(contexts, map(fitted_in, contexts)), key=lambda pair: pair[1].misfit)

    kernel_ms, *starts_ms = (call_ms * fit.factors("starts")).tolist()
    models = dict(alone.kernels)
    for name, start_ms in zip(members, starts_ms):
        factor = fit.factors(name).item()
        models[name] = replace(_started_later(models[name], start_ms * 1e6 / factor), scale=round(factor, 3))
    costs = (map(significant, cache_ns * fit.factors(what)) for what in ("weights", "activations"))
    context = replace(
        context,
        invoke_ms=significant(call_ms * fit.factors("call").item()),
        kernel_ms=significant(kernel_ms),
        caches=tuple(map(Cache, _CACHE_BYTES, *costs)),
    )
    return calibrated(replace(alone, kernels=models, context=context), kernels, fit)


def _started_later(model: KernelModel, more_ns: float) -> KernelModel:
    parts = region_parts(model)
    return with_parts(
        model, [each._replace(ns={**each.ns, "": max(each.ns.get("", 0) + more_ns, 0)}) for each in parts]
    )
