"""From a target's stored samples to its predictor."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from host.backends import backend_of
from host.fitting.context import fit_context
from host.fitting.corrections import extend
from host.fitting.fusions import fusion_rules
from host.fitting.intervals import summary_of
from host.fitting.regions import Sample, fit_families, significant
from host.fitting.samples import TRANSPOSING, samples_of, timed_graphs
from host.fitting.slow_compiler import fit_packed
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.samples import BatchCondition
from host.workspace.trials import CUT, KERNEL, NETWORK, PACK, PROBE, Pace, Trial
from predictor import Predictor
from predictor.context import Context
from predictor.latency import KernelModel
from predictor.precision import PRECISIONS


class FitEffort(NamedTuple):
    kernels: int
    networks: int
    splits: int


# More samples than these no longer lower the error, and this many splits fill about 250 KB.
FULL = FitEffort(kernels=60_000, networks=1000, splits=1400)
# Enough to tell where the errors are, in the middle of a sweep.
ROUGH = FitEffort(kernels=9000, networks=100, splits=80)

_HELD_OUT_EVERY = 16
# A family's claim on the samples that are loaded, and on the splits, goes by these powers of its share of real time.
_SAMPLES_FOCUS, _SPLITS_FOCUS = 0.6, 0.75
_RAREST_SHARE = 1e-4
_HOT_MARGIN_C = 15.0


def fit(series: Series, effort: FitEffort = FULL) -> Predictor:
    with _without_collector():
        pace = series.pace()
        predictor = fit_packed(series) if series.counts(PACK) else _fit_kernels(series, pace, effort)
    batches = series.batches()
    evidence = {**_conditions(series, batches, pace), **predictor.evidence, "unsupported": sorted(series.failures())}
    predictor = replace(predictor, hot_slowdown=_hot_slowdown(batches, pace), evidence=evidence)
    return with_cuts(predictor, series.trials(CUT), pace)


def _fit_kernels(series: Series, pace: Pace, effort: FitEffort) -> Predictor:
    """Each family from its kernels timed alone, and then the context from the networks."""
    probes = list(series.trials(PROBE))
    call_ms = _idle_call_ms(probes, pace)
    shares = {family.name: family.share for family in backend_of(series.target).families(PRECISIONS)}
    trials = series.trials(KERNEL, effort.kernels, {name: share**_SAMPLES_FOCUS for name, share in shares.items()})
    idle = Predictor(series.target, {}, context=Context(call_ms))
    samples = samples_of(trials, pace, idle, series.counts(KERNEL))
    if not samples:
        raise UserError(
            f"the workspace holds no undisturbed kernel timings of {series.target}",
            "Stop the other programs on the device, and run a longer `lathost sweep`.",
        )
    # The rare families cannot spare a sample, and their first ones are the small ones.
    unseen = {name: rows[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY] for name, rows in samples.items()}
    seen = {name: [row for i, row in enumerate(rows, 1) if i % _HELD_OUT_EVERY] for name, rows in samples.items()}
    models = fit_families(
        seen, {name: shares.get(name, _RAREST_SHARE) ** _SPLITS_FOCUS for name in seen}, effort.splits
    )
    evidence = {"call_ms": significant(call_ms), "kernels": summary_of(list(_held_out(models, unseen)))}
    alone = Predictor(series.target, models, fusion_rules(probes), Context(call_ms), evidence=evidence)
    return fit_context(alone, *timed_graphs(series.trials(NETWORK, effort.networks), pace, alone))


def with_cuts(predictor: Predictor, cuts: Iterable[Trial], pace: Pace) -> Predictor:
    """Transposes come first, since their time is taken from that of the kernels that have them at their edges."""
    cuts = list(cuts)
    for is_edge in (True, False):
        trials = [trial for trial in cuts if (trial.source == TRANSPOSING) == is_edge]
        predictor = extend(predictor, samples_of(trials, pace, predictor))
    return predictor


@contextmanager
def _without_collector() -> Iterator[None]:
    """Loading makes millions of small objects and no cycles, and looking for cycles would double the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _idle_call_ms(probes: Sequence[Trial], pace: Pace) -> float:
    idle_ns = [each.latencies_ns[-1] for trial in probes for each in trial.rounds if pace.is_clean(each)]
    return float(np.quantile(idle_ns, 0.25)) / 1e6 if idle_ns else 0.0


def _held_out(
    models: Mapping[str, KernelModel], unseen: Mapping[str, Sequence[Sample]]
) -> Iterator[tuple[float, float]]:
    for name, rows in unseen.items():
        predicted = models[name].evaluate([row.quantities for row in rows])[0].tolist() if rows else []
        yield from ((row.measured_ms, row.measured_ms - row.ms + ms) for row, ms in zip(rows, predicted))


def _conditions(series: Series, batches: Sequence[BatchCondition], pace: Pace) -> dict[str, Any]:
    history = series.history()
    temperatures = [batch.temperature_c for batch in batches if batch.temperature_c is not None]
    return {
        "swept_at": history[-1][0],
        "swept_s": round(sum(seconds for _, seconds, _ in history)),
        "governor": history[-1][2]["governor"],
        "memory_bytes": history[-1][2]["memory_bytes"],
        "temperature_c": [min(temperatures), max(temperatures)] if temperatures else None,
        "throttled_share": round(float(np.mean([bool(batch.throttled) for batch in batches])), 3),
        "slow_share": round(float(np.mean([batch.reference_ns > pace.limit_ns for batch in batches])), 3),
        "reference_ms": significant(pace.usual_ns / 1e6),
    }


def _hot_slowdown(batches: Sequence[BatchCondition], pace: Pace) -> float | None:
    """From the reference kernel in the batches that ended throttled or, with no such flag, far above the coolest."""
    coolest = min((batch.temperature_c for batch in batches if batch.temperature_c is not None), default=np.inf)
    hot = [batch.reference_ns for batch in batches if batch.throttled] or [
        batch.reference_ns for batch in batches if (batch.temperature_c or -np.inf) > coolest + _HOT_MARGIN_C
    ]
    hot_ns = float(np.quantile(hot, 0.75)) if hot else 0.0
    return round(hot_ns / pace.usual_ns, 2) if hot_ns > pace.limit_ns else None
