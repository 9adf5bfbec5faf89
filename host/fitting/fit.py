"""From a target's stored samples to its predictor."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from host.catalog import families, subject
from host.fitting.context import fit_context
from host.fitting.corrections import extend
from host.fitting.edges import TRANSPOSING, lowered_networks, lowered_samples
from host.fitting.fusions import fusion_rules
from host.fitting.joint import fit_jointly
from host.fitting.launches import with_launches
from host.fitting.regions import Sample, fit_families, significant
from host.scoring.latency import score
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.samples import BatchCondition
from host.workspace.trials import CUT, KERNEL, NETWORK, PACK, PROBE, Pace, Trial, with_clean_rounds
from predictor import Predictor
from predictor.fusion import Splitter
from predictor.latency import KernelModel
from predictor.operators import quantities


class FitEffort(NamedTuple):
    kernels: int
    networks: int
    splits: int


# More samples than these no longer lower the error, and this many splits fill about 200 KB.
FULL = FitEffort(kernels=36_000, networks=1000, splits=800)
# Enough to tell where the errors are, in the middle of a sweep.
ROUGH = FitEffort(kernels=9000, networks=100, splits=80)

_HELD_OUT_EVERY = 16
_PAIRS_KEPT = 150  # of held-out results, for the report's plot
_HOT_MARGIN_C = 15.0


def fit(series: Series, effort: FitEffort = FULL) -> Predictor:
    if series.counts(PACK):
        return _fit_packs(series)
    with _without_collector():
        pace, probes = series.pace(), list(series.trials(PROBE))
        invoke_ms = _invoke_ms(probes, pace)
        shares = {family.name: family.share for family in families(target=series.target)}
        claims = {name: share**0.6 for name, share in shares.items()}
        samples = samples_of(
            series.trials(KERNEL, effort.kernels, claims), pace, invoke_ms, Predictor(series.target, {})
        )
        if not samples:
            raise UserError(
                f"the workspace holds no undisturbed kernel timings of {series.target}",
                "Stop the other programs on the device, and run a longer `lathost sweep`.",
            )
        # The rare families cannot spare a sample, and their first ones are the small ones.
        unseen = {name: rows[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY] for name, rows in samples.items()}
        seen = {name: [row for i, row in enumerate(rows, 1) if i % _HELD_OUT_EVERY] for name, rows in samples.items()}
        models = fit_families(seen, {name: shares.get(name, 1e-4) ** 0.75 for name in seen}, effort.splits)

        rules = fusion_rules(probes)
        networks = list(with_clean_rounds(series.trials(NETWORK, effort.networks), pace))
        measured = [trial.latencies_ms(pace)[0] for trial in networks]
        graphs, splitter = lowered_networks(networks, series.target, rules), Splitter(rules)
        is_onnx = series.target.model_format == "onnx"
        started = with_launches(models, graphs, measured, splitter, invoke_ms) if is_onnx else models
        whole = fit_context(graphs, measured, started, splitter, invoke_ms)

        batches = series.batches()
        evidence = {
            **_conditions(series, batches, pace),
            "call_ms": significant(invoke_ms),
            "kernels": summary_of(list(_held_out(models, unseen))),
            "networks": summary_of(whole.held_out),
            "shares": {name: round(share, 3) for name, share in whole.shares.items() if share >= 0.001},
            "unsupported": sorted(series.failures()),
        }
        predictor = Predictor(
            series.target, whole.kernels, rules, whole.context, _hot_slowdown(batches, pace), evidence
        )
        return with_cuts(predictor, series.trials(CUT), pace, invoke_ms)


def _fit_packs(series: Series) -> Predictor:
    with _without_collector():
        pace, joint = series.pace(), fit_jointly(series)
    evidence = {
        **_conditions(series, series.batches(), pace),
        "edge_ns_per_byte": joint.edge_ns_per_byte,
        "packs": sum(series.counts(PACK).values()),
        "call_ms": significant(joint.context.invoke_ms + joint.context.launch_ms),
        "kernels": summary_of([]),
        "networks": summary_of(joint.held_out),
        "shares": {name: round(share, 3) for name, share in joint.shares.items() if share >= 0.001},
        "unsupported": sorted(series.failures()),
    }
    predictor = Predictor(series.target, joint.kernels, joint.rules, joint.context, None, evidence)
    return with_cuts(predictor, series.trials(CUT), pace, evidence["call_ms"])


def with_cuts(predictor: Predictor, cuts: Iterable[Trial], pace: Pace, invoke_ms: float) -> Predictor:
    """Transposes come first, since their time is taken from that of the kernels that have them at their edges."""
    cuts = list(cuts)
    for is_edge in (True, False):
        trials = [trial for trial in cuts if (trial.source == TRANSPOSING) == is_edge]
        predictor = extend(predictor, samples_of(trials, pace, invoke_ms, predictor))
    return predictor


def samples_of(
    trials: Iterable[Trial], pace: Pace, invoke_ms: float, known: Predictor | None = None
) -> dict[str, list[Sample]]:
    """A kernel takes what its graph took, less its graph without it or else less a call that does nothing."""
    trials = with_clean_rounds(trials, pace)
    if known and known.target.model_format == "onnx":
        return lowered_samples(trials, known.target, pace, invoke_ms, known.kernels)
    samples: dict[str, list[Sample]] = {}
    for trial in trials:
        measured, without, *_ = *trial.latencies_ms(pace), invoke_ms
        sample = Sample(quantities(subject(trial.graphs[0], trial.source)), measured - without, measured)
        samples.setdefault(trial.source, []).append(sample)
    return samples


@contextmanager
def _without_collector() -> Iterator[None]:
    """Loading makes millions of small objects and no cycles, and looking for cycles would double the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _invoke_ms(probes: Sequence[Trial], pace: Pace) -> float:
    idle_ns = [each.latencies_ns[-1] for trial in probes for each in trial.rounds if pace.is_clean(each)]
    return float(np.quantile(idle_ns, 0.25)) / 1e6 if idle_ns else 0.0


def _held_out(
    models: Mapping[str, KernelModel], unseen: Mapping[str, Sequence[Sample]]
) -> Iterator[tuple[float, float]]:
    for name, rows in unseen.items():
        predicted = models[name].evaluate([row.quantities for row in rows])[0].tolist() if rows else []
        yield from ((row.measured_ms, row.measured_ms - row.ms + ms) for row, ms in zip(rows, predicted))


def summary_of(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    shown = pairs[:: -(-len(pairs) // _PAIRS_KEPT) or 1]
    return {**asdict(score(pairs)), "pairs_ms": [[significant(ms) for ms in pair] for pair in shown]}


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
