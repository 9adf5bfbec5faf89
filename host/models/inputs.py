"""Chooses what a model is fed: what the user gave and, where no time depends on the values, made-up ones."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from host.devices import Device
from host.models.deciding import deciding_inputs
from host.models.files import model_job
from host.models.interface import Slot, ask_interface
from host.models.samples import Sample, given_inputs, to_array
from host.system.errors import UserError
from predictor import ModelError, read_model
from predictor.graph import UNKNOWN, format_shape
from predictor.readers import Shapes
from predictor.resolve import is_setting
from protocol import ITEM_BYTES, Job, RuntimeOptions, made_up_array

_MOST_VALUES, _MOST_STRINGS = 2**30, 2**24  # in one made-up input


def file_job(
    device: Device,
    options: RuntimeOptions,
    path: Path,
    shapes: Shapes = None,
    signature: str | None = None,
    arrays: Mapping[str, np.ndarray] | None = None,
) -> Job:
    """The model with one value for each input that the runtime says it has. An array's shape is its input's."""
    job = model_job(device, options, path, signature)
    try:
        declared = ask_interface(device, options, job)
        if declared is None:
            if shapes or arrays:
                raise UserError(
                    f"the runtime {options.runtime} chooses its own inputs", "Leave out --shape and --input."
                )
            return job
        shapes = declared.by_input(path, shapes, is_all=not arrays)
        slots = declared.shaped(shapes).inputs
        given = given_inputs(arrays or {}, slots, "--input", f"The model takes {', '.join(map(str, slots))}.")
        slots = tuple(_fitted(slot, given[slot.name], shapes) if slot.name in given else slot for slot in slots)
        slots = ready_to_make_up(slots, path, signature)
    except (UserError, ModelError) as error:
        raise UserError(f"{path}: {error}") from error
    inputs = {
        slot.name: made_up_array(slot.dtype, slot.shape, seed) if slot.usual is None else to_array(slot.usual)
        for seed, slot in enumerate(slots)
    }
    return replace(job, inputs=inputs)


def shapes_of(job: Job) -> dict[str, tuple[int, ...]]:
    """The shapes of a job's inputs, as a reader takes them: a whole number's value stands in place of its shape."""
    return {
        name: (int(np.frombuffer(array.data, array.dtype).item()),)
        if is_setting(array.shape, array.dtype) and isinstance(array.data, bytes)
        else array.shape
        for name, array in job.inputs.items()
    }


def _fitted(slot: Slot, array: np.ndarray, shapes: Shapes) -> Slot:
    """The slot with the array as its values. A batch of one may be left out, or stand around a single number."""
    if array.ndim == len(slot.shape) - 1 and slot.shape[0] == 1:
        array = array[None]
    elif not slot.shape and array.size == 1:
        array = array.reshape(())
    has_shape = any(name in (*slot.names, "") for name in shapes or ())
    agrees = array.shape == slot.shape and (slot.usual is None or slot.usual == array)
    if has_shape and not agrees:
        raise UserError(f"--shape and --input disagree about the input {slot}", "Leave out one of them.")
    if slot.shape and array.ndim != len(slot.shape):
        raise UserError(f"the input {slot} cannot be {format_shape(array.shape)}", "Save one sample of its shape.")
    return replace(slot, shape=array.shape, usual=array)


def ready_to_make_up(slots: Sequence[Slot], path: Path, signature: str | None) -> tuple[Slot, ...]:
    """Raises a UserError unless made-up values will do for each slot that has no usual ones. Some slots gain those."""
    open_slots = [slot for slot in slots if slot.usual is None]
    deciding = deciding_inputs(path, signature) if open_slots else set()
    require_shapes(open_slots)
    slots = tuple(_with_usual(slot, slots, path) if deciding & {*slot.names} else slot for slot in slots)
    if unknown := [slot for slot in slots if slot.usual is None and deciding & {*slot.names}]:
        next_step = "Save real ones with numpy.savez, under those names, and give them with --input FILE.npz"
        if all(slot.is_whole_number for slot in unknown):
            next_step += f", or as {' '.join(f'--shape {slot.names[-1]}=NUMBER' for slot in unknown)}"
        raise UserError(f"the values of {', '.join(map(str, unknown))} decide how much work it does", next_step)
    return slots


def require_shapes(slots: Sequence[Slot]) -> None:
    if unknown := [slot for slot in slots if UNKNOWN in slot.shape]:
        examples = [format_shape(tuple(224 if size == UNKNOWN else size for size in slot.shape)) for slot in unknown]
        options = (f"--shape {shlex.quote(f'{slot.names[-1]}={shape}')}" for slot, shape in zip(unknown, examples))
        raise UserError(
            f"it has unknown dimensions in {', '.join(map(str, unknown))}",
            f"Give real inputs with --input FILE.npz, or the shapes, for example: {' '.join(options)}",
        )
    for slot in slots:
        if slot.dtype not in (*ITEM_BYTES, "string"):
            raise UserError(f"the input {slot} is of a type that lathost cannot feed", "Export it with plain tensors.")
        if prod(slot.shape) > (most := _MOST_STRINGS if slot.dtype == "string" else _MOST_VALUES):
            raise UserError(f"the input {slot} is over the limit of {most:,} made-up values", "Give a smaller shape.")


def _with_usual(slot: Slot, slots: Sequence[Slot], path: Path) -> Slot:
    """Two kinds of input have a value that goes without saying: a mask hides nothing, and a model names its rate."""
    if slot.usual is not None:
        return slot
    if "mask" in slot.names[-1].lower() and slot.dtype != "string":
        return replace(slot, usual=np.ones(slot.shape, slot.dtype))
    if prod(slot.shape) == 1:
        with suppress(ModelError):
            ports = read_model(path, {each.name: each.shape for each in slots}).inputs
            known = {port.name: port.tensor.values for port in ports if port.tensor.is_known}
            return replace(slot, usual=known.get(slot.name))
    return slot


def made_up(slots: Sequence[Slot]) -> Sample:
    """The same on every host, as numpy never changes RandomState. Wide integers are mostly indices, so they are 0."""
    random, sample = np.random.RandomState(0), {}
    for slot in slots:
        if slot.usual is not None:
            sample[slot.name] = slot.usual.copy()
        elif slot.dtype.startswith("float"):
            sample[slot.name] = random.uniform(0, 1, slot.shape).astype(slot.dtype)
        elif slot.dtype in ("int8", "uint8", "int16"):
            bounds = np.iinfo(slot.dtype)
            sample[slot.name] = random.randint(bounds.min, bounds.max + 1, slot.shape, np.int32).astype(slot.dtype)
        elif slot.dtype == "string":
            sample[slot.name] = np.full(slot.shape, b"some text")
        else:
            sample[slot.name] = np.zeros(slot.shape, slot.dtype)
    return sample
