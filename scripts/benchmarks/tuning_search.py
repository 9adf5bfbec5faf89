"""The tuner's search, on a simulated device where int8 is three times as fast as float32.

enumerated  three small models, against trying every mix
outliers    a model whose inputs make all-int8 too inaccurate

It needs the `tune` extra. The problems are those of the tests' own helpers.
"""

from __future__ import annotations

import argparse

from host.devices import open_device
from host.system.terminal import say
from host.tuning.search import Budget
from host.tuning.tune import tune
from predictor import Predictor
from scripts.benchmarks.common.tables import Table, percent
from tests.mixes import QUICK_INT8, convolutions, gaps_to_the_best, inputs, quick_int8_predictor, split_of
from tests.trained import TimedByFormula

# The widths of each model's convolutions, and what its search is for.
SMALL_MODELS = (((32, 16, 64, 24, 16), "latency"), ((16, 48, 24, 32), "latency"), ((24, 64, 16, 40), "size"))
BUDGET_SHARES = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
MOST_GAP = 0.02
OUTLIER_BUDGETS = (0.05, 0.022)
LEAST_SPEED = 1.5
INT8 = 3  # its place among a layer's choices


def set_up(_: argparse.Namespace) -> Predictor:
    return quick_int8_predictor()


def enumerated(predictor: Predictor) -> Table:
    found = []
    with open_device() as host:
        for seed, (widths, goal) in enumerate(SMALL_MODELS):
            model, split = convolutions(widths, seed), split_of(inputs(36, seed))
            searches = list(gaps_to_the_best(model, split, predictor, host, BUDGET_SHARES, goal))
            say(f"The searches for {goal} were worse by {', '.join(percent(gap, 1) for gap, _, _ in searches)}.")
            found += searches
    gaps, tried, mixes = zip(*found)
    table = Table(("Searches", "Mixes of a model", "Tried, at most", "Worse than the best, at most", "Target"), 0)
    table.add(len(found), f"{min(mixes):,} to {max(mixes):,}", max(tried), percent(max(gaps), 1), percent(MOST_GAP))
    table.require(max(gaps) <= MOST_GAP, f"at most {MOST_GAP:.0%} worse than the best mix")
    return table


def outliers(predictor: Predictor) -> Table:
    model, split = convolutions((32,) * 8), split_of(inputs(120, outlier=20))
    table = Table(("Budget", "Error of all-int8", "Error of the best mix", "Its speed over float32", "Target"), 0)
    with open_device() as host:
        for budget in OUTLIER_BUDGETS:
            tuned = tune(model, split, predictor, Budget(budget), host, TimedByFormula(host, QUICK_INT8))
            all_int8 = next(trial for trial in tuned.tried if set(trial.mix) == {INT8}).error.value
            best = tuned.variants[0]
            speed = tuned.original.measured_ms / best.measured_ms
            say(f"The best mix within {budget:.1%} is {' '.join(layer.precision for layer in best.layers)}.")
            errors = percent(budget, 1), percent(all_int8, 1), percent(best.error, 2)
            table.add(*errors, f"{speed:.1f}x", f"{LEAST_SPEED}x")
            table.require(all_int8 > budget, f"all-int8 is over the budget of {budget:.1%}")
            table.require(speed >= LEAST_SPEED, f"{LEAST_SPEED} times as fast within {budget:.1%}")
    return table


PARTS = {"enumerated": enumerated, "outliers": outliers}
