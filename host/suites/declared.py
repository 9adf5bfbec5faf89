"""The inputs that a model file declares, for a target that is only predicted and so has no runtime to ask."""

from __future__ import annotations

from pathlib import Path

from host.models.files import FILE_FORMATS, open_model
from host.models.interface import Interface, Slot, slot_of
from predictor import ModelError, read_model
from predictor.graph import Tensor
from predictor.readers import Shapes
from protocol import Port


def declared_interface(path: Path, shapes: Shapes, signature: str | None) -> Interface:
    """A .tflite may leave dimensions open here, for the suite's `inputs` to settle."""
    found, data = open_model(path)
    unresolved = FILE_FORMATS[found].unresolved if found in FILE_FORMATS else None
    if unresolved is None:
        ports = read_model(path, shapes, signature).inputs
        slots = (Slot((name,), t.shape, t.dtype, None, t.values if t.is_known else None) for name, _, t in ports)
        return Interface(tuple(slots))
    try:
        graph, aliases = unresolved(data, signature)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    inputs = tuple(_slot(name, aliases.get(value), tensor) for name, value, tensor in graph.inputs)
    return Interface(inputs).shaped(shapes)


def _slot(name: str, alias: str | None, tensor: Tensor) -> Slot:
    scale, zero_point, *_ = tensor.quantization or (0.0, 0)
    return slot_of(Port((name, alias) if alias else (name,), tensor.dtype, tensor.shape, scale, zero_point))
