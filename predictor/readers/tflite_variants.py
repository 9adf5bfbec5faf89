"""Finds what a .tflite operator has that the sweep's do not. Whatever is not listed here as priced makes a variant."""

from __future__ import annotations

from typing import Iterator

from ..graph import UNKNOWN_FORM, Graph, Operation
from ..operators import ONCE_ONLY, OPERATORS, row_of
from ..operators.row import Kind, Operator, operand
from ..variants import COMPUTED_WEIGHTS, FLOAT16_ARITHMETIC, IN_BLOCKS, as_variant, stored_weights, with_checksum

# Options that a quantity reads, that only say what the operands' shapes and types do, or that are constants in the
# arithmetic. Any other must have the schema's default of zero.
PRICED_OPTIONS = frozenset(
    {
        *("stride", "dilation", "window", "padding", "depth_multiplier", "block_size", "axis", "radius", "approximate"),
        *("keep_dims", "keep_num_dims", "adj_x", "adj_y", "align_corners", "half_pixel_centers", "time_major"),
        *("begin_mask", "end_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask", "offset"),
        *("new_shape", "squeeze_dims", "num_splits", "num", "values_count"),
        *("output_type", "out_type", "in_data_type", "out_data_type", "quantized_bias_type"),
        *("alpha", "beta", "bias", "cell_clip", "proj_clip", "pot_scale_int16", "trips", "replanned"),
        *("stride_d", "dilation_d_factor", "seq_dim", "batch_dim", "batch_dims", "seed", "seed2", "idx_out_type"),
        *("boundaries", "min", "max", "num_bits", "narrow_range", "validate_indices", "mode", "reverse"),
        "asymmetric_quantize_inputs",
        "activation",  # and `_options` looks at its value
    }
)
_CLAMPS = (None, "relu", "relu6", "relu_n1_to_1")
_ACTIVATIONS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": ("tanh",), "CONCATENATION": (None,), "L2_NORMALIZATION": (None,)}
# By the type of a layer's data: the types that its weights are swept in, and the type of its bias.
_WEIGHTS = {"float32": ("float32", "int8"), "int8": ("int8",), "uint8": ("uint8",), "int16": ("int8",)}
_BIASES = {"float32": "float32", "int8": "int32", "uint8": "int32", "int16": "int64"}
# The optional parts of an LSTM, each with an operand that only it has.
_LSTM_PARTS = {"peepholes": 10, "projection": 16, "layer norm": 21}
# Like views, these compute nothing, in whichever precision the model asks for.
_PASSING = {"WHILE", "ASSIGN_VARIABLE", "READ_VARIABLE", *ONCE_ONLY}


def with_variants(graph: Graph, float16_arithmetic: bool) -> Graph:
    """`float16_arithmetic` is whether the model's metadata asks for that."""
    nodes = []
    for node in graph.nodes:
        op, row = node.op, OPERATORS.get(node.op.type)
        if row is None and op.type not in _PASSING:
            custom = (op.native or {}).get("custom_options", b"")
            options = {name: value for name, value in op.options.items() if not isinstance(value, Graph)}
            op = with_checksum(op, (options, bytes(custom[:4096])))
        found = [*_options(op), *_types(op, row), *stored_weights(op, row.weights)] if row else []
        computes = op.type not in _PASSING and row_of(op).kind is not Kind.VIEW
        if float16_arithmetic and computes and any(t.dtype == "float32" for t in op.outputs):
            found.append(FLOAT16_ARITHMETIC)
        nodes.append(node._replace(op=as_variant(op, found)) if found or op is not node.op else node)
    return graph._replace(nodes=tuple(nodes))


def _options(op: Operation) -> Iterator[str]:
    if op.type == "TFLite_Detection_PostProcess":  # its quantities read those that set its work
        return
    yield from (f"{name}={value}" for name, value in op.options.items() if value and name not in PRICED_OPTIONS)
    if "activation" in op.options and op.options["activation"] not in _ACTIVATIONS.get(op.type, _CLAMPS):
        yield f"activation={op.options['activation']}"
    if op.type == "SOFTMAX" and op.options.get("beta", 1.0) != 1.0:
        yield "beta other than 1"
    if op.type == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from (name for name, index in _LSTM_PARTS.items() if operand(op.inputs, index))
        if op.inputs[1] is None:
            yield "coupled gates"


def _types(op: Operation, row: Operator) -> Iterator[str]:
    data = operand(op.inputs, row.data)
    if data is None:
        return
    if op.outputs and op.outputs[0].dtype != data.dtype and not row.converts and not row.result_type:
        yield f"{op.outputs[0].dtype} output"
    for scales in (tensor.quantization for tensor in op.inputs if tensor and tensor.quantization):
        if scales.block_size or scales.form == UNKNOWN_FORM:
            yield IN_BLOCKS if scales.block_size else "unknown quantisation"
    if not row.weights:
        return
    weights = op.inputs[row.weights[0]]
    if op.type == "BATCH_MATMUL" and weights.constant is None and weights.dtype == data.dtype:
        return
    if weights.constant is None:
        yield COMPUTED_WEIGHTS
    # Four bits are a precision of their own.
    if weights.dtype not in (*_WEIGHTS.get(data.dtype, (data.dtype,)), "int4"):
        yield f"{weights.dtype} weights"
    bias = None if row.bias is None else operand(op.inputs, row.bias)
    if bias and bias.dtype != _BIASES.get(data.dtype, bias.dtype):
        yield f"{bias.dtype} bias"
    elif bias and bias.constant is None and weights.constant:
        yield "computed bias"
    elif not bias and row.kind is Kind.CONVOLUTION:
        yield "no bias"
