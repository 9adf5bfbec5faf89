"""Corrects guessed parts of a time by positive factors, from measurements of their sums alone.

A part's factor is the product of the effects that it belongs to: its precision's, its operator's and so on. Each
effect has a log-normal prior around 1, so a part of which the measurements say little moves with its kin.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Effects = Mapping[tuple, float]  # each effect's name, with the standard deviation of its logarithm

_STEPS = 14
_FOLDS = 10
# The noise that a row is taken to have until the rows say otherwise, and how many rows that belief is worth.
_NOISE, _NOISE_ROWS = 0.05, 1.0
# Noise is Student's t with this many degrees of freedom: a phone now and then times a model on the wrong core.
_TAILS = 2.0


class Solved(NamedTuple):
    factors: np.ndarray
    seen: np.ndarray  # each row's slopes by the effects, over its noise
    gain: np.ndarray  # how far a change in each row moves each effect


class Factors:
    def __init__(self, parts_ms: np.ndarray, measured_ms: np.ndarray, effects: Sequence[Effects]) -> None:
        """`parts_ms` has a row for each measurement and a column for each entry of `effects`."""
        self.parts_ms, self.measured_ms = parts_ms, measured_ms
        position = {name: i for i, name in enumerate(dict.fromkeys(name for each in effects for name in each))}
        self._loadings = np.zeros((len(effects), 1 + len(position)))
        self._loadings[:, 0] = 1.0  # the device's speed
        for part, each in enumerate(effects):
            self._loadings[part, [1 + position[name] for name in each]] = list(each.values())
        self._solved = self._solve(np.arange(len(measured_ms)))
        self.values = self._solved.factors

    def _solve(self, rows: np.ndarray) -> Solved:
        """Gauss-Newton on the logarithms, which also settles the noise and which rows are outliers."""
        parts, target = self.parts_ms[rows], np.log(self.measured_ms[rows])
        speed = float(np.median(target - np.log(parts.sum(1))))
        effects, weights, variance = np.zeros(self._loadings.shape[1]), np.ones(len(rows)), (3 * _NOISE) ** 2

        def factors_of(effects: np.ndarray) -> np.ndarray:
            return np.exp(speed + np.clip(self._loadings @ effects, -20, 20))

        def badness(effects: np.ndarray) -> float:
            return float(weights @ (target - np.log(parts @ factors_of(effects))) ** 2 / variance + effects @ effects)

        for _ in range(_STEPS):
            factors, trust = factors_of(effects), np.sqrt(weights / variance)
            total = parts @ factors
            seen = (parts * factors * (trust / total)[:, None]) @ self._loadings
            gain = _gain(seen)
            move, before = gain @ (trust * (target - np.log(total)) + seen @ effects) - effects, badness(effects)
            effects = next(
                (effects + move * s for s in (1, 0.5, 0.2, 0.05) if badness(effects + move * s) < before), effects
            )
            leverage = np.einsum("ij,ji->i", seen, gain)
            squares = (target - np.log(parts @ factors_of(effects))) ** 2
            expected = squares + leverage / trust**2
            variance = (weights @ squares + _NOISE_ROWS * _NOISE**2) / (len(rows) - leverage.sum() + _NOISE_ROWS)
            weights = (_TAILS + 1) / (_TAILS + expected / variance)
        return Solved(factors_of(effects), seen, gain)

    def held_out_ms(self) -> np.ndarray:
        """Each row as predicted by a fit that did not see it. Empty for a single row."""
        rows = np.arange(len(self.measured_ms) if len(self.measured_ms) > 1 else 0)
        predicted = np.zeros(len(rows))
        for fold in range(min(_FOLDS, len(rows))):
            unseen = rows % _FOLDS == fold
            predicted[unseen] = self.parts_ms[unseen] @ self._solve(rows[~unseen]).factors
        return predicted

    def doubt(self, parts_ms: np.ndarray) -> np.ndarray:
        """The relative standard error of each row's corrected sum."""
        corrected = parts_ms * self.values
        slopes = corrected / np.maximum(corrected.sum(1, keepdims=True), 1e-300) @ self._loadings
        known = np.einsum("ij,ij->i", slopes @ self._solved.gain, slopes @ self._solved.seen.T)
        return np.sqrt(np.maximum((slopes**2).sum(1) - known, 0))


def _gain(seen: np.ndarray) -> np.ndarray:
    """The same matrix either way, through whichever system is smaller."""
    rows, effects = seen.shape
    if rows < effects:
        return seen.T @ np.linalg.inv(seen @ seen.T + np.eye(rows))
    return np.linalg.inv(seen.T @ seen + np.eye(effects)) @ seen.T
