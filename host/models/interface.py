"""A model's inputs and outputs as users' data meets them: their names, shapes, types and scales."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from host.devices import Device
from host.system.errors import UserError
from predictor.graph import UNKNOWN, Quantization, Shape, format_shape
from predictor.readers import Shapes, input_shapes
from predictor.resolve import is_setting
from protocol import Job, Port, RuntimeOptions


@dataclass(frozen=True)
class Slot:
    names: tuple[str, ...]  # the tensor's own, then any that a signature gives it
    shape: Shape
    dtype: str
    quantization: Quantization | None = None
    usual: np.ndarray | None = field(default=None, compare=False)  # values that are not to be made up

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_whole_number(self) -> bool:
        return is_setting(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.names[-1]} ({format_shape(self.shape)} {self.dtype})"

    def dequantized(self, values: np.ndarray) -> np.ndarray:
        if self.quantization is None or values.dtype.kind not in "iu":
            return values
        return (values.astype(np.float32) - self.quantization.zero_point) * np.float32(self.quantization.scale)

    def quantized(self, values: np.ndarray) -> np.ndarray:
        if self.quantization is None or values.dtype.kind != "f":
            return values
        bounds, steps = np.iinfo(self.dtype), np.rint(values / self.quantization.scale) + self.quantization.zero_point
        return np.clip(steps, bounds.min, bounds.max).astype(self.dtype)


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...] = ()  # only where the runtime has more to say of one than its name

    def output(self, name: str, values: np.ndarray) -> Slot:
        """The slot of an output as an agent returned it."""
        declared = next((slot for slot in self.outputs if name in slot.names), Slot((name,), (), ""))
        return replace(declared, shape=values.shape, dtype=values.dtype.name)

    def by_input(self, path: Path, shapes: Shapes, is_all: bool = False) -> Shapes:
        """The shapes with any named dimensions turned into those of inputs. `is_all` if no arrays will tell more."""
        known = {"", *(name for slot in self.inputs for name in slot.names)}
        return input_shapes(path, shapes) if is_all or not known.issuperset(shapes or ()) else shapes

    def shaped(self, shapes: Shapes) -> Interface:
        """With the shapes that the user gave. The name "" stands for a model's only input."""
        inputs = list(self.inputs)
        for name, shape in (shapes or {}).items():
            named = [index for index, slot in enumerate(inputs) if name in slot.names]
            if not named and (name or len(inputs) != 1):
                cause = f"it has no input named {name}" if name else "it has several inputs, so the shape needs a name"
                raise UserError(cause, f"It takes: {', '.join(map(str, inputs))}")
            for index in named or [0]:
                inputs[index] = _shaped(inputs[index], tuple(shape))
        return replace(self, inputs=tuple(inputs))


def _shaped(slot: Slot, shape: Shape) -> Slot:
    if slot.is_whole_number and len(shape) == 1:  # it has no shape to give, so one size stands for its value
        return replace(slot, usual=np.full(slot.shape, shape[0], slot.dtype))
    # A runtime lists an input of unknown rank as a scalar.
    if slot.shape and len(shape) != len(slot.shape):
        raise UserError(f"the input {slot} cannot be {format_shape(shape)}", f"Give {len(slot.shape)} dimensions.")
    return replace(slot, shape=shape)


def ask_interface(device: Device, options: RuntimeOptions, job: Job) -> Interface | None:
    """Has the runtime load the job's model. None from a runtime that chooses its own inputs."""
    (result,) = device.run(options, [replace(job, ports_only=True)], wait_for_cool=False)
    if result.error:
        raise UserError(f"it does not run on {device.spec}: {result.error}")
    if result.ports is None:
        return None
    return Interface(tuple(map(slot_of, result.ports.inputs)), tuple(map(slot_of, result.ports.outputs)))


def slot_of(port: Port) -> Slot:
    """An open batch is 1."""
    quantization = Quantization(port.scale, port.zero_point) if port.scale and "int" in port.dtype else None
    shape = (1, *port.shape[1:]) if port.shape[:1] == (UNKNOWN,) else port.shape
    return Slot(port.names, shape, port.dtype, quantization)
