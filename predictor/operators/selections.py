"""Operators that pick, count or scatter values by looking at them.

How much some of them do depends on the data. Every value is taken to pass its test and to differ from all others, which
gives the largest result that the model can have. Scores and boxes are taken to be random.
"""

from __future__ import annotations

from functools import partial
from math import prod

from ..graph import Operation, Options, Shape
from .movement import with_size
from .row import Operands, Operator, Quantities, along, doublings, given_shape, operand, runs_of, same_shape


def _sorting(op: Operation) -> Quantities:
    return {"passes": doublings(op.inputs[0].size)}


def _suppression(boxes: int, lists: int, kept: float) -> Quantities:
    return {"boxes": boxes * lists, "passes": doublings(boxes), "kept": kept, "lists": lists}


def _suppression_shapes(with_scores: bool, inputs: Operands, options: Options) -> list[Shape]:
    return [*[(inputs[2].ints[0],)] * (1 + with_scores), ()]


def _tflite_suppression(op: Operation) -> Quantities:
    boxes = op.inputs[1].size
    return _suppression(boxes, 1, min(boxes, op.outputs[0].size))


def _onnx_suppression_shapes(inputs: Operands, options: Options) -> list[Shape]:
    (batch, classes, boxes), most = inputs[1].shape, operand(inputs, 2)
    return [(batch * classes * min(most.ints[0] if most else 0, boxes), 3)]


def _onnx_suppression(op: Operation) -> Quantities:
    batch, classes, boxes = op.inputs[1].shape
    return _suppression(boxes, batch * classes, op.outputs[0].shape[0] / max(batch * classes, 1))


def _onnx_unique_shapes(inputs: Operands, options: Options) -> list[Shape]:
    axis, source = options.get("axis"), inputs[0]
    count = source.size if axis is None else source.shape[axis]
    return [(count,) if axis is None else source.shape, *[(count,)] * 3]


def _onnx_unique(op: Operation) -> Quantities:
    """Along an axis it sorts whole slices."""
    axis, source = op.options.get("axis"), op.inputs[0]
    found = along((source.size,), 0) if axis is None else along(source.shape, axis)
    return {**found, "passes": doublings(found["length"])}


def _compress_shapes(inputs: Operands, options: Options) -> list[Shape]:
    condition = inputs[1]
    count = int(condition.values.sum()) if condition.is_known else condition.size
    return [with_size(inputs[0].shape, options["axis"], count) if "axis" in options else (count,)]


def _compress(op: Operation) -> Quantities:
    return along(op.outputs[0].shape, op.options.get("axis", 0))


def _segment_shapes(inputs: Operands, options: Options) -> list[Shape]:
    data, ids, count = inputs[0], inputs[1], operand(inputs, 2)
    segments = count.ints[0] if count else max(ids.ints) + 1 if ids.is_known else ids.size
    return [(segments, *data.shape[len(ids.shape) :])]


def _scatter(indices: int, updates: int, op: Operation) -> Quantities:
    """The first two arguments are those operands' positions."""
    places, size = prod(op.inputs[indices].shape[:-1]), op.inputs[updates].size
    return runs_of(size, size / max(places, 1), updates=size)


def _elements(op: Operation) -> Quantities:
    indices = op.inputs[1]
    return {**along(indices.shape, op.options.get("axis", 0)), "updates": indices.size}


def _cache_update(op: Operation) -> Quantities:
    return {**along(op.inputs[1].shape, op.options.get("axis", -2)), "updates": op.inputs[1].size}


_plain = partial(Operator, integer_kernels=())
_picking = partial(_plain, keeps_scale=True, only_moves=True)

OPERATORS = {
    "WHERE": _plain(lambda inputs, _: [(inputs[0].size, len(inputs[0].shape))], result_type="int64"),
    "UNIQUE": _plain(lambda inputs, _: [inputs[0].shape] * 2, _sorting),
    "NON_MAX_SUPPRESSION_V4": _plain(partial(_suppression_shapes, False), _tflite_suppression, result_type="int32"),
    "NON_MAX_SUPPRESSION_V5": _plain(partial(_suppression_shapes, True), _tflite_suppression, result_type="int32"),
    "SCATTER_ND": _plain(given_shape(2), partial(_scatter, 0, 1), data=1),
    "SPARSE_TO_DENSE": _picking(given_shape(1), lambda op: {"updates": op.inputs[0].size}, data=2),
    "SEGMENT_SUM": _plain(_segment_shapes),
    **{f"UNSORTED_SEGMENT_{name}": _plain(_segment_shapes) for name in ("SUM", "PROD", "MAX", "MIN")},
    # ONNX's own.
    "NonZero": _plain(lambda inputs, _: [(len(inputs[0].shape), inputs[0].size)], result_type="int64", attributes=""),
    "Unique": _plain(_onnx_unique_shapes, _onnx_unique, attributes="sorted axis"),
    "Compress": _picking(_compress_shapes, _compress, attributes="axis"),
    "NonMaxSuppression": _plain(
        _onnx_suppression_shapes, _onnx_suppression, result_type="int64", attributes="center_point_box"
    ),
    "GatherElements": _picking(lambda inputs, _: [inputs[1].shape], _elements, attributes="axis"),
    "ScatterElements": _picking(same_shape, _elements, attributes="axis reduction"),
    "ScatterND": _picking(same_shape, partial(_scatter, 1, 2), attributes="reduction"),
    "TensorScatter": _picking(same_shape, _cache_update, attributes="axis mode"),
    "Trilu": _picking(attributes="upper"),
    "ReverseSequence": _picking(same_shape, lambda op: along(op.inputs[0].shape, 1), attributes="batch_axis time_axis"),
}
