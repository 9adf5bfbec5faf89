"""Changes a graph's layout: wraps each window operator in transposes, then pushes them on until they cancel."""

from __future__ import annotations

import itertools
from typing import Any, Optional, Sequence

from ..building import Value, fixed, ints
from ..graph import NO_ID, Constant, Graph, Node, Operation, Port, Shape, constant, graph_of
from ..operators import OPERATORS, row_of
from ..operators.row import Kind
from .draft import Draft, holds, rewrite

# A transpose that only changes the layout says which way. Those out of a window operator are pushed on.
_IN, _OUT = "in", "out"
# By the axis that they put the channels on, the two changes of layout: of an image, and of one with grouped channels.
_ORDERS = {1: ([0, 3, 1, 2], [0, 3, 4, 1, 2]), 3: ([0, 2, 3, 1], [0, 3, 4, 1, 2])}


def to_pixels(draft: Draft, x: Value) -> Value:
    """A plane-form image, or a line as an image of height 1, as a window operator reads it."""
    batch, channels, *space = x.shape
    if len(space) not in (1, 2):
        raise ValueError(f"lathost has no rule for windows in {len(space)} dimensions")
    return draft.apply("REORDER", x, shapes=[(batch, *(1, *space)[-2:], channels)], packs=True)


def to_planes(draft: Draft, x: Value, rank: int = 4) -> Value:
    batch, height, width, channels = x.shape
    return draft.apply("REORDER", x, shapes=[(batch, channels, *(height, width)[4 - rank :])], packs=False)


def as_pixels(graph: Graph) -> Graph:
    """A plane-form graph with NHWC images throughout, its own inputs and outputs included."""
    if holds(graph, "REORDER"):
        graph = _settle(rewrite(_fed_in_order(graph, [0, 2, 3, 1]), _unwrap))
    return graph._replace(form="pixels")


def as_planes(graph: Graph) -> Graph:
    """The graph as an ONNX file would hold it."""
    if graph.form == "pixels" and any(_reads_pixels(node.op) for node in graph.nodes):
        graph = _settle(rewrite(_fed_in_order(graph, [0, 3, 1, 2]), _wrap))
    return graph._replace(form="planes")


def on_planes(graph: Graph) -> Graph:
    """A graph of operators that take any layout, with its NHWC inputs turned into NCHW."""
    return _settle(_fed_in_order(graph, [0, 3, 1, 2]))


def on_pixels(op: Operation) -> Operation:
    """An operator that takes any layout, as it is when its images are NHWC and not NCHW."""
    inputs = tuple(index if tensor and not tensor.constant else NO_ID for index, tensor in enumerate(op.inputs))
    alone = graph_of(Node(op, inputs, tuple(range(len(inputs), len(inputs) + len(op.outputs)))))
    moved = rewrite(_fed_in_order(alone, [0, 2, 3, 1]), _sink)
    return next(node.op for node in moved.nodes if node.op.type == op.type)


def _fed_in_order(graph: Graph, order: list[int]) -> Graph:
    """With its images arriving in another layout. Not if it transposes any itself: its inputs may be in either."""
    if any(node.op.type == "TRANSPOSE" and len(node.op.inputs[0].shape) == 4 for node in graph.nodes):
        return graph
    back = constant([order.index(axis) for axis in range(4)])
    spare = itertools.count(max((value for value, _ in graph.tensors()), default=0) + 1)
    ports, first = [], []
    for port in graph.inputs:
        if len(port.tensor.shape) == 4:
            fed = Port(port.name, next(spare), port.tensor._replace(shape=_permuted(port.tensor.shape, order)))
            op = Operation("TRANSPOSE", (fed.tensor, back), (port.tensor,), {"layout": _OUT})
            first.append(Node(op, (fed.id, NO_ID), (port.id,)))
            port = fed
        ports.append(port)
    return graph._replace(nodes=(*first, *graph.nodes), inputs=tuple(ports))


