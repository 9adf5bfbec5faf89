"""Changes the types that a graph computes in."""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping, Optional

from ..builder import Value
from ..graph import NO_ID, Constant, Graph, Node, Operation, Tensor, constant, graph_of
from ..precision import ACTIVATION_SCALES, convert
from .draft import Draft, fixed, holds, rewrite

# Between a DEQUANTIZE and a QUANTIZE, these run as one integer kernel. Any other runs in float, as written.
INTEGER_KERNELS = frozenset(
    {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "MUL", "LOGISTIC", "LEAKY_RELU"),
        *("SOFTMAX", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "GATHER"),
        *("RESHAPE", "TRANSPOSE", "SPLIT_V", "STRIDED_SLICE"),
    }
)
# What the reader puts around a kernel, or a runtime merges into it.
_AROUND = ("REORDER", "RESHAPE", "TRANSPOSE", "RELU", "RELU6")
_LONGEST_GROUP = 6


def retyped(graph: Graph, types: Mapping[str, str]) -> Graph:
    """Index operands keep their type, and a cast that no longer changes anything goes."""
    if not any(tensor.dtype in types for _, tensor in graph.tensors()):
        return graph
    graph = graph._replace(inputs=tuple(port._replace(tensor=_retype(port.tensor, types)) for port in graph.inputs))
    return rewrite(graph, partial(_retype_node, types))


def _retype(tensor: Tensor, types: Mapping[str, str]) -> Tensor:
    dtype, values = types.get(tensor.dtype), tensor.constant
    if dtype is None:
        return tensor
    if tensor.is_known and tensor.size <= 64:
        return constant(tensor.values.clip(-(2**31), 2**31 - 1) if dtype == "int32" else tensor.values, dtype)
    return tensor._replace(dtype=dtype, constant=values and Constant(None, values.low, values.high))


def _retype_node(types: Mapping[str, str], draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    inputs = tuple(tensor and _retype(tensor, types) for tensor in op.inputs)
    outputs = tuple(_retype(tensor, types) for tensor in op.outputs)
    if op.type == "CAST" and inputs[0].dtype == outputs[0].dtype and op.inputs[0].dtype != op.outputs[0].dtype:
        return operands
    changed = [value and Value(value.id, tensor) for value, tensor in zip(operands, inputs)]
    return draft.place(op.replace(inputs=inputs, outputs=outputs), changed)


def quantized(tensor: Tensor) -> Tensor:
    """Signed or not, and whatever its scale, an 8-bit activation takes the same time."""
    return Tensor(tensor.shape, "int8", None, ACTIVATION_SCALES["int8"])


def merge_qdq(graph: Graph) -> Graph:
    """Turns DEQUANTIZE, an operator and QUANTIZE into the integer kernel that they stand for."""
    if not holds(graph, "QUANTIZE"):
        return graph
    done: dict[Operation, list[Value]] = {}

    def step(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
        found = op.type == "QUANTIZE" and op.outputs[0].dtype == "int8" and _integer(draft, operands[0], done, 0, True)
        return [found] if found else None

    return rewrite(graph, step)


def _integer(draft: Draft, value: Value, done: dict, depth: int, may_compute: bool) -> Optional[Value]:
    """`value` as an integer tensor, if at most one kernel lies between it and DEQUANTIZEs."""
    source = draft.source(value)
    if not source or depth > _LONGEST_GROUP:
        return None
    op, operands = source
    if op.type == "DEQUANTIZE":
        return operands[0] if operands[0].tensor.dtype == "int8" else None
    computes = op.type not in _AROUND
    if value.tensor.dtype != "float32" or (computes and not (may_compute and op.type in INTEGER_KERNELS)):
        return None
    if op not in done:
        inner: list[Any] = [
            each if not each or each.tensor.constant else _integer(draft, each, done, depth + 1, may_compute > computes)
            for each in operands
        ]
        if any(given and not found for given, found in zip(operands, inner)):
            return None
        ids = tuple(index if each and not each.tensor.constant else NO_ID for index, each in enumerate(operands))
        results = tuple(range(len(ids), len(ids) + len(op.outputs)))
        kernel = convert(graph_of(Node(op.replace(native={}), ids, results)), "int8").nodes[-1].op
        placed = [t and (fixed(t) if t.constant else Value(each.id, t)) for each, t in zip(inner, kernel.inputs)]
        draft.name = draft.node_of(value).name
        done[op] = draft.place(kernel, placed)
    return done[op][draft.node_of(value).outputs.index(value.id)]
