"""Operators that combine the values along some axes."""

from __future__ import annotations

from typing import Any, Callable, Optional

import numpy as np

from ..graph import Operation, Options, Shape
from .row import LOGARITHMS, SIGNED_UNIT, UNIT, Kind, Operands, Operator, Quantities, alignment, axis_of, runs_of


def _axes(inputs: Operands) -> set[int]:
    return {axis_of(axis, max(len(inputs[0].shape), 1)) for axis in inputs[1].ints}


def _reduce_shapes(inputs: Operands, options: Options) -> list[Shape]:
    axes, keep = _axes(inputs), options.get("keep_dims")
    return [tuple(1 if i in axes else size for i, size in enumerate(inputs[0].shape) if keep or i not in axes)]


def _reduce(op: Operation) -> Quantities:
    """Neighbouring axes that are all reduced, or all kept, count as one."""
    source, axes = op.inputs[0], _axes(op.inputs)
    inner, groups, last, along_last = 1, 0, None, False
    for axis in reversed(range(len(source.shape))):
        if source.shape[axis] != 1:
            groups += (axis in axes) != last
            last = axis in axes
            if groups == 1:
                inner, along_last = inner * source.shape[axis], last
    return {
        "inner": inner,
        "runs": source.size / max(inner, 1),
        "reduced": source.size / max(op.outputs[0].size, 1),
        "axes": groups,
        "along_last": along_last,
        "along_first": bool(last) and not along_last,
        "spatial": len(source.shape) == 4 and axes == {1, 2},
        "keeps_dims": bool(op.options.get("keep_dims")),
        "alignment": alignment(inner),
        "leftover": inner % 16,
    }


def _rows(op: Operation) -> Quantities:
    return runs_of(op.inputs[0].size, op.inputs[0].shape[-1])


def _reducer(function: Optional[Callable[..., Any]] = None, **properties: Any) -> Operator:
    def fold(op: Operation) -> Any:
        return function and function(op.inputs[0].values, tuple(_axes(op.inputs)))

    return Operator(_reduce_shapes, _reduce, fold if function else None, kind=Kind.REDUCTION, axes=1, **properties)


def _top_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [(*inputs[0].shape[:-1], inputs[1].ints[0])] * 2


def _detection_shapes(inputs: Operands, options: Options) -> list[Shape]:
    boxes = options["max_detections"] * options["max_classes_per_detection"]
    return [(1, boxes, 4), (1, boxes), (1, boxes), (1,)]


def _detection(op: Operation) -> Quantities:
    _, anchors, classes = op.inputs[1].shape
    return {
        "anchors": anchors,
        "classes": classes,
        "detections": op.options["max_detections"],
        "per_class": bool(op.options.get("use_regular_nms")),
        "threshold": min(max(op.options["nms_score_threshold"], 0.0), 1.0),
    }


OPERATORS = {
    "MEAN": _reducer(),
    "SUM": _reducer(np.sum),
    "REDUCE_PROD": _reducer(np.prod),
    "REDUCE_MAX": _reducer(np.max, keeps_scale=True),
    "REDUCE_MIN": _reducer(np.min, keeps_scale=True),
    "REDUCE_ANY": _reducer(np.any),
    "REDUCE_ALL": _reducer(np.all),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _reducer(result_type="int32", modes={"select_last_index": 0})),
    "CUMSUM": Operator(quantities=_reduce, integer_kernels=()),
    "SOFTMAX": Operator(
        quantities=lambda op: {**_rows(op), "tempered": op.options.get("beta", 1.0) != 1.0}, output_range=UNIT
    ),
    "LOG_SOFTMAX": Operator(quantities=_rows, output_range=LOGARITHMS),
    "L2_NORMALIZATION": Operator(quantities=_rows, output_range=SIGNED_UNIT),
    "LOCAL_RESPONSE_NORMALIZATION": Operator(
        quantities=lambda op: {**_rows(op), "radius": op.options["radius"]}, reads_pixels=True, integer_kernels=()
    ),
    "TOPK_V2": Operator(_top_shapes, _rows),
    "TFLite_Detection_PostProcess": Operator(_detection_shapes, _detection, result_type="float32", integer_kernels=()),
}
