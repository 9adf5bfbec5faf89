"""Variants: uses of an operator that differ from the swept one in some way that may change the time.

A variant is part of a kernel's family, so it has no price unless a sweep or `sweep --for` has timed that variant.
"""

from __future__ import annotations

import re
import zlib
from typing import Any, Iterable, Iterator, Optional

from .graph import Constant, Operation, Shape, Tensor

VARIANT = "variant"  # the option that names the differences
ATTRIBUTES = "attributes"  # the option and the quantity that tell apart the uses of an operator with no rule
FLOAT16_ARITHMETIC = "float16 arithmetic"
COMPUTED_WEIGHTS, IN_BLOCKS, SIGNED_ACTIVATIONS = "computed weights", "in blocks", "signed activations"
OF_WEIGHTS = "of weights"  # a DEQUANTIZE that an ONNX runtime repeats on every run
_SEPARATOR = ", "
# An operator on up to this many values takes the time of its start, whatever its attributes and types.
FEW_VALUES = 1024
MOST_INDICES = 64  # in a shape, a list of axes or of margins


def differences(op: Operation) -> list[str]:
    return op.options[VARIANT].split(_SEPARATOR) if VARIANT in op.options else []


def as_variant(op: Operation, found: Iterable[str]) -> Operation:
    """With these differences too. They come from files, and a family's name must stay short and plain."""
    named = {re.sub(r"[^\w =.-]+", " ", each)[:60].strip() for each in found}
    if not named:
        return op
    return op.replace(options={**op.options, VARIANT: _SEPARATOR.join(sorted({*named, *differences(op)})[:8])})


def without_variant(op: Operation) -> Operation:
    return op.replace(options={name: value for name, value in op.options.items() if name != VARIANT})


def with_checksum(op: Operation, attributes: Any) -> Operation:
    """lathost does not know which of an operator's attributes and operands set its time, so all of them count."""

    def described(tensor: Tensor) -> tuple:
        is_index = tensor.is_known and tensor.dtype in ("int32", "int64") and tensor.size <= MOST_INDICES
        return tensor.shape, tensor.dtype, tensor.ints if is_index else tensor.constant is not None

    tensors = [tensor and described(tensor) for tensor in (*op.inputs, *op.outputs)]
    return op.replace(options={**op.options, ATTRIBUTES: zlib.crc32(repr((attributes, tensors)).encode()) or 1})


def quantized_source(tensor: Optional[Tensor]) -> Optional[Tensor]:
    """What the file stores for a constant that a DEQUANTIZE widens from integers."""
    origin = tensor and tensor.constant and tensor.constant.origin
    is_quantized = origin and origin.type == "DEQUANTIZE" and origin.inputs[0].dtype != "float16"
    return origin.inputs[0] if origin and is_quantized else None


def dequantized(stored: Tensor, dtype: str) -> Tensor:
    """The constant that a DEQUANTIZE makes of `stored`."""
    result = Tensor(stored.shape, dtype)
    return result._replace(constant=Constant(origin=Operation("DEQUANTIZE", (stored,), (result,), {})))


def reshaped_weights(stored: Tensor, shape: Shape, channel_axis: int = 0) -> Tensor:
    """Made-up weights of the same kind in another shape."""
    scales = stored.quantization
    if scales and scales.axis is not None:
        scales = scales._replace(axis=channel_axis if shape else None)
    return Tensor(shape, stored.dtype, Constant(low=1, high=100), scales)


def stored_weights(op: Operation, weight_operands: Iterable[int]) -> Iterator[str]:
    """The differences of weight-only quantisation, which a runtime may undo on every run."""
    for index, tensor in enumerate(op.inputs):
        stored = quantized_source(tensor)
        if stored and (index in weight_operands or stored.size > FEW_VALUES):
            blocks = stored.quantization and stored.quantization.block_size
            yield f"weights stored as {stored.dtype}" + (f" {IN_BLOCKS}" if blocks else "")
