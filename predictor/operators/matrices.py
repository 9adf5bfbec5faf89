"""Matrix products, and the recurrent layers made of them."""

from __future__ import annotations

from math import prod

from ..graph import Operation, Options, Shape
from .elementwise import broadcast
from .row import Operands, Operator, Quantities, activation, alignment, operand


def _dense_shapes(inputs: Operands, options: Options) -> list[Shape]:
    units, depth = inputs[1].shape
    if inputs[0].size % depth:
        raise ValueError(f"its weights take rows of {depth} values, which {inputs[0].size} values do not fill")
    return [(*inputs[0].shape[:-1], units) if options.get("keep_num_dims") else (inputs[0].size // depth, units)]


def _product(op: Operation, rows: int, depth: int) -> Quantities:
    weights = op.inputs[1]
    return {
        "rows": rows,
        "depth": depth,
        "alignment": alignment(op.outputs[0].shape[-1]),
        "constant_weights": weights.constant is not None,
        "per_channel": weights.quantization is not None and weights.quantization.axis is not None,
    }


def _dense(op: Operation) -> Quantities:
    depth = op.inputs[1].shape[1]
    quantities = _product(op, op.inputs[0].size // depth, depth)
    quantities["bias"] = operand(op.inputs, 2) is not None
    quantities["activation"] = activation(op)
    scales = op.inputs[1].quantization
    quantities["blocks"] = depth / scales.block_size if scales and scales.block_size else 0
    return quantities


def _matmul_shapes(inputs: Operands, options: Options) -> list[Shape]:
    left, right = inputs[0].shape, inputs[1].shape
    rows, depth = left[:-3:-1] if options.get("adj_x") else left[-2:]
    right_depth, columns = right[:-3:-1] if options.get("adj_y") else right[-2:]
    if depth != right_depth:
        raise ValueError(f"it multiplies {depth} columns by {right_depth} rows")
    return [(*broadcast(left[:-2], right[:-2]), rows, columns)]


def _matmul(op: Operation) -> Quantities:
    out = op.outputs[0].shape
    quantities = _product(op, out[-2], op.inputs[0].shape[-2 if op.options.get("adj_x") else -1])
    quantities["matrices"] = prod(out[:-2])
    quantities["right_matrices"] = prod(op.inputs[1].shape[:-2])
    quantities["left_transposed"] = bool(op.options.get("adj_x"))
    quantities["right_transposed"] = bool(op.options.get("adj_y"))
    return quantities


# Of an LSTM's 24 operands, these are the forget gate's weights on the input and on the last output.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS = 2, 6


def _lstm_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [(*inputs[0].shape[:-1], inputs[_RECURRENT_WEIGHTS].shape[1])]


def _lstm(op: Operation) -> Quantities:
    first, second, depth = op.inputs[0].shape
    time_major = bool(op.options.get("time_major"))
    steps, batch = (first, second) if time_major else (second, first)
    units, recurrent_depth = op.inputs[_RECURRENT_WEIGHTS].shape
    return {
        "steps": steps,
        "batch": batch,
        "units": units,
        "depth": depth,
        "recurrent_depth": recurrent_depth,
        "time_major": time_major,
    }


OPERATORS = {
    "FULLY_CONNECTED": Operator(
        _dense_shapes, _dense, weights=(1,), bias=2, mixes_channels=True, carries_activation=True
    ),
    "BATCH_MATMUL": Operator(_matmul_shapes, _matmul, weights=(1,), integer_kernels=("int8", "int16")),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Operator(_lstm_shapes, _lstm, weights=(_INPUT_WEIGHTS, 1, 3, 4, 5, 6, 7, 8)),
}
