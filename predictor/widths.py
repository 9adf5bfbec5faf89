"""Finds the channel counts that a network's author is free to choose, and changes them."""

from __future__ import annotations

from typing import Container, Optional

from .graph import NO_ID, Constant, Graph, Node, Operation, Tensor, constant
from .operators import OPERATORS, elementwise

# These mix their input's channels into any number of new ones. Their weights are (new, ..., old).
MIXERS = ("CONV_2D", "FULLY_CONNECTED")
# These treat every channel alike, so that their output is as wide as their input.
_PER_CHANNEL = {
    *elementwise.OPERATORS,
    *("DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("MEAN", "SUM", "REDUCE_MAX", "PAD", "MIRROR_PAD", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
}


def _width(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def _mixes(node: Node) -> bool:
    op = node.op
    return op.type in MIXERS and node.inputs[1] == NO_ID and _width(op.inputs[0]) == _width(op.inputs[1])


def _tied(node: Node) -> Optional[list[int]]:
    """The values that must stay as wide as the node's output, or None if lathost cannot change its width."""
    if node.op.type not in _PER_CHANNEL:
        return None
    width = _width(node.op.outputs[0])
    fed = [(value, _width(tensor)) for value, tensor in zip(node.inputs, node.op.inputs) if value != NO_ID]
    same = [value for value, each in fed if each == width]
    return same if same and all(each in (width, 1) for _, each in fed) else None


def free_widths(graph: Graph) -> dict[int, set[int]]:
    """Each width with the values that have it by choice, not because an input, an output or an operator fixes it."""
    ties: dict[int, list[int]] = {}
    fixed = [*(port.id for port in graph.inputs), *graph.outputs]
    for node in graph.nodes:
        tied = _tied(node)
        for value in tied or ():
            ties.setdefault(value, []).append(node.outputs[0])
            ties.setdefault(node.outputs[0], []).append(value)
        if tied is None and not _mixes(node):
            fixed += [*node.inputs, *node.outputs]
    pinned = set()
    while fixed:
        pinned.add(fixed[-1])
        fixed += ties.pop(fixed.pop(), ())
    free: dict[int, set[int]] = {}
    for value, tensor in graph.tensors():
        if value not in pinned:
            free.setdefault(_width(tensor), set()).add(value)
    return free


def _resized(tensor: Tensor, axis: int, width: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = width
    values = tensor.constant and (Constant() if tensor.dtype.startswith("float") else Constant(low=1, high=100))
    return tensor._replace(shape=tuple(shape), constant=values)


def with_width(node: Node, values: Container[int], width: int) -> Operation:
    """The node's operation once `values`, which are one entry of `free_widths`, are `width` wide."""
    op, writes = node.op, node.outputs[0] in values
    inputs = [
        _resized(tensor, -1, width) if value in values else tensor for value, tensor in zip(node.inputs, op.inputs)
    ]
    options = op.options
    if op.type in MIXERS:
        if node.inputs[0] in values:
            inputs[1] = _resized(inputs[1], -1, width)
        if writes:
            inputs[1:] = [tensor and _resized(tensor, 0, width) for tensor in inputs[1:]]
    elif op.type == "RESHAPE":
        shape = (*op.outputs[0].shape[:-1], width)
        inputs[1:], options = [constant(shape)], {**options, "new_shape": shape}
    elif op.type in elementwise.OPERATORS or OPERATORS[op.type].weights:
        old = _width(op.outputs[0])
        inputs = [_resized(t, -1, width) if t and t.constant and _width(t) == old else t for t in inputs]
    outputs = (_resized(op.outputs[0], -1, width),) if writes else op.outputs
    return op.replace(inputs=tuple(inputs), outputs=outputs, options=options)


def rewidened(graph: Graph, old: int, new: int) -> Graph:
    """The graph with `new` channels wherever it has `old` by choice. The weights that change are made up."""
    values = free_widths(graph).get(old, set())
    nodes = (
        node if values.isdisjoint((*node.inputs, *node.outputs)) else node._replace(op=with_width(node, values, new))
        for node in graph.nodes
    )
    return graph._replace(nodes=tuple(nodes))
