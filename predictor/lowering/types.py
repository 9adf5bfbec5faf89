"""Changes the types that a graph computes in."""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping

from ..building import Value
from ..graph import Constant, Graph, Operation, Tensor, constant
from ..operators import precision
from ..variants import ATTRIBUTES, FEW_VALUES
from .draft import Draft, rewrite

_WIDENING = ("int32>int64", "int64>int32")


def retyped(graph: Graph, types: Mapping[str, str]) -> Graph:
    """Index operands keep their type, and a cast that no longer changes anything goes."""
    if not any(tensor.dtype in types for _, tensor in graph.tensors()):
        return graph
    graph = graph._replace(inputs=tuple(port._replace(tensor=_retype(port.tensor, types)) for port in graph.inputs))
    return rewrite(graph, partial(_retype_node, types))


def with_narrow_indices(graph: Graph) -> Graph:
    """ONNX keeps shapes and positions in 64 bits. Operators on a few of them are priced as those on 32."""

    def narrowed(op: Operation) -> Operation:
        tensors = [tensor for tensor in (*op.inputs, *op.outputs) if tensor]
        if ATTRIBUTES in op.options or all(t.dtype != "int64" for t in tensors) or "int64" not in precision(op):
            return op
        is_small = all(tensor.size <= FEW_VALUES for tensor in tensors)
        return _retyped_operation(op, {"int64": "int32"}) if is_small and precision(op) not in _WIDENING else op

    return graph._replace(nodes=tuple(node._replace(op=narrowed(node.op)) for node in graph.nodes))


def _retyped_operation(op: Operation, types: Mapping[str, str]) -> Operation:
    inputs = tuple(tensor and _retype(tensor, types) for tensor in op.inputs)
    return op.replace(inputs=inputs, outputs=tuple(_retype(tensor, types) for tensor in op.outputs))


def _retype(tensor: Tensor, types: Mapping[str, str]) -> Tensor:
    dtype, values = types.get(tensor.dtype), tensor.constant
    if dtype is None:
        return tensor
    if tensor.is_known and tensor.size <= 64:
        return constant(tensor.values.clip(-(2**31), 2**31 - 1) if dtype == "int32" else tensor.values, dtype)
    return tensor._replace(dtype=dtype, constant=values and Constant(None, values.low, values.high))


def _retype_node(types: Mapping[str, str], draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    if ATTRIBUTES in op.options:  # it is written as the file has it, which may demand its very integer types
        types = {old: new for old, new in types.items() if "float" in old}
    new = _retyped_operation(op, types)
    if op.type == "CAST" and new.inputs[0].dtype == new.outputs[0].dtype and op.inputs[0].dtype != op.outputs[0].dtype:
        return operands
    return draft.append(new, [value and Value(value.id, tensor) for value, tensor in zip(operands, new.inputs)])
