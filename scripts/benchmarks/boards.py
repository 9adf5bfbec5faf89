"""Adapts a predictor of this machine to each board's published MobileNet V1 and V2 times, and predicts the others."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from statistics import median
from unittest.mock import patch

from host.fitting.adapting import adapt_to_models
from predictor import Graph, Predictor, Target
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.scores import Timings, figures_of, predicted_rows
from scripts.benchmarks.common.tables import Table, percent

FOLDER = "mlperf-boards"
GIVEN_ARCHITECTURES = ("mobilenet-v1", "mobilenet-v2")
MOST_MEDIAN_ERROR = 0.2
LEAST_HOLDS = 0.8


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser)


def network_builder() -> Callable[[str, float, int, str], Graph]:
    """The corpus's own function, which rebuilds a row's network. Nothing is written into the corpus."""
    spec = importlib.util.spec_from_file_location("mlperf_networks", corpus.path("data", FOLDER, "networks.py"))
    module = importlib.util.module_from_spec(spec)
    with patch.object(sys, "dont_write_bytecode", True):
        spec.loader.exec_module(module)
    return cache(module.network)


def read_boards() -> tuple[dict[str, Timings], dict[str, Timings]]:
    """By board, the rows that `adapt` is given and the rows that it has to predict."""
    network = network_builder()
    given, unseen = defaultdict(list), defaultdict(list)
    for row in corpus.csv_rows(FOLDER, "latency.csv"):
        graph = network(row["architecture"], float(row["width"]), int(row["side"]), row["precision"])
        side = given if row["architecture"] in GIVEN_ARCHITECTURES else unseen
        side[row["board"]].append((graph, float(row["latency_ms"])))
    return given, unseen


def adapt(args: argparse.Namespace) -> Table:
    base = Predictor.load(args.predictor)
    given, unseen = read_boards()
    table = Table(("Board", "Rows given", "Rows predicted", "Mean error", "Interval holds", "Half-width"))
    every_row, errors = [], []
    for board in sorted(given):
        graphs, times_ms = zip(*given[board])
        rows = predicted_rows(adapt_to_models(base, graphs, times_ms, Target()), unseen[board])
        found = figures_of(rows)
        interval = percent(found.holds), percent(found.half_width)
        table.add(board, len(graphs), len(rows), percent(found.mean_error, 1), *interval)
        table.require(not found.refused, f"every row of {board} is predicted")
        every_row += rows
        errors.append(found.mean_error)
    overall = figures_of(every_row)
    table.add("Median over the boards", "", "", percent(median(errors), 1))
    table.add("All rows", "", len(every_row), "", percent(overall.holds), percent(overall.half_width))
    table.require(median(errors) <= MOST_MEDIAN_ERROR, f"a median error of at most {MOST_MEDIAN_ERROR:.0%}")
    table.require(overall.holds >= LEAST_HOLDS, f"the interval holds for at least {LEAST_HOLDS:.0%} of the rows")
    return table


PARTS = {"adapt": adapt}
