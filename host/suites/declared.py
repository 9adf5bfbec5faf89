"""The inputs that a model file declares, for a target that is only predicted and so has no runtime to ask."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import tflite

from host.errors import UserError
from host.models.files import open_model
from host.models.interface import Interface, Slot, slot_of
from predictor import ModelError, read_model
from predictor.readers import Shapes
from predictor.readers.tflite_options import DTYPES
from predictor.resolve import MISFITS
from protocol import Port


def declared_interface(path: Path, shapes: Shapes, signature: str | None) -> Interface:
    """A .tflite may leave dimensions open here, for the suite's `inputs` to settle."""
    found, data = open_model(path)
    if found != "tflite":
        ports = read_model(path, shapes, signature).inputs
        slots = (Slot((name,), t.shape, t.dtype, None, t.values if t.is_known else None) for name, _, t in ports)
        return Interface(tuple(slots))
    try:
        return Interface(_tflite_inputs(tflite.Model.GetRootAs(data, 0), signature)).shaped(shapes)
    except (struct.error, *MISFITS) as error:
        raise ModelError(f"{path}: it is a damaged or incomplete .tflite file\n  Copy or export it again.") from error


def _tflite_inputs(model: Any, signature: str | None) -> tuple[Slot, ...]:
    entries = _items(model, "SignatureDefs")
    by_key = {_text(entry.SignatureKey()): entry for entry in entries}
    if signature is not None and signature not in by_key:
        raise UserError(f"the model has no signature named {signature}", f"It has: {', '.join(by_key) or 'none'}")
    entry = by_key[signature] if signature is not None else next((e for e in entries if not e.SubgraphIndex()), None)
    graph = model.Subgraphs(entry.SubgraphIndex() if entry else 0)
    aliases = {port.TensorIndex(): _text(port.Name()) for port in _items(entry, "Inputs")} if entry else {}
    return tuple(_slot(graph.Tensors(index), aliases.get(index)) for index in _items(graph, "Inputs"))


def _slot(tensor: Any, alias: str | None) -> Slot:
    names = (_text(tensor.Name()), alias) if alias else (_text(tensor.Name()),)
    shape, scales = _items(tensor, "ShapeSignature") or _items(tensor, "Shape"), tensor.Quantization()
    scale = scales.Scale(0) if scales and scales.ScaleLength() else 0.0
    return slot_of(Port(names, DTYPES[tensor.Type()], tuple(shape), scale))


def _items(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(index) for index in range(getattr(table, f"{vector}Length")())]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
