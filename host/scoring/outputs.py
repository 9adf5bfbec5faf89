"""How far a model's outputs are from the right ones. `lathost check` and `lathost tune` both judge by this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from host.system.errors import UserError
from predictor.graph import format_shape

DEFAULT_MAX_ERROR = 0.005


def format_share(share: float) -> str:
    return (
        f"{100 * share:.0f}%" if share >= 0.995 else f"{float(f'{100 * share:.3g}'):.6f}".rstrip("0").rstrip(".") + "%"
    )


@dataclass(frozen=True)
class Comparison:
    """Each array has a row for each sample and a column for each output. The worst output sets each figure."""

    difference: np.ndarray  # the sum of |actual - expected|
    magnitude: np.ndarray  # the sum of |expected|
    cosines: np.ndarray
    agreements: np.ndarray  # the share of rows whose largest value is in the expected place

    @property
    def errors(self) -> np.ndarray:
        """Each output's mean absolute difference over its mean absolute value, so that values near 0 do not rule."""
        difference, magnitude = self.difference.sum(0), self.magnitude.sum(0)
        return np.divide(difference, magnitude, out=(difference > 0).astype(float), where=magnitude > 0)

    @property
    def error(self) -> float:
        return float(self.errors.max())

    @property
    def cosine(self) -> float:
        return float(self.cosines.mean(0).min())

    @property
    def top1(self) -> float:
        return float(self.agreements.mean(0).min())


def compare(actual: Iterable[Mapping[str, np.ndarray]], expected: Iterable[Mapping[str, np.ndarray]]) -> Comparison:
    """Over the outputs that `expected` names. Raises UserError for NaN or a wrong shape."""
    rows = [[_pair(name, got[name], wanted[name]) for name in wanted] for got, wanted in zip(actual, expected)]
    return Comparison(*np.moveaxis(np.array(rows), 2, 0))


def require_numbers(name: str, values: np.ndarray) -> None:
    if np.isnan(values).any():
        raise UserError(f"the output {name} holds NaN")


def _pair(name: str, actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, float, float]:
    if actual.shape != expected.shape:
        raise UserError(f"the output {name} is {format_shape(actual.shape)}, not {format_shape(expected.shape)}")
    if np.iscomplexobj(actual) or np.iscomplexobj(expected):
        actual, expected = (np.stack([values.real, values.imag]) for values in (actual, expected))
    # Outputs can be megabytes, so float32 stays as it is and only the sums are wider.
    kind = np.result_type(actual, expected, np.float32)
    got, wanted = (np.atleast_1d(values).astype(kind, copy=False) for values in (actual, expected))
    if not got.size:
        return 0.0, 0.0, 1.0, 1.0
    # A quantised output often has two equal largest values, and either will do.
    chosen, largest = (np.take_along_axis(wanted, each.argmax(-1)[..., None], -1) for each in (got, wanted))
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not finite.all():
        require_numbers(name, got)
        require_numbers(f"expected for {name}", wanted)
        if not np.array_equal(got[~finite], wanted[~finite]):
            raise UserError(f"the output {name} differs by an infinite value")
        got, wanted = got[finite], wanted[finite]

    def dot(one: np.ndarray, other: np.ndarray) -> float:
        return float(np.einsum("i,i", one.ravel(), other.ravel(), dtype=float))

    lengths = (dot(got, got) * dot(wanted, wanted)) ** 0.5
    cosine = dot(got, wanted) / lengths if lengths else float(np.array_equal(got, wanted))
    sums = (float(np.abs(values).sum(dtype=float)) for values in (got - wanted, wanted))
    return next(sums), next(sums), cosine, float(np.mean(chosen == largest))


@dataclass(frozen=True)
class Limits:
    """With none of them given, the error is held to its default."""

    max_error: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None

    def broken_by(self, found: Comparison) -> list[str]:
        most = DEFAULT_MAX_ERROR if self == Limits() else self.max_error
        broken = []
        if most is not None and found.error > most:
            broken.append(f"mean relative error {format_share(found.error)}, over the limit of {format_share(most)}")
        if self.min_cosine is not None and round(found.cosine, 9) < self.min_cosine:
            broken.append(f"cosine similarity {found.cosine:.5f}, under the limit of {self.min_cosine:g}")
        if self.min_top1 is not None and round(found.top1, 9) < round(self.min_top1, 9):
            broken.append(f"top-1 agreement {found.top1:.1%}, under the limit of {format_share(self.min_top1)}")
        return broken
