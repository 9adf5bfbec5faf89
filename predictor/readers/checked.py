"""The draft that a reader fills from a file: it refuses impossible nodes, and works out constant ones at once."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import numpy as np

from ..building import Operands, Value, fixed
from ..errors import ModelError
from ..graph import NO_ID, Constant, Operation, Tensor, constant
from ..lowering.draft import Draft
from ..operators import OPERATORS
from ..resolve import (
    MAX_STEPS,
    MISFITS,
    TOO_MANY_STEPS,
    cannot_follow,
    is_possible,
    require_possible,
    require_priceable,
)
from ..variants import dequantized, quantized_source, reshaped_weights

# Shape arithmetic needs the values of small constants. Of larger ones, only the shape counts.
MAX_KNOWN_VALUES = 1024


class CheckedDraft(Draft):
    def __init__(self) -> None:
        super().__init__()
        self._steps = 0

    def count_steps(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > 4 * MAX_STEPS:  # a node counts with each of its operands
            raise ModelError(TOO_MANY_STEPS)

    @contextmanager
    def following(self, type: str, name: str) -> Iterator[None]:
        """Names the nodes that are placed meanwhile, and the error if the operands do not fit."""
        self.name = name
        try:
            yield
        except (StopIteration, *MISFITS) as error:
            raise cannot_follow(type, name, error) from error

    def feed(self, name: str, tensor: Tensor) -> Value:
        if not is_possible(tensor):
            raise ModelError(f"input {name} has an impossible size")
        return super().feed(name, tensor)

    def append(self, op: Operation, operands: Operands) -> list[Value]:
        self.count_steps(len(operands) + len(op.outputs))
        require_possible(op)
        is_constant = all(value.id == NO_ID for value in operands if value) and not op.type.startswith("Random")
        if is_constant or not any(tensor.size for tensor in op.outputs):
            return [fixed(tensor) for tensor in _folded(op)]
        require_priceable(op)
        return super().append(op, operands)


def _folded(op: Operation) -> list[Tensor]:
    """The runtime computes it once, as it loads the model."""
    fold = OPERATORS[op.type].fold if op.type in OPERATORS and len(op.outputs) == 1 else None
    tensors = [tensor for tensor in (*op.inputs, *op.outputs) if tensor]
    if fold and all(t.size <= MAX_KNOWN_VALUES for t in tensors) and all(t.is_known for t in op.inputs if t):
        with np.errstate(all="ignore"):
            return [constant(np.reshape(fold(op), op.outputs[0].shape), op.outputs[0].dtype)]
    # A runtime leaves a DEQUANTIZE in place, and so whatever is computed from it.
    stored = next(filter(None, map(quantized_source, op.inputs)), None)
    if stored and all(tensor.size and tensor.dtype.startswith("float") for tensor in op.outputs):
        return [dequantized(reshaped_weights(stored, tensor.shape), tensor.dtype) for tensor in op.outputs]
    return [tensor._replace(constant=Constant(None if tensor.size else b"")) for tensor in op.outputs]
