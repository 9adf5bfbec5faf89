"""Finds the channel counts that a network's author is free to choose, and changes them."""

from __future__ import annotations

from typing import Dict, Optional

from .graph import NO_ID, Constant, Graph, Node, Operation, Shape, Tensor, constant
from .operators import row_of
from .operators.row import Kind

# The values of one width. For each, whether the node that writes it sees planes, with the channels second.
Values = Dict[int, bool]


def _has_channels_last(op: Operation) -> bool:
    """True of window operators even where an ONNX model's other operators see planes."""
    return row_of(op).reads_pixels or op.type == "REORDER"


def _keeps_width(op: Operation) -> bool:
    """Whether it treats every channel alike, so that its output is as wide as its input."""
    row = row_of(op)
    return (row.kind is not Kind.OTHER and not row.mixes_channels) or op.type == "REORDER"


def _axis(op: Operation, tensor: Tensor, planes: bool) -> Optional[int]:
    """Where one of the operation's tensors has its channels. None if it is broadcast along them."""
    lacking = len(op.outputs[0].shape) - len(tensor.shape) if row_of(op).kind is Kind.ELEMENTWISE else 0
    axis = 1 - lacking if planes else len(tensor.shape) - 1
    return axis if 0 <= axis < len(tensor.shape) else None


def _width(op: Operation, tensor: Tensor, planes: bool = False) -> int:
    axis = _axis(op, tensor, planes)
    return 1 if axis is None else tensor.shape[axis]


def _fed(node: Node) -> list[tuple[int, Tensor]]:
    return [(value, tensor) for value, tensor in zip(node.inputs, node.op.inputs) if value != NO_ID]


def _seen_as_planes(graph: Graph) -> dict[int, bool]:
    """For each value that a node writes, whether that node sees planes."""
    planes: dict[int, bool] = {}
    written: dict[int, Shape] = {}
    for node in graph.nodes:
        # An image that a node reads in another shape than it was written in has changed from one view to the other.
        views = (planes[value] != (tensor.shape != written[value]) for value, tensor in _fed(node) if value in planes)
        planes.update(dict.fromkeys(node.outputs, not _has_channels_last(node.op) and any(views)))
        written.update(zip(node.outputs, (tensor.shape for tensor in node.op.outputs)))
    return planes


def _mixes(node: Node, planes: bool, widths: dict[int, int]) -> bool:
    op = node.op
    if not row_of(op).mixes_channels or node.inputs[1] != NO_ID or (planes and len(op.inputs[0].shape) > 2):
        return False
    depth = _width(op, op.inputs[0])
    may_be_padded = op.type == "CONV_2D"
    return depth == _width(op, op.inputs[1]) and (may_be_padded or depth == widths.get(node.inputs[0], depth))


def _tied(node: Node, planes: bool, widths: dict[int, int]) -> Optional[list[int]]:
    """The values that must stay as wide as the node's output, or None if lathost cannot change its width."""
    if not _keeps_width(node.op):
        return None
    width = widths[node.outputs[0]]
    fed = [(value, _width(node.op, tensor, planes)) for value, tensor in _fed(node)]
    same = [value for value, each in fed if each == width]
    fits = all(each in (width, 1) and each == widths.get(value, each) for value, each in fed)
    return same if same and fits else None


def free_widths(graph: Graph) -> dict[int, Values]:
    """Each width with the values that have it by choice, not because an input, an output or an operator fixes it."""
    planes = _seen_as_planes(graph)
    widths: dict[int, int] = {}
    ties: dict[int, list[int]] = {}
    fixed = [*(port.id for port in graph.inputs), *graph.outputs]
    for node in graph.nodes:
        sees_planes = any(planes[value] for value in node.outputs)
        widths.update(zip(node.outputs, (_width(node.op, tensor, sees_planes) for tensor in node.op.outputs)))
        tied = _tied(node, sees_planes, widths)
        for value in tied or ():
            ties.setdefault(value, []).append(node.outputs[0])
            ties.setdefault(node.outputs[0], []).append(value)
        if tied is None and not _mixes(node, sees_planes, widths):
            fixed += [*node.inputs, *node.outputs]
    while fixed:
        value = fixed.pop()
        widths.pop(value, None)
        fixed += ties.pop(value, ())
    free: dict[int, Values] = {}
    for value, width in widths.items():
        free.setdefault(width, {})[value] = planes[value]
    return free


def _resized(tensor: Tensor, axis: Optional[int], width: int) -> Tensor:
    assert axis is not None
    shape = list(tensor.shape)
    shape[axis] = width
    values = tensor.constant and (Constant() if tensor.dtype.startswith("float") else Constant(low=1, high=100))
    return tensor._replace(shape=tuple(shape), constant=values)


def with_width(node: Node, values: Values, width: int) -> Operation:
    """The node's operation once `values`, which are one entry of `free_widths`, are `width` wide."""
    op, writes, planes = node.op, node.outputs[0] in values, values.get(node.outputs[0], False)

    def resized(tensor: Tensor) -> Tensor:
        return _resized(tensor, _axis(op, tensor, planes), width)

    inputs = [resized(tensor) if value in values else tensor for value, tensor in zip(node.inputs, op.inputs)]
    outputs = (resized(op.outputs[0]),) if writes else op.outputs
    options = op.options
    if row_of(op).mixes_channels:
        if node.inputs[0] in values:
            inputs[1] = _resized(inputs[1], -1, width)
        if writes:
            inputs[1:] = [tensor and _resized(tensor, 0, width) for tensor in inputs[1:]]
    elif op.type == "RESHAPE":
        inputs[1:], options = [constant(outputs[0].shape)], {**options, "new_shape": outputs[0].shape}
    elif row_of(op).kind is Kind.ELEMENTWISE or row_of(op).weights:
        old = _width(op, op.outputs[0], planes)
        inputs = [resized(t) if t and t.constant and _width(op, t, planes) == old else t for t in inputs]
    return op.replace(inputs=tuple(inputs), outputs=outputs, options=options)


def rewidened(graph: Graph, old: int, new: int) -> Graph:
    """The graph with `new` channels wherever it has `old` by choice. The weights that change are made up."""
    values = free_widths(graph).get(old, {})
    nodes = (
        node
        if values.keys().isdisjoint((*node.inputs, *node.outputs))
        else node._replace(op=with_width(node, values, new))
        for node in graph.nodes
    )
    return graph._replace(nodes=tuple(nodes))
