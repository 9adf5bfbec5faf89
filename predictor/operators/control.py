"""Operators that make values from nothing, keep state or steer the run."""

from __future__ import annotations

import numpy as np

from ..graph import Options, Shape
from .row import Operands, Operator, along, axis_of, given_shape


def _range_shapes(inputs: Operands, options: Options) -> list[Shape]:
    start, stop, step = (tensor.values.item() for tensor in inputs)
    return [(max(int(np.ceil((stop - start) / step)), 0),)]


def _one_hot_shapes(inputs: Operands, options: Options) -> list[Shape]:
    shape = inputs[0].shape
    axis = axis_of(options.get("axis", 0), len(shape) + 1)
    return [(*shape[:axis], inputs[1].ints[0], *shape[axis:])]


OPERATORS = {
    "SHAPE": Operator(
        lambda inputs, _: [(len(inputs[0].shape),)], fold=lambda op: op.inputs[0].shape, result_type="int32"
    ),
    "RANK": Operator(lambda inputs, _: [()], fold=lambda op: len(op.inputs[0].shape), result_type="int32"),
    "RANGE": Operator(_range_shapes, fold=lambda op: np.arange(*(tensor.values.item() for tensor in op.inputs))),
    "FILL": Operator(
        given_shape(0),
        fold=lambda op: np.full(op.outputs[0].shape, op.inputs[1].values),
        data=1,
        keeps_scale=True,
        only_moves=True,
    ),
    "BROADCAST_ARGS": Operator(
        lambda inputs, _: [(max(tensor.size for tensor in inputs),)],
        fold=lambda op: np.broadcast_shapes(*(tensor.ints for tensor in op.inputs)),
    ),
    **dict.fromkeys(
        ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"),
        Operator(given_shape(0), result_type="float32", integer_kernels=()),
    ),
    "MULTINOMIAL": Operator(
        lambda inputs, _: [(inputs[0].shape[0], inputs[1].ints[0])], result_type="int64", integer_kernels=()
    ),
    "ZEROS_LIKE": Operator(fold=lambda op: np.zeros(op.inputs[0].shape), only_moves=True),
    "ONE_HOT": Operator(
        _one_hot_shapes,
        lambda op: along(op.outputs[0].shape, op.options.get("axis", 0)),
        data=2,
        integer_kernels=(),
        only_moves=True,
    ),
    "ASSIGN_VARIABLE": Operator(lambda inputs, _: [], data=1, only_moves=True),
    # What is left of a loop once its body has been unrolled: the cost of going round.
    "WHILE": Operator(
        lambda inputs, _: [tensor.shape for tensor in inputs],
        lambda op: {"trips": op.options["trips"], "parts": len(op.inputs), "replanned": op.options["replanned"]},
    ),
}
