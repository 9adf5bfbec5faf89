"""Operators that compute each output value from the input values at the same place."""

from __future__ import annotations

from functools import reduce
from math import frexp
from typing import Any, Callable, Optional

import numpy as np

from ..graph import Operation, Options, Shape
from .row import Operands, Operator, Quantities, activation, alignment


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


def _folding(function: Optional[Callable[..., Any]]) -> Optional[Callable[[Operation], Any]]:
    return None if function is None else lambda op: function(*(tensor.values for tensor in op.inputs))


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left / right  # the cast to an integer output truncates, as the operator does


_BINARY: dict[str, Any] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": _divide,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "POW": None,
    "SQUARED_DIFFERENCE": None,
    "PRELU": None,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
}
_UNARY: dict[str, Any] = {
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "ELU", "HARD_SWISH")),
    **dict.fromkeys(("LOGISTIC", "TANH", "EXP", "LOG", "RSQRT", "SQUARE", "SIN", "COS", "SIGN")),
    "SQRT": np.sqrt,
    "ABS": np.abs,
    "NEG": np.negative,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": np.round,
    "LOGICAL_NOT": np.logical_not,
}

OPERATORS = {
    **{name: Operator(_broadcast_shapes, _binary, _folding(f), _binary_use) for name, f in _BINARY.items()},
    **{name: Operator(fold=_folding(f)) for name, f in _UNARY.items()},
    "MAXIMUM": Operator(_broadcast_shapes, _binary, _folding(np.maximum), _binary_use, keeps_scale=True),
    "MINIMUM": Operator(_broadcast_shapes, _binary, _folding(np.minimum), _binary_use, keeps_scale=True),
    "SELECT": Operator(lambda inputs, _: [inputs[1].shape], _binary, _folding(np.where), data=1, keeps_scale=True),
    "SELECT_V2": Operator(
        _broadcast_shapes,
        lambda op: {**_binary(op), "condition_broadcasts": op.inputs[0].shape != op.outputs[0].shape},
        _folding(np.where),
        data=1,
        keeps_scale=True,
    ),
    "ADD_N": Operator(quantities=lambda op: {"parts": len(op.inputs)}),
    "GELU": Operator(quantities=lambda op: {"approximate": bool(op.options.get("approximate"))}),
    "CAST": Operator(fold=_folding(np.asarray), converts=True),
    "QUANTIZE": Operator(converts=True),
    "DEQUANTIZE": Operator(converts=True),
}
