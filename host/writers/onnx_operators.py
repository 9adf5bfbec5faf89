"""The ONNX spelling of the arithmetic, movement and reduction operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from host.writers import Unwritable
from host.writers.onnx_nodes import File, Operand
from predictor.graph import Operation, Tensor
from predictor.operators.movement import strided_index
from predictor.readers.onnx_operators import BINARY, REDUCTIONS, UNARY
from predictor.readers.onnx_proto import TYPE_CODES, type_in_file

Spelling = Callable[..., Any]  # takes the file, the operation and its operands, and gives its outputs' names


def _renamed(type: str, **attributes: Any) -> Spelling:
    return lambda file, op, *operands: file.add(type, *operands, **attributes)


def _clamp(file: File, op: Operation, x: Operand) -> str:
    return file.activate(x.name, op.type.lower(), x.tensor)


def _gelu(file: File, op: Operation, x: Operand) -> str:
    def by(type: str, value: str | Operand, number: float) -> str:
        return file.add(type, value, file.number(number, x.tensor))

    if op.options.get("approximate"):  # ONNX Runtime does not recognise its parts where they read a model's input
        return file.add("Gelu", x, approximate="tanh")
    # This is the order in which PyTorch writes it, and in which runtimes recognise it.
    return by("Mul", file.add("Mul", x, by("Add", file.add("Erf", by("Div", x, 2**0.5)), 1)), 0.5)


def _square(file: File, op: Operation, x: Operand | str) -> str:
    return file.add("Pow", x, file.number(2, op.inputs[0]))


def _view(file: File, op: Operation, *operands: Operand) -> str:
    return file.add("Reshape", operands[0], file.literal(op.outputs[0].shape))


def _split(file: File, op: Operation, *operands: Operand) -> list[str]:
    x, axis = (operands[1], operands[0]) if op.type == "SPLIT" else (operands[0], operands[2])
    sizes = [tensor.shape[axis.tensor.ints[0]] for tensor in op.outputs]
    return file.add_all("Split", len(sizes), x, file.literal(sizes), axis=axis.tensor.ints[0])


def _pad(file: File, op: Operation, x: Operand, margins: Operand, value: Operand | None = None) -> str:
    pads = file.literal(margins.tensor.values.reshape(-1, 2).T.ravel())
    filler = file.number(1, x.tensor) if value else None
    return file.add("Pad", x, pads, filler, mode="reflect" if op.type == "MIRROR_PAD" else "constant")


def _slice(file: File, op: Operation, x: Operand, first: Operand, *_: Operand) -> str:
    shape = x.tensor.shape
    if op.type == "SLICE":
        index = [slice(start, start + size) for start, size in zip(first.tensor.ints, op.outputs[0].shape)]
    else:
        index = strided_index(op.inputs, op.options)
    if ... in index or None in index:
        raise Unwritable("ONNX's Slice adds no axes")
    spans = [range(size)[i if isinstance(i, slice) else slice(i, i + 1 or None)] for i, size in zip(index, shape)]
    stops = [span.stop if span.stop >= 0 else -size - 1 for span, size in zip(spans, shape)]
    operands = [span.start for span in spans], stops, range(len(spans)), [span.step for span in spans]
    part = file.add("Slice", x, *map(file.literal, operands))
    return (
        part if len(op.outputs[0].shape) == len(shape) else file.add("Reshape", part, file.literal(op.outputs[0].shape))
    )


def reduced(file: File, type: str, x: Operand | str, axes: Sequence[int], keepdims: int) -> str:
    """The axes became an operand in opset 13 for a sum, and in 18 for the others."""
    if type == "ReduceSum" or file.opsets[""] >= 18:
        return file.add(type, x, file.literal(axes), keepdims=keepdims)
    return file.add(type, x, axes=axes, keepdims=keepdims)


def _reduce(type: str) -> Spelling:
    return lambda file, op, x, axes: reduced(file, type, x, axes.tensor.ints, int(bool(op.options.get("keep_dims"))))


def _as_declared(file: File, positions: str, tensor: Tensor) -> str:
    return positions if tensor.dtype == "int64" else file.add("Cast", positions, to=TYPE_CODES[tensor.dtype])


def _position(file: File, op: Operation, x: Operand, axis: Operand) -> str:
    attributes = {"axis": axis.tensor.ints[0], "select_last_index": op.options.get("select_last_index", 0)}
    found = file.add("ArgMax" if op.type == "ARG_MAX" else "ArgMin", x, keepdims=0, **attributes)
    return _as_declared(file, found, op.outputs[0])


def _top(file: File, op: Operation, x: Operand, count: Operand) -> list[str]:
    values, positions = file.add_all("TopK", 2, x, file.literal(count.tensor.ints))
    return [values, _as_declared(file, positions, op.outputs[1])]


def _convert(file: File, op: Operation, x: Operand) -> str:
    if not x.name:
        return file.weight(x.tensor, x.tensor.shape, (x.tensor.quantization and x.tensor.quantization.axis) or 0)
    return file.quantized(file.dequantized(x).name, op.outputs[0])


def _in_64_bits(file: File, indices: Operand) -> Operand | str:
    return indices if indices.tensor.dtype == "int64" else file.add("Cast", indices, to=TYPE_CODES["int64"])


def _gather_slices(file: File, op: Operation, x: Operand, indices: Operand) -> str:
    return file.add("GatherND", x, _in_64_bits(file, indices), batch_dims=op.options.get("batch_dims", 0))


def _one_hot(file: File, op: Operation, indices: Operand, depth: Operand, *_: Operand) -> str:
    wide, values = _in_64_bits(file, indices), file.literal([0, 1], op.outputs[0].dtype)
    return file.add("OneHot", wide, file.literal(depth.tensor.ints[0]), values, axis=op.options.get("axis", -1))


def _with_literal(type: str) -> Spelling:
    return lambda file, op, x, numbers: file.add(type, x, file.literal(numbers.tensor.values))


OPERATORS: dict[str, Spelling] = {
    **{own: _renamed(type) for type, own in {**UNARY, **BINARY}.items()},
    **{own: _reduce(type) for type, own in REDUCTIONS.items()},
    **dict.fromkeys(("RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), _clamp),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _view),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), _slice),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _position),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), _convert),
    **dict.fromkeys(("SELECT", "SELECT_V2"), _renamed("Where")),
    "FLOOR_MOD": lambda file, op, x, y: file.add("Mod", x, y, fmod=int("float" in x.tensor.dtype)),
    "BitShift": _renamed("BitShift", direction="RIGHT"),
    "GATHER_ND": _gather_slices,
    "ONE_HOT": _one_hot,
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda file, op, x, y: _square(file, op, file.add("Sub", x, y)),
    "RSQRT": lambda file, op, x: file.add("Reciprocal", file.add("Sqrt", x)),
    "SWISH": lambda file, op, x: file.add("Mul", x, file.add("Sigmoid", x)),
    "GELU": _gelu,
    "CAST": lambda file, op, x: file.add("Cast", x, to=TYPE_CODES[type_in_file(op.outputs[0])]),
    "SOFTMAX": _renamed("Softmax"),
    "LOG_SOFTMAX": _renamed("LogSoftmax"),
    "TOPK_V2": _top,
    "CUMSUM": _with_literal("CumSum"),
    "TILE": _with_literal("Tile"),
    "BROADCAST_TO": _with_literal("Expand"),
    "CONCATENATION": lambda file, op, *parts: file.add("Concat", *parts, axis=op.options.get("axis", 0)),
    "TRANSPOSE": lambda file, op, x, order: file.add("Transpose", x, perm=order.tensor.ints),
    "GATHER": lambda file, op, x, indices: file.add("Gather", x, indices, axis=op.options.get("axis", 0)),
}
