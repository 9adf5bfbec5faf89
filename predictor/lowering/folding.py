"""Folds batch norms, constant scales and shifts, and clamps into the layer before them."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Collection, Optional

from ..building import Value, fixed, scalar
from ..graph import NO_ID, Constant, Graph, Operation, Quantization, Tensor
from ..operators import OPERATORS
from .draft import Draft, rewrite

LINEAR_LAYERS = frozenset(name for name, row in OPERATORS.items() if row.bias is not None)
_CLAMPS = {"RELU": "relu", "RELU6": "relu6"}
# The second operand with which each of these gives its first one back.
NEUTRAL_OPERANDS = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def fold(
    graph: Graph,
    linear: Collection[str],
    clamped: Collection[str],
    is_closed: Callable[[Operation], bool] = lambda _: False,
) -> Graph:
    """`linear` operators take in scales and shifts, and `clamped` ones a clamp as their own option.

    Nothing is folded into the weights of a layer that `is_closed`.
    """
    return rewrite(graph, partial(_fold, linear, clamped, is_closed))


def skip_neutral(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """Drops x + 0, x * 1 and their like."""
    if op.type not in NEUTRAL_OPERANDS or op.options.get("activation") or op.outputs[0].quantization:
        return None
    x, other = _constant_last(op, operands)
    is_neutral = scalar(other) == NEUTRAL_OPERANDS[op.type] and not other.tensor.constant.origin
    return [x] if is_neutral and x.id != NO_ID and x.shape == op.outputs[0].shape else None


def _constant_last(op: Operation, operands: list[Any]) -> list[Any]:
    return operands[::-1] if op.type in ("ADD", "MUL") and operands[0].id == NO_ID else operands


def with_bias(op: Operation, operands: list[Any]) -> list[Any]:
    position = OPERATORS[op.type].bias or 0
    if position < len(operands) and operands[position]:
        return operands
    data, weights = op.inputs[OPERATORS[op.type].data], op.inputs[1]
    bias = Tensor(op.outputs[0].shape[-1:], data.dtype, Constant())
    if data.quantization and weights.quantization:
        axis = None if weights.quantization.axis is None else 0
        scale = Quantization(data.quantization.scale * weights.quantization.scale, 0, axis)
        bias = Tensor(bias.shape, "int32", Constant(low=-500, high=500), scale)
    return [*operands[:position], fixed(bias)]


def again(draft: Draft, op: Operation, operands: list[Any], **options: Any) -> list[Value]:
    """The operation on other operands of the same shapes, with more options."""
    inputs = tuple(value and value.tensor for value in operands)
    return draft.append(op.replace(inputs=inputs, options={**op.options, **options}), operands)


def _fold(
    linear: Collection[str],
    clamped: Collection[str],
    is_closed: Callable[[Operation], bool],
    draft: Draft,
    op: Operation,
    operands: list,
) -> Optional[list[Value]]:
    if op.type not in ("BATCH_NORM", "ADD", "SUB", "MUL", "DIV", *_CLAMPS):
        return None
    x, *others = _constant_last(op, operands)
    wrapper = draft.source(x, "REORDER")  # a window operator in a plane-form graph is followed by one
    source = draft.source(wrapper[1][0] if wrapper else x)
    if not source or draft.readers[x.id] != 1 or source[0].options.get("activation"):
        return None
    layer, layer_operands = source
    activation = _CLAMPS.get(op.type, op.options.get("activation"))
    if op.type in _CLAMPS:
        folds = layer.type in clamped
    else:
        folds = layer.type in linear and layer_operands[1].id == NO_ID
        folds &= not is_closed(layer)
        folds = folds and _per_channel(op, others[0], x, 1 if wrapper else len(x.shape) - 1)
    if not folds:
        return None
    if op.type in ("BATCH_NORM", "ADD", "SUB"):
        layer_operands = with_bias(layer, list(layer_operands))
    draft.name = draft.node_of(wrapper[1][0] if wrapper else x).name
    folded = again(draft, layer, list(layer_operands), activation=activation)
    return draft.append(wrapper[0], folded) if wrapper else folded


def _per_channel(op: Operation, other: Value, x: Value, axis: int) -> bool:
    if op.type == "BATCH_NORM":
        return op.options["axis"] == axis
    shape = (1,) * (len(x.shape) - len(other.shape)) + other.shape
    return other.id == NO_ID and op.outputs[0].shape == x.shape and other.tensor.size == shape[axis]
