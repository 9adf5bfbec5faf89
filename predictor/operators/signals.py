"""Fourier transforms."""

from __future__ import annotations

from ..graph import Operation, Options, Shape
from .movement import with_size
from .row import Operands, Operator, Quantities, doublings, operand


def _transform(length: int, count: float) -> Quantities:
    """A length that is no power of two takes another algorithm, which pads it to one of at least twice the size."""
    is_padded = bool(length & (length - 1))
    points = 1 << (2 * length - 2).bit_length() if is_padded else length
    return {"transforms": count, "points": points, "passes": doublings(points), "padded": is_padded}


def _real_shapes(inputs: Operands, options: Options) -> list[Shape]:
    height, width = inputs[1].ints
    return [(*inputs[0].shape[:-2], height, width // 2 + 1)]


def _real(op: Operation) -> Quantities:
    (height, width), out = op.inputs[1].ints, op.outputs[0]
    return {**_transform(height * width, out.size / (out.shape[-2] * out.shape[-1])), "height": height}


def _axis_and_length(inputs: Operands, options: Options) -> tuple[int, int]:
    """The reader gives the axis as an attribute, whichever way the file has it."""
    axis, given = options["axis"], operand(inputs, 1)
    size = inputs[0].shape[axis]
    is_inverse_of_half = options.get("onesided") and options.get("inverse")
    return axis, given.ints[0] if given else 2 * (size - 1) if is_inverse_of_half else size


def _dft_shapes(inputs: Operands, options: Options) -> list[Shape]:
    axis, length = _axis_and_length(inputs, options)
    is_half, is_inverse = options.get("onesided"), options.get("inverse")
    shape = with_size(inputs[0].shape, axis, length // 2 + 1 if is_half and not is_inverse else length)
    return [(*shape[:-1], 1 if is_half and is_inverse else 2)]


def _dft(op: Operation) -> Quantities:
    (axis, length), source = _axis_and_length(op.inputs, op.options), op.inputs[0]
    return _transform(length, source.size / max(source.shape[axis] * source.shape[-1], 1))


def _frame_length(inputs: Operands) -> int:
    given = operand(inputs, 3)
    return given.ints[0] if given else inputs[2].size


def _stft_shapes(inputs: Operands, options: Options) -> list[Shape]:
    (batch, samples, *_), length = inputs[0].shape, _frame_length(inputs)
    bins = length // 2 + 1 if options.get("onesided", 1) else length
    return [(batch, (samples - length) // inputs[1].ints[0] + 1, bins, 2)]


def _stft(op: Operation) -> Quantities:
    batch, frames, _, _ = op.outputs[0].shape
    return _transform(_frame_length(op.inputs), batch * frames)


OPERATORS = {
    "RFFT2D": Operator(_real_shapes, _real, result_type="complex64", integer_kernels=()),
    "DFT": Operator(_dft_shapes, _dft, integer_kernels=(), attributes="axis inverse onesided"),
    "STFT": Operator(_stft_shapes, _stft, integer_kernels=(), attributes="onesided"),
}
