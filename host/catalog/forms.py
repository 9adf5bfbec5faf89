"""The forms in which quantisers store weights. Each turns a sampled kernel into one variant of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from host.catalog.draw import Draw
from predictor.graph import (
    ASYMMETRIC,
    NO_ID,
    SIGNED,
    UNSIGNED,
    Constant,
    Graph,
    Node,
    Operation,
    Quantization,
    Tensor,
    graph_of,
)
from predictor.lowering.quantization import QOPERATOR, in_form
from predictor.operators import row_of
from predictor.precision import WEIGHT_SCALE
from predictor.variants import COMPUTED_WEIGHTS, IN_BLOCKS, OF_WEIGHTS, SIGNED_ACTIVATIONS, as_variant, dequantized

STORED_AS_INT8, STORED_AS_INT4 = "weights stored as int8", "weights stored as int4"
UNSIGNED_WEIGHTS, ASYMMETRIC_WEIGHTS, FLOAT_OUTPUT = f"{UNSIGNED} weights", f"{ASYMMETRIC} weights", "float32 output"
BLOCK_SIZES = (32, 32, 64, 128, 256)
_WEIGHTS = 1  # the position of a layer's weights, and of an embedding's table


def _with_weights(op: Operation, weights: Tensor) -> Operation:
    return op.replace(inputs=(op.inputs[0], weights, *op.inputs[2:]))


def _narrow(op: Operation, dtype: str) -> Tensor:
    axis = row_of(op).weight_axis or 0
    scales = Quantization(WEIGHT_SCALE, 0, None if op.type == "BATCH_MATMUL" else axis)
    return Tensor(op.inputs[_WEIGHTS].shape, dtype, Constant(low=-100, high=100), scales)


def _stored(dtype: str, op: Operation, draw: Draw) -> Operation:
    return _with_weights(op, dequantized(_narrow(op, dtype), "float32"))


def _in_blocks(op: Operation, draw: Draw) -> Operation:
    weights = op.inputs[_WEIGHTS]
    size = draw.choice([size for size in BLOCK_SIZES if weights.shape[-1] % size == 0])
    return _with_weights(op, weights._replace(quantization=Quantization(1.0, block_size=size)))


def _looked_up_in_float(op: Operation, draw: Draw) -> Operation:
    op = _with_weights(op, _narrow(op, draw.precision))
    return op.replace(outputs=(Tensor(op.outputs[0].shape),))


def _computed(op: Operation, draw: Draw) -> Operation:
    return _with_weights(op, op.inputs[_WEIGHTS]._replace(constant=None))


def _signed(op: Operation, draw: Draw) -> Operation:
    """As one QLinear operator, which no runtime leaves in float."""
    inputs = tuple(tensor if tensor is None or tensor.constant else in_form(tensor, SIGNED) for tensor in op.inputs)
    return op.replace(inputs=inputs, outputs=(in_form(op.outputs[0], SIGNED),), options={**op.options, QOPERATOR: True})


def _of_weights(op: Operation, draw: Draw) -> Operation:
    shape = op.inputs[0].shape
    scales = Quantization(WEIGHT_SCALE, 0, draw.choice((None, 1 if len(shape) == 2 else 0)))
    return op.replace(inputs=(Tensor(shape, "int8", Constant(low=-100, high=100), scales),))


def _per_channel(op: Operation, draw: Draw) -> Operation:
    """Today's quantisers give a dense layer a scale for each unit, where earlier ones gave it one in all."""

    def scaled(tensor: Tensor | None) -> Tensor | None:
        return (
            tensor._replace(quantization=tensor.quantization._replace(axis=0))
            if tensor and tensor.quantization
            else tensor
        )

    return op.replace(inputs=(op.inputs[0], *map(scaled, op.inputs[1:]))) if draw.chance(0.6) else op


_FORMS: dict[str, Callable[[Operation, Draw], Operation]] = {
    STORED_AS_INT8: partial(_stored, "int8"),
    STORED_AS_INT4: partial(_stored, "int4"),
    UNSIGNED_WEIGHTS: lambda op, _: _with_weights(op, in_form(op.inputs[_WEIGHTS], UNSIGNED)),
    ASYMMETRIC_WEIGHTS: lambda op, _: _with_weights(op, in_form(op.inputs[_WEIGHTS], ASYMMETRIC)),
    FLOAT_OUTPUT: _looked_up_in_float,
    IN_BLOCKS: _in_blocks,
    COMPUTED_WEIGHTS: _computed,
    SIGNED_ACTIVATIONS: _signed,
    OF_WEIGHTS: _of_weights,
}


def in_its_form(graph: Graph, draw: Draw) -> Graph:
    """With the last kernel made the variant that is being drawn, if that is one of these forms."""
    op, names = graph.nodes[-1].op, [name for name in draw.variant.split(", ") if name in _FORMS]
    if op.type == "FULLY_CONNECTED" and draw.precision in ("int8", "dynamic") and not names:
        return with_last(graph, _per_channel(op, draw))
    for name in names:
        op = as_variant(_FORMS[name](op, draw), [name])
    return with_last(graph, op) if names else graph


def with_last(graph: Graph, op: Operation) -> Graph:
    """With `op` in place of its last operation. An operand that is no longer a constant is fed."""
    *others, last = graph.nodes
    spare = last.outputs[-1] + 1
    inputs = tuple(
        NO_ID if tensor is None or tensor.constant else spare + position if value == NO_ID else value
        for position, (value, tensor) in enumerate(zip(last.inputs, op.inputs))
    )
    return graph_of(*others, Node(op, inputs, last.outputs))
