"""Fits users' arrays to a model's inputs or outputs, and runs samples on a device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from host.devices import Device
from host.models.interface import Interface, Slot
from host.system.errors import UserError
from predictor.graph import UNKNOWN, format_shape
from protocol import ITEM_BYTES, Array, Job, RuntimeOptions

Sample = dict[str, np.ndarray]  # one run's inputs or outputs, by their slots' first names

# Runs in one request: enough to hide a round trip, few enough that large outputs do not pile up.
CHUNK = 32


def by_slot(arrays: Mapping[str, np.ndarray], slots: Sequence[Slot]) -> tuple[Sample, list[str]]:
    """The arrays under their slots' names, and the names that fit no slot. `arr_0` is numpy's name for the first."""
    if len(arrays) == len(slots) == 1:
        return {slots[0].name: next(iter(arrays.values()))}, []
    known = {f"arr_{position}": slot.name for position, slot in enumerate(slots)}
    known |= {name: slot.name for slot in slots for name in slot.names}
    matched = {known[name]: array for name, array in arrays.items() if name in known}
    return matched, [name or "an array with no name" for name in arrays if name not in known]


def given_inputs(arrays: Mapping[str, np.ndarray], slots: Sequence[Slot], source: object, expects: str) -> Sample:
    """The arrays under their inputs' names, and of their types. `expects` is the next step after an error."""
    named, strangers = by_slot(arrays, slots)
    if strangers:
        raise UserError(f"{source} holds {', '.join(strangers)}, and the model has no such input", expects)
    given = {}
    for slot in (slot for slot in slots if slot.name in named):
        array = named[slot.name]
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UserError(f"{source} has NaN or infinite values for {slot.names[-1]}", "Leave those samples out.")
        if (typed := _typed(array, slot)) is None:
            raise _misfit(array, slot, source, expects)
        given[slot.name] = typed
    return given


def fit_inputs(arrays: Mapping[str, np.ndarray], slots: Sequence[Slot], source: object) -> list[Sample]:
    """An array holds one sample, or several along its first axis. Floats for a quantised input are quantised."""
    expects = f"The model takes {', '.join(map(str, slots))}, with several samples along the first axis."
    named, columns = given_inputs(arrays, slots, source, expects), {}
    for slot in slots:
        if slot.name not in named:
            raise UserError(f"{source} has no array for the input {slot.names[-1]}", expects)
        if (stack := stacked(named[slot.name], slot)) is None:
            raise _misfit(by_slot(arrays, slots)[0][slot.name], slot, source, expects)
        columns[slot.name] = stack
    if len(counts := {len(column) for column in columns.values()}) > 1:
        raise UserError(f"{source} has {min(counts)} samples of one input and {max(counts)} of another", expects)
    return [dict(zip(columns, map(np.asarray, row))) for row in zip(*columns.values())]


def _misfit(array: np.ndarray, slot: Slot, source: object, expects: str) -> UserError:
    return UserError(f"{source} has {format_shape(array.shape)} {array.dtype} for {slot.names[-1]}", expects)


def stacked(array: np.ndarray, slot: Slot) -> np.ndarray | None:
    """With a first axis of samples and the slot's shape after it, or None if the array cannot be read so."""
    readings = [array[None], array, *([array[:, None], array[None, None]] if array.ndim else [])]
    for reading in readings:
        shape = reading.shape[1:]
        if len(shape) == len(slot.shape) and all(wanted in (size, UNKNOWN) for size, wanted in zip(shape, slot.shape)):
            return reading if len(reading) else None
    return None


def _typed(array: np.ndarray, slot: Slot) -> np.ndarray | None:
    """Integers never stand for floats: whether pixels are to be scaled, and how, only the user knows."""
    if slot.dtype not in ITEM_BYTES:
        return array if slot.dtype == "string" and array.dtype.kind in "SU" else None
    array, wanted = slot.quantized(array), np.dtype(slot.dtype)
    if array.dtype.kind == wanted.kind == "f" or array.dtype == wanted:
        return array.astype(wanted, copy=False)
    if array.dtype.kind in "iu" and wanted.kind in "iu" and np.array_equal(array.astype(wanted), array):
        return array.astype(wanted)
    return None


def to_array(array: np.ndarray) -> Array:
    if array.dtype.kind in "SU":
        texts = (item.encode(errors="replace") if isinstance(item, str) else item for item in array.ravel().tolist())
        return Array("string", array.shape, b"".join(text.replace(b"\0", b" ") + b"\0" for text in texts))
    return Array(array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes())


def with_inputs(job: Job, sample: Sample) -> Job:
    return replace(job, inputs={name: to_array(values) for name, values in sample.items()})


def run_samples(device: Device, options: RuntimeOptions, job: Job, samples: Sequence[Sample]) -> Iterator[Sample]:
    """Each sample's numeric outputs, as the runtime gives them. Raises UserError if the model does not run."""
    once = replace(job, want_outputs=True, min_runs=0, max_runs=0, warmup_runs=0, timeout_s=600)
    for start in range(0, len(samples), CHUNK):
        jobs = [replace(with_inputs(once, sample), id=i) for i, sample in enumerate(samples[start : start + CHUNK])]
        for result in device.run(options, jobs, wait_for_cool=False):
            if result.error:
                raise UserError(f"it does not run on {device.spec}: {result.error}")
            yield {
                name: np.frombuffer(array.data, array.dtype).reshape(array.shape)
                for name, array in result.outputs.items()
                if array.dtype != "string" and isinstance(array.data, bytes)
            }


def real_outputs(interface: Interface, outputs: Sample) -> Sample:
    """Dequantised, and under the slots' first names."""
    slots = [interface.output(name, values) for name, values in outputs.items()]
    return {slot.name: slot.dequantized(values) for slot, values in zip(slots, outputs.values())}
