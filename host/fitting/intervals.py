"""Sets a predictor's 90% interval, and its evidence, from models that its fit did not see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from host.fitting.regions import significant
from host.fitting.whole_models import WholeModelFit
from host.scoring.latency import score
from predictor import Predictor
from predictor.costing import Kernels

# Half the interval is at least this over the number of models: a few held-out errors can all be small by luck.
_LUCK = 0.6
_PAIRS_KEPT = 150  # of held-out results, for the report's plot


def calibrated(predictor: Predictor, kernels: Kernels, fit: WholeModelFit, least: float = 0.0) -> Predictor:
    """The interval holds 90% of the fit's first models, whose kernels these are.

    For a typical one it is at least ±`least`, and its fixed part equals the part that goes by the kernels' spreads.
    """
    ms, spreads = kernels.modelled(predictor.kernels)
    spread = kernels.per_graph(ms * spreads) / np.maximum(kernels.per_graph(ms), 1e-12)
    typical = max(float(np.median(spread)), 1e-3)
    held_out = fit.held_out[: len(spread)]
    errors = [max(measured / predicted, predicted / measured) - 1 for measured, predicted in held_out] or [0.0]
    relative = np.sort(errors / np.hypot(typical, spread))
    per_spread = float(relative[min(int(0.9 * (len(errors) + 1)), len(errors) - 1)])
    per_spread = max(per_spread, max(_LUCK / len(spread), least) / math.hypot(typical, typical))
    context = replace(
        predictor.context, interval_base=significant(per_spread * typical), interval_per_spread=significant(per_spread)
    )
    shares = {name: round(float(fit.shares(name)[: len(spread)].mean()), 3) for name in kernels.families}
    evidence = {
        "networks": summary_of(held_out),
        "shares": {name: share for name, share in shares.items() if share},
    }
    return replace(predictor, context=context, evidence={**predictor.evidence, **evidence})


def summary_of(pairs: Sequence[tuple[float, float]]) -> dict[str, Any]:
    shown = pairs[:: -(-len(pairs) // _PAIRS_KEPT) or 1]
    return {**asdict(score(pairs)), "pairs_ms": [[significant(ms) for ms in pair] for pair in shown]}
