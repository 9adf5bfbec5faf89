"""The fitter for times of whole models: it corrects guessed parts of each time, from their sums alone.

A part is corrected by a factor, which is the product of the effects that it belongs to: its precision's, its
operator's and so on. Each effect has a log-normal prior around 1, so a part of which the times say little moves with
its kin. The guesses may come from first principles, from another device's predictor, or from kernels timed alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

Effects = Mapping[tuple, float]  # each effect's name, with the standard deviation of its logarithm

_STEPS = 14
_STEP_LENGTHS = (1, 0.5, 0.2, 0.05)  # tried in turn, until one improves the fit
_FOLDS = 10
# The noise that a row is taken to have until the rows say otherwise, and how many rows that belief is worth.
_NOISE, _NOISE_ROWS = 0.05, 1.0
# Noise is Student's t with this many degrees of freedom: a phone now and then times a model on the wrong core.
_TAILS = 2.0
_LARGEST_LOG = 20


class Guesses(NamedTuple):
    """One group of parts, such as those of a family."""

    ms: np.ndarray  # a row for each model and a column for each part
    effects: Sequence[Effects]  # for each part
    # Whether the parts are changes in either direction. Their factors are then sums of effects, with priors around 0.
    are_signed: bool = False


class _Solution(NamedTuple):
    speed: float
    factors: np.ndarray
    slopes: np.ndarray  # of each row by each effect, over the row's noise
    gain: np.ndarray  # how far a change in each row moves each effect


class WholeModelFit:
    def __init__(self, groups: Mapping[str, Guesses], measured_ms: Sequence[float]) -> None:
        self.measured_ms = np.array(measured_ms)
        self._parts_ms = np.hstack([group.ms for group in groups.values()])
        self._group_of = np.array([name for name, group in groups.items() for _ in group.effects])
        self._is_signed = np.array([group.are_signed for group in groups.values() for _ in group.effects])
        # Each part has a few of the many effects, so these three arrays list the pairs, sorted by effect.
        members: dict[tuple, list[tuple[int, float]]] = {}
        for part, effects in enumerate(each for group in groups.values() for each in group.effects):
            for name, deviation in (effects if self._is_signed[part] else {("speed",): 1.0, **effects}).items():
                members.setdefault(name, []).append((part, deviation))
        pairs = [(effect, *member) for effect, listed in enumerate(members.values()) for member in listed]
        self._effect, self._part, self._deviation = map(np.array, zip(*pairs))
        self._firsts = np.flatnonzero(np.diff(self._effect, prepend=-1))
        self._solution = self._solve(np.arange(len(measured_ms)))
        self.speed = self._solution.speed  # measured over guessed time, for a typical model

    def factors(self, group: str) -> np.ndarray:
        return self._solution.factors[self._group_of == group]

    def shares(self, group: str) -> np.ndarray:
        """The group's share of each model's fitted time."""
        return self._parts_ms[:, self._group_of == group] @ self.factors(group) / self._fitted_ms

    @cached_property
    def _fitted_ms(self) -> np.ndarray:
        return self._parts_ms @ self._solution.factors

    @property
    def misfit(self) -> float:
        """The mean size of its log errors on the models that it was fitted to."""
        return float(np.abs(np.log(np.maximum(self._fitted_ms, 1e-300) / self.measured_ms)).mean())

    @cached_property
    def held_out(self) -> list[tuple[float, float]]:
        """Each row's measured time, and that of a fit which did not see the row. Empty for a single row."""
        rows = np.arange(len(self.measured_ms) if len(self.measured_ms) > 1 else 0)
        predicted = np.zeros(len(rows))
        for fold in range(min(_FOLDS, len(rows))):
            unseen = rows % _FOLDS == fold
            predicted[unseen] = self._parts_ms[unseen] @ self._solve(rows[~unseen]).factors
        return list(zip(self.measured_ms.tolist(), predicted.tolist()))

    def doubt(self, group: str, typical_ms: np.ndarray) -> float:
        """The relative standard error of a corrected time whose guessed parts, all in this group, are these.

        For a signed part, it is the standard error of its factor.
        """
        corrected = np.zeros((1, len(self._group_of)))
        own = self._group_of == group
        corrected[0, own] = typical_ms * np.where(self._is_signed[own], 1, self.factors(group))
        (slopes,) = self._by_effect(corrected / max(corrected.sum(), 1e-300))
        explained = (slopes @ self._solution.gain) @ (self._solution.slopes @ slopes)
        return float(np.sqrt(max(slopes @ slopes - explained, 0)))

    def _by_effect(self, by_part: np.ndarray) -> np.ndarray:
        """Turns slopes by each part's log factor into slopes by each effect."""
        return np.add.reduceat(by_part[:, self._part] * self._deviation, self._firsts, axis=1)

    def _solve(self, rows: np.ndarray) -> _Solution:
        """Gauss-Newton on the logarithms, which also settles the noise and which rows are outliers."""
        parts, target = self._parts_ms[rows], np.log(self.measured_ms[rows])
        speed = float(np.median(target - np.log(parts @ ~self._is_signed)))
        effects, weights, variance = np.zeros(len(self._firsts)), np.ones(len(rows)), (3 * _NOISE) ** 2

        def factors_of(effects: np.ndarray) -> np.ndarray:
            sums = np.bincount(self._part, self._deviation * effects[self._effect]).clip(-_LARGEST_LOG, _LARGEST_LOG)
            return np.where(self._is_signed, sums, np.exp(speed + sums))

        def misses(effects: np.ndarray) -> np.ndarray:
            return target - np.log(np.maximum(parts @ factors_of(effects), 1e-300))

        def badness(effects: np.ndarray) -> float:
            return float(weights @ misses(effects) ** 2 / variance + effects @ effects)

        for _ in range(_STEPS):
            factors, trust = factors_of(effects), np.sqrt(weights / variance)
            slopes = self._by_effect(
                parts * np.where(self._is_signed, 1, factors) * (trust / (parts @ factors))[:, None]
            )
            gain = _gain(slopes)
            move = gain @ (trust * misses(effects) + slopes @ effects) - effects
            before, tried = badness(effects), (effects + move * length for length in _STEP_LENGTHS)
            effects = next((moved for moved in tried if badness(moved) < before), effects)

            leverage, squares = np.einsum("ij,ji->i", slopes, gain), misses(effects) ** 2
            variance = (weights @ squares + _NOISE_ROWS * _NOISE**2) / (len(rows) - leverage.sum() + _NOISE_ROWS)
            weights = (_TAILS + 1) / (_TAILS + (squares + leverage / trust**2) / variance)
        return _Solution(math.exp(speed), factors_of(effects), slopes, gain)


def _gain(slopes: np.ndarray) -> np.ndarray:
    """The same matrix either way, through whichever system is smaller."""
    rows, effects = slopes.shape
    if rows < effects:
        return slopes.T @ np.linalg.inv(slopes @ slopes.T + np.eye(rows))
    return np.linalg.inv(slopes.T @ slopes + np.eye(effects)) @ slopes.T
