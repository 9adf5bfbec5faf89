"""A model's inputs and outputs as users' data meets them: their names, shapes, types and scales."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from host.errors import UserError
from predictor import ModelError, read_model
from predictor.graph import UNKNOWN, Quantization, Shape, format_shape
from predictor.readers import Shapes, model_bytes, model_format
from predictor.readers.tflite_options import DTYPES
from predictor.resolve import MISFITS


@dataclass(frozen=True)
class Slot:
    names: tuple[str, ...]  # the tensor's own, then any that a signature gives it
    shape: Shape
    dtype: str
    quantization: Quantization | None = None
    usual: np.ndarray | None = field(default=None, compare=False)  # for a setting, such as a sample rate

    @property
    def name(self) -> str:
        return self.names[0]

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
    format: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]  # listed for .tflite only: other formats dequantise inside the model

    def output(self, name: str, values: np.ndarray) -> Slot:
        """The slot of an output as an agent returned it."""
        declared = next((slot for slot in self.outputs if name in slot.names), Slot((name,), (), ""))
        return replace(declared, shape=values.shape, dtype=values.dtype.name)


def read_interface(path: Path, shapes: Shapes = None, signature: str | None = None) -> Interface:
    """It is read even from a .tflite whose inside lathost cannot follow, since a runtime may."""
    data = model_bytes(path)
    try:
        found = model_format(data)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    if found != "tflite":
        ports = read_model(path, shapes, signature).inputs
        slots = (Slot((name,), t.shape, t.dtype, None, t.values if t.is_known else None) for name, _, t in ports)
        return Interface(found, tuple(slots), ())
    try:
        inputs, outputs = _tflite_slots(tflite.Model.GetRootAs(data, 0), signature)
    except (struct.error, *MISFITS) as error:
        raise ModelError(f"{path}: it is a damaged or incomplete .tflite file\n  Copy or export it again.") from error
    for name, shape in (shapes or {}).items():
        named = [slot for slot in inputs if name in slot.names or (not name and len(inputs) == 1)]
        if not named:
            cause = f"has no input named {name}" if name else "has several inputs, so a shape needs a name"
            raise UserError(f"{path} {cause}", f"It takes: {', '.join(map(str, inputs))}")
        inputs = tuple(replace(slot, shape=tuple(shape)) if slot in named else slot for slot in inputs)
    return Interface(found, inputs, outputs)


def _tflite_slots(model: Any, signature: str | None) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    entries = [model.SignatureDefs(i) for i in range(model.SignatureDefsLength())]
    by_key = {_text(entry.SignatureKey()): entry for entry in entries}
    if signature is not None and signature not in by_key:
        raise UserError(f"the model has no signature named {signature}", f"It has: {', '.join(by_key) or 'none'}")
    entry = by_key[signature] if signature is not None else next((e for e in entries if not e.SubgraphIndex()), None)
    graph = model.Subgraphs(entry.SubgraphIndex() if entry else 0)

    def slots(side: str) -> tuple[Slot, ...]:
        aliases = {port.TensorIndex(): _text(port.Name()) for port in _items(entry, side)} if entry else {}
        return tuple(_slot(graph.Tensors(index), aliases.get(index)) for index in _items(graph, side))

    return slots("Inputs"), slots("Outputs")


def _slot(tensor: Any, alias: str | None) -> Slot:
    shape = _items(tensor, "ShapeSignature") or _items(tensor, "Shape")
    dtype, scales, quantization = DTYPES[tensor.Type()], tensor.Quantization(), None
    if "int" in dtype and scales is not None and scales.ScaleLength() and scales.Scale(0):
        quantization = Quantization(scales.Scale(0), scales.ZeroPoint(0) if scales.ZeroPointLength() else 0)
    names = (_text(tensor.Name()), alias) if alias else (_text(tensor.Name()),)
    return Slot(names, (1, *shape[1:]) if shape[:1] == [UNKNOWN] else tuple(shape), dtype, quantization)


def _items(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(index) for index in range(getattr(table, f"{vector}Length")())]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
