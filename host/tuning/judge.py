"""Splits the user's samples three ways, and says how far a quantised model strays from the original on some."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from host.devices import Device
from host.models.arrays import read_arrays
from host.models.interface import Slot
from host.models.samples import CHUNK, Sample, fit_inputs, run_samples
from host.scoring.outputs import compare
from host.system.errors import UserError
from predictor.graph import format_shape
from protocol import Job, RuntimeOptions

LABEL_NAMES = ("labels", "label", "y", "targets")
# With fewer, the held-out half says nothing about its own scatter.
FEWEST_SAMPLES = 16
# More take longer and change little. Labels need more, as one sample says far less about top-1 than about outputs.
_MOST = {False: (100, 64, 500), True: (100, 500, 2000)}
# On a slow device, or with large outputs, a judge stops at the samples that the original got through in this time
# and memory. Fewer samples widen the margin below, so the budget holds all the same.
_PASS_S, _HELD_BYTES = {False: 3.0, True: 15.0}, 128 << 20
# Standard errors between a measured error and its budget. New samples scatter as much again, hence more than two.
_MARGIN = 3.0


@dataclass(frozen=True)
class Data:
    samples: Sequence[Sample]
    labels: np.ndarray | None

    def part(self, indices: Sequence[int]) -> Data:
        return Data([self.samples[i] for i in indices], None if self.labels is None else self.labels[list(indices)])


class Split(NamedTuple):
    calibration: Data
    search: Data
    held_out: Data


def load_data(path: Path, slots: Sequence[Slot]) -> Split:
    """A quarter calibrates, a quarter guides the search, and the rest judges its result."""
    arrays = read_arrays(path)
    taken = {name for slot in slots for name in slot.names}
    named = [name for name in arrays if name.lower() in LABEL_NAMES and name not in taken and len(arrays) > 1]
    labels = arrays.pop(named[0]) if named else None
    samples = fit_inputs(arrays, slots, path)
    if len(samples) < FEWEST_SAMPLES:
        raise UserError(
            f"{path} holds {len(samples)} sample{'s' * (len(samples) != 1)}, and tuning needs {FEWEST_SAMPLES}",
            "Stack them along the first axis; a few hundred real ones are best.",
        )
    data = Data(samples, None if labels is None else _classes(labels, len(samples), f"{named[0]} in {path}"))
    order, quarter = np.random.RandomState(0).permutation(len(samples)).tolist(), len(samples) // 4
    most = _MOST[labels is not None]
    first, second = min(quarter, most[0]), min(quarter, most[0]) + min(quarter, most[1])
    return Split(data.part(order[:first]), data.part(order[first:second]), data.part(order[second:][: most[2]]))


def _classes(labels: np.ndarray, count: int, source: str) -> np.ndarray:
    """Class numbers, from those or from one-hot rows."""
    if labels.dtype.kind in "biuf" and labels.shape[:1] == (count,) and labels.size:
        rows = labels.reshape(count, -1).astype(float)
        if rows.shape[1] == 1 and np.isfinite(rows).all() and (rows == np.abs(np.rint(rows))).all():
            return rows[:, 0].astype(int)
        if np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
            return rows.argmax(1)
    found = f"{format_shape(labels.shape)} {labels.dtype}"
    raise UserError(
        f"{source} ({found}) is not a class number for each of {count} samples", "Mend it, or leave it out."
    )


class Error(NamedTuple):
    output: float  # the mean relative error of the outputs
    value: float  # what the budget is about: that or, with labels, the loss in top-1 accuracy
    bound: float  # the most that `value` is likely to be on other samples


class Judge:
    """Compares models with the original, both on one device."""

    def __init__(self, device: Device, options: RuntimeOptions, original: bytes, data: Data) -> None:
        self._device, self._options, self.data = device, options, data
        self._expected: list[Sample] = []
        deadline, held_bytes = time.monotonic() + _PASS_S[data.labels is not None], 0
        for outputs in self._outputs(original, len(data.samples)):
            self._expected.append(outputs)
            held_bytes += sum(values.nbytes for values in outputs.values())
            if len(self._expected) % CHUNK == 0 and (time.monotonic() > deadline or held_bytes > _HELD_BYTES):
                break
        self.data = data.part(range(len(self._expected)))
        if not self._expected[0]:
            raise UserError("the model gives no numbers to compare")
        compare(self._expected, self._expected)  # an original that gives NaN is no yardstick
        self._right = None if data.labels is None else self._hits(self._expected)

    @property
    def accuracy(self) -> float | None:
        """The original's top-1, if there are labels."""
        return None if self._right is None else float(self._right.mean())

    def _outputs(self, model: bytes, count: int) -> Iterator[Sample]:
        """By position, since quantising renames outputs."""
        results = run_samples(self._device, self._options, Job(0, (model,)), self.data.samples[:count])
        return ({str(position): values for position, values in enumerate(each.values())} for each in results)

    def _hits(self, outputs: Sequence[Sample]) -> np.ndarray:
        assert self.data.labels is not None
        scores = outputs[0]["0"]
        if scores.shape[-1:] != (scores.size,) or scores.size <= max(self.data.labels.max(), 1):
            raise UserError(
                f"the labels go up to {self.data.labels.max()}, and the first output is {format_shape(scores.shape)}",
                "Labels are positions in one row of scores. Mend them, or leave them out to judge by output error.",
            )
        return np.array([each["0"].argmax() == label for each, label in zip(outputs, self.data.labels)], float)

    def error(self, model: bytes, count: int | None = None) -> Error:
        """On the first `count` samples, or all. Raises UserError if the model does not run or gives NaN."""
        outputs = list(self._outputs(model, count or len(self._expected)))
        found = compare(outputs, self._expected)
        root = np.sqrt(max(len(outputs) - 1, 1))
        if self._right is not None:
            losses = self._right[: len(outputs)] - self._hits(outputs)
            return Error(found.error, float(losses.mean()), float(losses.mean() + _MARGIN * losses.std() / root))
        # The standard error of a ratio of sums, for each output.
        residuals = (found.difference - found.errors * found.magnitude) / np.maximum(found.magnitude.mean(0), 1e-30)
        return Error(found.error, found.error, float((found.errors + _MARGIN * residuals.std(0) / root).max()))