def _unwrap(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    if op.type != "REORDER":
        return None
    x, shape = operands[0], op.outputs[0].shape
    if op.options["packs"]:
        return [draft.reshape(draft.transpose(x, (0, *range(2, len(x.shape)), 1), layout=_IN), shape)]
    x = draft.reshape(x, (shape[0], *shape[2:], shape[1]))
    return [draft.transpose(x, (0, len(shape) - 1, *range(1, len(shape) - 1)), layout=_OUT)]


def _reads_pixels(op: Operation) -> bool:
    return row_of(op).reads_pixels or (op.type == "BATCH_NORM" and op.options["axis"] == 3)


def _wrap(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    if not _reads_pixels(op):
        return None
    data = OPERATORS[op.type].data
    x = draft.transpose(operands[data], (0, 3, 1, 2), layout=_IN)
    if op.type == "BATCH_NORM":
        x = draft.apply(op.type, x, *operands[1:], axis=1)
    else:
        x = to_planes(draft, draft.append(op, [*operands[:data], to_pixels(draft, x), *operands[data + 1 :]])[0])
    return [draft.transpose(x, (0, 2, 3, 1), layout=_OUT)]


def _settle(graph: Graph) -> Graph:
    """A change of layout at an edge is left to the caller, as converters do. One that moves nothing is a reshape."""
    graph = rewrite(graph, _sink, lambda draft, value: (_pending(draft, value) or (value,))[0])
    ports = {port.id: port for port in graph.inputs}
    readers = [(value, node) for node in graph.nodes for value in node.inputs if value in ports]
    others = {*graph.outputs, *(value for value, node in readers if "layout" not in node.op.options)}
    moved = {node.outputs[0]: (value, node.op.outputs[0]) for value, node in readers if value not in others}
    ports.update((value, ports[value]._replace(tensor=tensor)) for value, tensor in moved.values())
    nodes = tuple(
        node._replace(inputs=tuple(moved[value][0] if value in moved else value for value in node.inputs))
        for node in graph.nodes
        if moved.keys().isdisjoint(node.outputs)
    )
    graph = graph._replace(nodes=nodes, inputs=tuple(ports.values()))
    return rewrite(graph, _as_reshape) if any("layout" in node.op.options for node in nodes) else graph


def _moves_nothing(op: Operation) -> bool:
    kept = [axis for axis in op.inputs[1].ints if op.inputs[0].shape[axis] != 1]
    return kept == sorted(kept)


def _as_reshape(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    if op.type == "RESHAPE" or ("layout" in op.options and _moves_nothing(op)):
        source = draft.source(operands[0], "RESHAPE")
        return [draft.reshape(source[1][0] if source else operands[0], op.outputs[0].shape)]
    return None


def _pending(draft: Draft, value: Optional[Value]) -> Optional[tuple[Value, list[int]]]:
    """What a change of layout made `value` from, and its order."""
    source = draft.source(value, "TRANSPOSE")
    return (source[1][0], source[0].inputs[1].ints) if source and source[0].options.get("layout") == _OUT else None


def merge_transposes(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    source = draft.source(operands[0], "TRANSPOSE") if op.type == "TRANSPOSE" else None
    if not source:
        return None
    first = source[0].inputs[1].ints
    return [draft.transpose(source[1][0], [first[axis] for axis in op.inputs[1].ints])]


def _sink(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    if op.type in ("TRANSPOSE", "RESHAPE") and (shuffled := _shuffle_step(draft, op, operands[0])):
        return [shuffled]
    if op.type == "TRANSPOSE":
        return merge_transposes(draft, op, operands)
    if op.type == "RESHAPE":
        source = draft.source(operands[0], "RESHAPE", "TRANSPOSE")
        through = source and (source[0].type == "RESHAPE" or _moves_nothing(source[0]))
        return [draft.reshape(source[1][0], op.outputs[0].shape)] if through else None
    row = row_of(op)
    if row.kind is Kind.ELEMENTWISE or op.type == "CONCATENATION":
        whole = (v for v in operands if op.type == "CONCATENATION" or v.shape == op.outputs[0].shape)
        pending = next(filter(None, (_pending(draft, value) for value in whole)), None)
        data: Sequence[int] = range(len(operands))
    elif row.per_axis or row.axes is not None:
        data = [row.data]
        pending = _pending(draft, operands[data[0]])
    else:
        return None
    if not pending:
        return None
    order, options = pending[1], dict(op.options)
    back = [order.index(axis) for axis in range(len(order))]
    if any(not operands[i].tensor.is_known or len(operands[i].tensor.values) != len(order) for i in row.per_axis):
        return None
    if any(value for name, value in options.items() if name.endswith("_mask")):
        return None
    moved = [_before(draft, value, order, back) if i in data else value for i, value in enumerate(operands)]
    for index in row.per_axis:
        moved[index] = ints(operands[index].tensor.values[back])
    after = order
    if row.axes is not None:
        named = operands[row.axes].tensor
        axes = [order[axis] for axis in named.ints]
        moved[row.axes] = ints(axes if named.shape else axes[0])
        if len(op.outputs[0].shape) != len(order):
            kept = [axis for axis in order if axis not in axes]
            after = [sorted(kept).index(axis) for axis in kept]
    elif op.type == "CONCATENATION":
        options["axis"] = order[options.get("axis", 0)]
    outputs = tuple(
        t._replace(shape=_permuted(t.shape, [after.index(a) for a in range(len(after))])) for t in op.outputs
    )
    sunk = op.replace(inputs=tuple(value.tensor for value in moved), outputs=outputs, options=options)
    return [draft.transpose(value, after, layout=_OUT) for value in draft.append(sunk, moved)]


def _shuffle_step(draft: Draft, op: Operation, x: Value) -> Optional[Value]:
    """A channel shuffle splits the channels in two axes, swaps those and joins them, which works in either layout."""
    pending, shape = _pending(draft, x), op.outputs[0].shape
    if not pending or sorted((len(x.shape), len(shape))) not in ([4, 5], [5, 5]):
        return None
    source, order = pending
    axis = draft.source(x)[0].options.get("channels") or (1 if order[1] == 3 else 3)
    if order not in _ORDERS[axis]:
        return None
    after = _ORDERS[axis][len(shape) - 4]
    if x.shape[:axis] != shape[:axis] or x.shape[len(x.shape) - 3 + axis :] != shape[len(shape) - 3 + axis :]:
        return None
    swap = [0, 1, 2, 4, 3] if axis == 1 else [0, 2, 1, 3, 4]
    if op.type == "RESHAPE":
        source = draft.reshape(source, _permuted(shape, [after.index(each) for each in range(len(after))]))
    elif [order[each] for each in op.inputs[1].ints] == [swap[each] for each in order]:
        source = draft.transpose(source, swap)
    else:
        return None
    return draft.transpose(source, after, layout=_OUT, channels=axis)


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def _before(draft: Draft, value: Value, order: list[int], back: list[int]) -> Value:
    """The operand as it is before the change of layout."""
    pending = _pending(draft, value)
    if pending and pending[1] == order:
        return pending[0]
    if value.tensor.size == 1 and not value.shape[1:]:
        return value
    shape = (1,) * (len(order) - len(value.shape)) + value.shape
    if value.id != NO_ID:
        return draft.transpose(draft.reshape(value, shape), back, layout=_IN)
    values = value.tensor.constant
    return fixed(
        value.tensor._replace(shape=_permuted(shape, back), constant=values and Constant(None, values.low, values.high))
    )
