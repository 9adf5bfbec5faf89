"""Joins a new fit with the predictor that it replaces, so that nothing is lost and nothing gets worse."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from host.fitting.corrections import corrected, timed_layers
from host.fitting.regions import Sample
from host.system.terminal import say
from predictor import Predictor
from predictor.fusion import UNDECIDED, FusionRule
from predictor.latency import KernelModel


def merge(new: Predictor, older: Predictor | None, sweep_starts: Collection[str]) -> Predictor:
    """Each family, fusion rule and the context come from whichever has more evidence for them.

    `sweep_starts` are those of the sweeps that `new` was fitted to. An older file from the same sweeps holds no
    evidence that the new one lacks, nor does one that was only adapted from another device.
    """
    if older is None:
        return new
    is_superseded = "adapted_from" in older.evidence or (
        older.evidence.get("swept_at") in sweep_starts and not older.evidence.get("merged")
    )
    kernels = {**new.kernels, **{name: model for name, model in older.kernels.items() if name not in new.kernels}}
    kept = [name for name in older.kernels if name not in new.kernels and not older.kernels[name].corrected_only]
    for name in (name for name in new.kernels if name in older.kernels):
        ours, theirs = new.kernels[name], older.kernels[name]
        if _is_better(theirs, ours, is_superseded):
            kept.append(name)
            kernels[name] = corrected(theirs, layers) if (layers := _other_layers(ours, theirs)) else theirs
        elif layers := _other_layers(theirs, ours):
            kernels[name] = corrected(ours, layers)

    covers_older = _swept_precisions(older) <= _swept_precisions(new)
    base = new if is_superseded or (covers_older and _networks(new) >= _networks(older)) else older
    evidence = {**base.evidence, **({"merged": True} if kept or base is older else {})}
    if kept:
        say(f"{len(kept)} families stay as {older.source} had them, from more evidence. --fresh would replace them.")
    return replace(
        new,
        kernels=kernels,
        fusions=_best_rules([*older.fusions, *new.fusions]),
        context=base.context,
        hot_slowdown=new.hot_slowdown or older.hot_slowdown,
        evidence=evidence,
    )


def _is_better(theirs: KernelModel, ours: KernelModel, is_superseded: bool) -> bool:
    """Corrections without their layers' timings hold for their own tree only, so that has to stay."""
    if not theirs.layers.rows and not theirs.corrections.keys() <= ours.corrections.keys():
        return True
    if theirs.corrected_only or ours.corrected_only:
        return not theirs.corrected_only
    return theirs.samples > ours.samples and not is_superseded


def _other_layers(source: KernelModel, destination: KernelModel) -> list[Sample]:
    """Those that `--for` timed for the one and not for the other."""
    known = {row[:-2] for row in destination.layers.rows}
    return [sample for row, sample in zip(source.layers.rows, timed_layers(source)) if row[:-2] not in known]


def _swept_precisions(predictor: Predictor) -> set[str]:
    """Those of its convolutions, which every sweep of a precision times first."""
    return {
        name for name, model in predictor.kernels.items() if name.startswith("CONV_2D/") and not model.corrected_only
    }


def _networks(predictor: Predictor) -> float:
    return predictor.noted_amount("networks", "count") or 0


def _best_rules(rules: Iterable[FusionRule]) -> tuple[FusionRule, ...]:
    """For each chain: a verdict before none, then the most rounds, then the newest."""
    best: dict[tuple, FusionRule] = {}
    for rule in rules:
        rivals = (rule, best.get((rule.pattern, rule.form), rule))
        best[rule.pattern, rule.form] = max(rivals, key=lambda each: (each.verdict != UNDECIDED, each.rounds))
    return tuple(best.values())
