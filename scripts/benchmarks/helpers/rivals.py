"""What `accuracy` refits from a workspace: a FLOPs + bytes line, and lathost itself from fewer samples."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from contextlib import closing
from math import prod

import numpy as np

from host.catalog import entries
from host.fitting.fit import FULL, fit
from host.fitting.nonnegative import Normal, solve_sparse
from host.workspace import Series
from host.workspace.trials import KERNEL, NETWORK, with_clean_rounds
from predictor import Graph, Predictor, Target
from predictor.operators import precision, quantities

_PRECISIONS = ("float32", "int8", "uint8", "dynamic", "int16")


def _totals(graph: Graph) -> np.ndarray:
    """For each precision, the operations, bytes and operators. Then 1, for the call."""
    totals = np.zeros((len(_PRECISIONS), 3))
    for op in (node.op for node in graph.nodes):
        named, main = quantities(op), entries()[op.type].terms[0] if op.type in entries() else "out"
        operations = prod(named[factor.partition(":")[0]] for factor in main.split())
        totals[_PRECISIONS.index(precision(op)) if precision(op) in _PRECISIONS else 0] += operations, named["bytes"], 1
    return np.append(totals, 1)


def fit_line(series: Series) -> Callable[[Graph], float]:
    """One line for each precision, fitted on relative error. The networks together count as much as the kernels."""
    pace, designs, targets = series.pace(), [], []
    for role, most in ((KERNEL, FULL.kernels), (NETWORK, FULL.networks)):
        rows = np.array(
            [
                _totals(trial.graphs[0]) / trial.latencies_ms(pace)[0]
                for trial in with_clean_rounds(series.trials(role, most), pace)
            ]
        )
        weight = (FULL.networks / len(rows)) ** 0.5
        designs.append(rows * weight)
        targets.append(np.full(len(rows), weight))
    design, target = np.vstack(designs), np.concatenate(targets)
    columns, coefficients, _ = solve_sparse(Normal.of(design, target))
    return lambda graph: float(_totals(graph)[columns] @ coefficients)


def fit_until(connection: sqlite3.Connection, target: Target, seconds: float) -> Predictor:
    """From the samples that the workspace held that far into its sweep. The workspace is not changed."""
    with closing(sqlite3.connect(":memory:")) as copy:
        connection.backup(copy)
        copy.execute("DELETE FROM batches WHERE at_s > ?", [seconds])
        copy.execute("DELETE FROM rounds WHERE batch NOT IN (SELECT id FROM batches)")
        copy.execute("DELETE FROM trials WHERE error IS NULL AND id NOT IN (SELECT trial FROM rounds)")
        return fit(Series(copy, target))
