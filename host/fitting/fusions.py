"""Judges from a probe's timings whether its chain is fused."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import comb

import numpy as np

from host.workspace.trials import Round, Trial
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule
from predictor.operators import precision_in

# A chain is fused when it saves more than this share of the time of the operator that would vanish.
FUSED_SHARE = 0.5
# The chance that the median saving lies beyond one end of its interval. Eight rounds are the fewest that reach it.
_RISK = 0.004


def judge(savings: Sequence[float]) -> tuple[str, tuple[float, ...]]:
    """The verdict, with the median saving and its interval. The interval assumes nothing about the noise."""
    ordered, count = sorted(savings), len(savings)
    beyond = np.cumsum([comb(count, k) / 2**count for k in range(count // 2)])
    trimmed = int(np.searchsorted(beyond, _RISK, side="right")) - 1
    low, high = ordered[max(trimmed, 0)], ordered[-1 - max(trimmed, 0)]
    # A sweep looks at a hundred probes many times each, so barely clearing the line is not enough.
    margin = (high - low) / 4
    verdict = FUSED if low > FUSED_SHARE + margin else NOT_FUSED if high < FUSED_SHARE - margin else UNDECIDED
    return verdict if trimmed >= 0 else UNDECIDED, (low, float(np.median(ordered)), high)


def rule_of(source: str, rounds: Sequence[Round]) -> FusionRule:
    """A round times its four graphs within milliseconds, so a slow phase scales all four and cancels out."""
    pattern, keeps, form = json.loads(source)
    rule = FusionRule(tuple(pattern), keeps, form)
    usable = [each.latencies_ns for each in rounds if not each.disturbed]
    if not usable:
        return rule
    together, head, tail, idle = np.array(usable, float).T[:4]
    vanishing = (head if keeps == len(pattern) - 1 else tail) - idle
    verdict, saving = judge(((head + tail - idle - together) / np.maximum(vanishing, 1)).tolist())
    together_ms, *alone_ms = (float(f"{np.median(times) / 1e6:.3g}") for times in (together, head, tail))
    shares = tuple(round(share, 2) for share in saving)
    return replace(
        rule, verdict=verdict, alone_ms=tuple(alone_ms), together_ms=together_ms, saving=shares, rounds=len(usable)
    )


def pooled_rounds(probes: Iterable[Trial]) -> dict[str, list[Round]]:
    """An interrupted sweep leaves a probe's rounds in more than one trial."""
    pooled: dict[str, list[Round]] = {}
    for trial in probes:
        pooled.setdefault(trial.source, []).extend(trial.rounds)
    return pooled


def fusion_rules(probes: Iterable[Trial]) -> tuple[FusionRule, ...]:
    rules = [rule_of(source, rounds) for source, rounds in pooled_rounds(probes).items()]
    verdicts = {rule.pattern: rule.verdict for rule in rules if rule.form == "chain"}

    def settled(rule: FusionRule) -> FusionRule:
        """A longer probe only shows that its last step is absorbed, so the steps before must be fused too."""
        before = [verdicts.get(rule.pattern[:length], UNDECIDED) for length in range(2, len(rule.pattern))]
        found = {rule.verdict, *before}
        return replace(rule, verdict=next(each for each in (NOT_FUSED, UNDECIDED, FUSED) if each in found))

    return tuple(sorted(map(settled, rules), key=lambda rule: (precision_in(rule.pattern[0]), rule.pattern)))
