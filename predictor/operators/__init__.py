"""The operator table, and the three things that it tells about an operation: family, label and quantities."""

from __future__ import annotations

from math import prod
from typing import Optional

from ..graph import ITEM_BYTES, Operation, Tensor
from ..variants import ATTRIBUTES, VARIANT
from . import (
    control,
    elementwise,
    matrices,
    movement,
    onnx_own,
    planar,
    reductions,
    selections,
    signals,
    volumes,
    windows,
)
from .row import Operator, Quantities

OPERATORS: dict[str, Operator] = {
    **windows.OPERATORS,
    **matrices.OPERATORS,
    **elementwise.OPERATORS,
    **reductions.OPERATORS,
    **movement.OPERATORS,
    **control.OPERATORS,
    **selections.OPERATORS,
    **signals.OPERATORS,
    **volumes.OPERATORS,
    **planar.OPERATORS,
    **onnx_own.OPERATORS,
}

# An operator with no row can still be timed (`sweep --for`) and predicted, from the quantities that all have.
_UNLISTED = Operator()
# These take no time per run: one names a variable, the other sets the variables up before the first run.
ONCE_ONLY = frozenset({"VAR_HANDLE", "CALL_ONCE"})


def row_named(operator: str) -> Operator:
    return OPERATORS.get(operator, _UNLISTED)


def row_of(op: Operation) -> Operator:
    return OPERATORS.get(op.type, _UNLISTED)


def is_onnx_only(operator: str) -> bool:
    """Whether it goes by its ONNX name, for want of one in TFLite."""
    return row_named(operator).attributes is not None or operator in elementwise.ONNX_ONLY


def precision(op: Operation) -> str:
    row = OPERATORS.get(op.type, _UNLISTED)
    if op.type == "WHILE":
        return "any"
    data = op.inputs[row.data] if op.inputs else None
    if data is None or data.dtype == "resource":
        return op.outputs[0].dtype if op.outputs else "none"
    dtype = data.dtype
    if row.converts:
        return f"{dtype}>{op.outputs[0].dtype}"
    if row.weights:
        weights = op.inputs[row.weights[0]]
        if weights.constant is not None and weights.constant.sparsity is not None:
            return f"{dtype}-sparse"
        if weights.dtype == "int4":
            return f"{dtype}-int4"
        if dtype == "float32" and weights.dtype in ("int8", "uint8"):
            return "dynamic"
    return dtype


def weights_of(op: Operation) -> Optional[Tensor]:
    """A layer's main weights; None if it has none, or they are computed."""
    positions = row_of(op).weights
    weights = op.inputs[positions[0]] if positions else None
    return weights if weights and weights.constant else None


def family(op: Operation) -> str:
    """The kernels that share one latency model, such as `CONV_2D/int8` or `SOFTMAX/float32 (beta=0.5)`."""
    name = f"{op.type}/{precision(op)}"
    return f"{name} ({op.options[VARIANT]})" if VARIANT in op.options else name


def operator_in(name: str) -> str:
    """The part of a family's name or a label that comes before its precision."""
    return name.rpartition("/")[0]


def precision_in(name: str) -> str:
    return name.rpartition("/")[2]


def label(op: Operation) -> str:
    """The name that fusion rules know the operation by, such as `ADD:constant/float32`."""
    if op.label is None:
        use_of = OPERATORS.get(op.type, _UNLISTED).use
        use = use_of(op) if use_of else ""
        op.label = f"{op.type}:{use}/{precision(op)}" if use else f"{op.type}/{precision(op)}"
    return op.label


def quantities(op: Operation) -> Quantities:
    """The named numbers that work terms are made of. docs/format.md defines each."""
    row = _UNLISTED if ATTRIBUTES in op.options else OPERATORS.get(op.type, _UNLISTED)
    weight_bytes = activation_bytes = 0
    for tensor in op.inputs:
        if tensor is not None:
            nbytes = prod(tensor.shape) * ITEM_BYTES.get(tensor.dtype, 1)
            if tensor.constant is None:
                activation_bytes += nbytes
            else:
                weight_bytes += nbytes
    out = 0
    for tensor in op.outputs:
        size = prod(tensor.shape)
        out += size
        activation_bytes += size * ITEM_BYTES.get(tensor.dtype, 1)
    if "aliases" in op.options:  # a view that moves nothing
        activation_bytes = 0
    source = op.inputs[row.data].shape if op.inputs and op.inputs[row.data] is not None else ()
    result = op.outputs[0].shape if op.outputs else ()
    named = row.quantities(op)
    named["in"] = prod(source)
    named["out"] = out
    named["rank"] = len(source)
    named["computed_shapes"] = "computed_shapes" in op.options
    named["channels"] = result[-1] if result else 1
    named["activation_bytes"] = activation_bytes
    named["weight_bytes"] = weight_bytes
    named["bytes"] = activation_bytes + weight_bytes
    if row is _UNLISTED:
        named[ATTRIBUTES] = op.options.get(ATTRIBUTES, 0)
    return named


def kernel_key(op: Operation) -> tuple:
    """Equal for operations that no predictor can tell apart."""
    return (family(op), *quantities(op).values())
