"""Least squares with few, non-negative coefficients, from the normal equations alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# A term must remove this many times the remaining variance. With some hundred candidates, less lets in noise.
_SIGNIFICANT = 6.0
# No timing is more exact than this, however well a few samples happen to fit.
NOISE_FLOOR = 0.008
_MOST_TERMS = 12


class Normal(NamedTuple):
    """The normal equations of `design @ x = target`."""

    gram: np.ndarray
    moment: np.ndarray
    energy: float
    rows: int

    @classmethod
    def of(cls, design: np.ndarray, target: np.ndarray) -> Normal:
        return cls(design.T @ design, target @ design, float(target @ target), len(target))


class Solution(NamedTuple):
    columns: list[int]
    coefficients: np.ndarray
    squared_error: float


def solve_sparse(normal: Normal) -> Solution:
    """Adds the column that helps most, drops any that turned negative or useless, and repeats."""
    scale = np.sqrt(np.maximum(normal.gram.diagonal(), 1e-300))
    moment = normal.moment / scale
    allowed = normal.gram.diagonal() > 0
    active: list[int] = []
    x, inverse, rows, error = np.zeros(0), np.zeros((0, 0)), np.zeros((0, len(scale))), normal.energy
    for _ in range(3 * _MOST_TERMS):
        slope, novelty = moment - x @ rows, 1 - np.einsum("ij,ij->j", rows, inverse @ rows)
        gains = np.where(allowed & (slope > 0) & (novelty > 1e-7), slope * slope / np.maximum(novelty, 1e-7), 0)
        best = int(gains.argmax())
        spare = normal.rows - len(active) - 1
        threshold = _SIGNIFICANT * max((error - gains[best]) / max(spare, 1), NOISE_FLOOR**2)
        if gains[best] <= 0 or (active and (gains[best] < threshold or spare < 2 or len(active) == _MOST_TERMS)):
            break
        trial = [*active, best]
        while True:
            trial_rows = normal.gram[trial] / scale / scale[trial, None]
            trial_inverse = np.linalg.inv(trial_rows[:, trial])
            trial_x = trial_inverse @ moment[trial]
            worth = trial_x * np.abs(trial_x) / trial_inverse.diagonal()
            weakest = int(worth.argmin())
            if len(trial) == 1 or worth[weakest] > threshold / 2:
                break
            del trial[weakest]
        trial_error = normal.energy - float(trial_x @ moment[trial])
        if trial_error < error and trial_x.min() > 0:
            active, x, inverse, rows, error = trial, trial_x, trial_inverse, trial_rows, trial_error
        else:
            allowed[best] = False
    return Solution(active, x / scale[active], max(error, 0.0))
