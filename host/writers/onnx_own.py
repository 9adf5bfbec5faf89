"""The spelling of the operators that are kept under their ONNX names."""

from __future__ import annotations

from typing import Any

from host.writers.onnx_nodes import File, Operand
from host.writers.onnx_operators import Spelling, reduced
from predictor.graph import Operation
from predictor.operators import OPERATORS, onnx_own, row_of
from predictor.readers.onnx_rules import CONTRIB_DOMAIN

_CONTRIBUTED = (
    *("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeLSTM", "RotaryEmbedding"),
    "SkipSimplifiedLayerNormalization",
)
# The opset from which the standard has an operator with the attributes that a sweep gives it, if that is a later one.
SINCE = {
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "Col2Im", "LpPool", "Resize"), 18),
    **dict.fromkeys(("ScatterND", "ScatterElements"), 18),
    **dict.fromkeys(("AveragePool", "DeformConv"), 19),
    **dict.fromkeys(("AffineGrid", "GridSample"), 20),
    **{"GroupNormalization": 21, "Attention": 23, "TensorScatter": 24, "CumProd": 26, "BitCast": 26},
    "LinearAttention": 27,
}


def _as_kept(file: File, op: Operation, *operands: Operand | None) -> list[str]:
    row = row_of(op)
    names = (*(row.attributes or "").split(), *row.modes)
    attributes = {name: value for name, value in op.options.items() if name in names}
    return file.add_all(
        op.type, len(op.outputs), *operands, domain=CONTRIB_DOMAIN * (op.type in _CONTRIBUTED), **attributes
    )


def _reduction(file: File, op: Operation, x: Operand) -> str:
    return reduced(file, op.type, x, op.options["axes"], op.options.get("keepdims", 1))


def _skip_norm(file: File, op: Operation, x: Operand, skip: Operand, *factors: Operand) -> str:
    return file.add("LayerNormalization", file.add("Add", x, skip), *factors)


def _root_mean_square(file: File, op: Operation, x: Operand, scale: Operand) -> str:
    mean = reduced(file, "ReduceMean", file.add("Pow", x, file.number(2, x.tensor)), [-1], 1)
    root = file.add("Sqrt", file.add("Add", mean, file.number(1e-6, x.tensor)))
    return file.add("Mul", file.add("Div", x, root), scale)


def _dft(file: File, op: Operation, x: Operand, length: Any = None) -> list[str]:
    """From opset 20 on, the axis is an operand."""
    if file.opsets[""] < 20:
        return _as_kept(file, op, x, length)
    attributes = {name: op.options.get(name, 0) for name in ("inverse", "onesided")}
    return file.add_all("DFT", 1, x, length, file.literal(op.options["axis"]), **attributes)


OWN: dict[str, Spelling] = {
    **{name: _as_kept for name, row in OPERATORS.items() if row.attributes is not None},
    **dict.fromkeys(onnx_own.REDUCTIONS, _reduction),
    # As exporters spell them, which any runtime reads, and fuses if it can.
    "SkipLayerNormalization": _skip_norm,
    "SimplifiedLayerNormalization": _root_mean_square,
    "DynamicQuantizeLinear": lambda file, op, x: file.add_all(op.type, 3, x)[0],
    "DFT": _dft,
}
