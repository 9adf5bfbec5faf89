"""Operators that compute each output value from the input values at the same place."""

from __future__ import annotations

from functools import partial, reduce
from math import frexp, prod
from typing import Any, Callable, Optional

import numpy as np

from ..graph import Operation, Options, Shape
from .row import SIGNED_UNIT, UNIT, Kind, Operands, Operator, Quantities, activation, alignment, doublings, runs_of

# TFLite has nothing like these, so they go by their ONNX names.
ONNX_UNARY = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"),
    *("Celu", "Shrink", "Softsign", "ThresholdedRelu", "BitwiseNot"),
)
ONNX_BINARY = ("Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
ONNX_ONLY = (*ONNX_UNARY, *ONNX_BINARY, "IsNaN", "IsInf")


def broadcast(left: Shape, right: Shape) -> Shape:
    if left == right:
        return left
    rank = max(len(left), len(right))
    pairs = list(zip(_widen(left, rank), _widen(right, rank)))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"shapes {left} and {right} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def _widen(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [reduce(broadcast, (tensor.shape for tensor in inputs))]


def _binary(op: Operation) -> Quantities:
    """Runtimes merge neighbouring axes that broadcast alike, and run one vector loop over the innermost."""
    out, left, right = op.outputs[0], op.inputs[-2], op.inputs[-1]
    size = out.size
    inner, axes, repeats = size, 1, False
    if left.shape != right.shape:
        rank = len(out.shape)
        inner, axes, last = 1, 0, None
        for length, a, b in zip(out.shape[::-1], _widen(left.shape, rank)[::-1], _widen(right.shape, rank)[::-1]):
            if length != 1:
                kind = (a == 1, b == 1)
                axes += kind != last
                last = kind
                if axes == 1:
                    inner, repeats = inner * length, any(kind)
    return {
        "inner": inner,
        "runs": size / max(inner, 1),
        "axes": axes,
        "alignment": alignment(inner),
        "broadcasts": left.shape != right.shape,
        "repeats": repeats,
        "scale_gap": _scale_gap(op),
        "smaller": min(left.size, right.size),
        "has_constant": left.constant is not None or right.constant is not None,
        "activation": activation(op),
    }


def _scale_gap(op: Operation) -> int:
    """In steps of five doublings, how far an operand's scale is from the result's. Fast kernels have a limit."""
    result = op.outputs[0].quantization
    if result is None:
        return 0
    gaps = (abs(frexp(t.quantization.scale)[1] - frexp(result.scale)[1]) for t in op.inputs if t.quantization)
    return max(gaps, default=0) // 5


def _binary_use(op: Operation) -> str:
    left, right = op.inputs
    fixed = right if right.constant is not None else left if left.constant is not None else None
    if fixed is not None:
        return "scalar" if fixed.size == 1 else "constant"
    return "" if left.shape == right.shape else "broadcast"


def _elementwise(function: Optional[Callable[..., Any]] = None, **properties: Any) -> Operator:
    """`function` works out the result from constant operands, where models use the operator on shapes."""

    def fold(op: Operation) -> Any:
        return function and function(*(tensor.values for tensor in op.inputs))

    return Operator(fold=fold if function else None, kind=Kind.ELEMENTWISE, **properties)


def _select(op: Operation) -> Quantities:
    return {**_binary(op), "condition_broadcasts": op.inputs[0].shape != op.outputs[0].shape}


def _narrowing(op: Operation) -> Quantities:
    """Fast kernels have a limit to how far they change a scale."""
    old, new = (tensor.quantization for tensor in (op.inputs[0], op.outputs[0]))
    return {"scale_doublings": abs(frexp(old.scale / (new.scale or 1))[1]) if old and new else 0}


def _widening(op: Operation) -> Quantities:
    """A run is the values that follow each other and share a scale."""
    source = op.inputs[0]
    scales = source.quantization
    axis = None if scales is None else scales.axis
    return runs_of(source.size, source.size if axis is None else prod(source.shape[axis + 1 :]))


_of_two = partial(_elementwise, shapes=_broadcast_shapes, quantities=_binary, use=_binary_use)
_arithmetic = partial(_of_two, carries_activation=True)
_comparison = partial(_of_two, result_type="bool")
_float_only = partial(_elementwise, integer_kernels=())
_choice = partial(_elementwise, np.where, data=1, keeps_scale=True, only_moves=True)

OPERATORS = {
    "ADD": _arithmetic(np.add),
    "SUB": _arithmetic(np.subtract),
    "MUL": _arithmetic(np.multiply),
    "DIV": _arithmetic(np.true_divide, integer_kernels=(), needs_positive=True),  # a cast truncates, as DIV does
    "FLOOR_DIV": _of_two(np.floor_divide, integer_kernels=()),
    "FLOOR_MOD": _of_two(np.mod, integer_kernels=()),
    "POW": _of_two(integer_kernels=()),
    "SQUARED_DIFFERENCE": _of_two(integer_kernels=("int8",)),
    "PRELU": _of_two(),
    "MAXIMUM": _of_two(np.maximum, keeps_scale=True),
    "MINIMUM": _of_two(np.minimum, keeps_scale=True),
    "LESS": _comparison(np.less),
    "LESS_EQUAL": _comparison(np.less_equal),
    "GREATER": _comparison(np.greater),
    "GREATER_EQUAL": _comparison(np.greater_equal),
    "EQUAL": _comparison(np.equal),
    "NOT_EQUAL": _comparison(np.not_equal),
    "LOGICAL_AND": _of_two(np.logical_and),
    "LOGICAL_OR": _of_two(np.logical_or),
    **dict.fromkeys(("ATAN2", "BITWISE_XOR", "RIGHT_SHIFT", *ONNX_BINARY), _of_two(integer_kernels=())),
    **dict.fromkeys(("FAKE_QUANT", *ONNX_UNARY), _float_only()),
    **dict.fromkeys(("IsNaN", "IsInf"), _float_only(result_type="bool")),
    **dict.fromkeys(("REAL", "IMAG", "COMPLEX_ABS"), _float_only(result_type="float32")),
    "BUCKETIZE": _float_only(
        quantities=lambda op: {"passes": doublings(len(op.options["boundaries"]))}, result_type="int32"
    ),
    "LOGICAL_NOT": _elementwise(np.logical_not),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "ELU", "EXP"), _elementwise()),
    **dict.fromkeys(("SQUARE", "SIN", "COS", "SIGN"), _float_only()),
    **dict.fromkeys(("ERF", "HARD_SIGMOID", "SOFTPLUS", "SWISH"), _elementwise()),  # only ONNX has these
    "HARD_SWISH": _elementwise(integer_kernels=("int8", "uint8")),
    "GELU": _elementwise(
        quantities=lambda op: {"approximate": bool(op.options.get("approximate"))}, integer_kernels=("int8", "uint8")
    ),
    "LOGISTIC": _elementwise(output_range=UNIT),
    "TANH": _elementwise(output_range=SIGNED_UNIT),
    "LOG": _elementwise(needs_positive=True),
    "RSQRT": _elementwise(needs_positive=True, integer_kernels=("int8", "int16")),
    "ABS": _elementwise(np.abs),
    "SQRT": _float_only(np.sqrt, needs_positive=True),
    "NEG": _float_only(np.negative),
    "FLOOR": _float_only(np.floor),
    "CEIL": _float_only(np.ceil),
    "ROUND": _float_only(np.round),
    "SELECT": _choice(shapes=lambda inputs, _: [inputs[1].shape], quantities=_binary),
    "SELECT_V2": _choice(shapes=_broadcast_shapes, quantities=_select),
    "ADD_N": _float_only(quantities=lambda op: {"parts": len(op.inputs)}),
    "CAST": _elementwise(np.asarray, converts=True),
    "QUANTIZE": _elementwise(quantities=_narrowing, converts=True),
    "DEQUANTIZE": _elementwise(quantities=_widening, converts=True),
}
