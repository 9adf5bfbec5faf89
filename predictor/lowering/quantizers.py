"""Gives a float graph the form that its runtime's own quantiser writes by default."""

from __future__ import annotations

from typing import Any, Optional

from ..building import GraphBuilder, Value, fixed, made_up, operation
from ..graph import NO_ID, UNSIGNED, Constant, Graph, Operation, Quantization, Tensor
from ..operators import row_of
from ..precision import WEIGHT_SCALE, convert
from ..variants import dequantized
from .draft import Draft, rewrite
from .quantization import merge_newer_kernels, merge_qdq, quantized
from .transposes import as_planes

# From the default policy of ai-edge-quantizer 0.10. It leaves any other operator in float.
_IN_16_BITS = frozenset(
    {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "SOFTMAX"),
        *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MEAN", "SUM", "REDUCE_MIN"),
        *("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "EQUAL", "NOT_EQUAL", "SELECT", "SELECT_V2"),
        *("RELU", "GELU", "LOGISTIC", "TANH", "SQRT", "RSQRT"),
        *("RESHAPE", "TRANSPOSE", "CONCATENATION", "SPLIT", "PACK", "UNPACK", "SLICE", "STRIDED_SLICE", "GATHER"),
        *("GATHER_ND", "BROADCAST_TO", "DYNAMIC_UPDATE_SLICE", "PAD", "PADV2", "MIRROR_PAD"),
    }
)
_AI_EDGE_QUANTIZER = {
    "int8": _IN_16_BITS | {"SQUARED_DIFFERENCE", "HARD_SWISH", "SPACE_TO_DEPTH"},
    "int16": _IN_16_BITS,
    "dynamic": frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}),
    "int4": frozenset({"CONV_2D", "FULLY_CONNECTED"}),
}

# From the registries of onnxruntime.quantization 1.32. It quantises all that these operators read and write,
_ALWAYS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "Conv", "ConvTranspose"),
    *("ADD", "MUL", "LOGISTIC", "LEAKY_RELU", "SOFTMAX", "Softmax", "SELECT_V2", "CUMSUM", "ARG_MAX"),
    *("LAYER_NORM", "INSTANCE_NORM", "BATCH_NORM", "CONCATENATION", "SPLIT", "SPLIT_V", "PAD", "PADV2", "MIRROR_PAD"),
}
# and what these write, if what they read is quantised. A clamp then becomes the range of that value.
_PASSING_ON = {
    *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "GatherElements", "TOPK_V2", "Resize"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_CLAMPS = ("RELU", "RELU6")
_DYNAMIC = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
_BLOCK_SIZE = 128  # of MatMulNBitsQuantizer


def for_litert(graph: Graph, precision: str) -> Graph:
    return convert(graph, precision, _AI_EDGE_QUANTIZER.get(precision))


def for_onnx_runtime(graph: Graph, precision: str) -> Graph:
    """`int8` is the signed form that `quantize_static` writes by default, and `uint8` has unsigned activations."""
    if precision in ("int8", "uint8"):
        return merge_newer_kernels(merge_qdq(_with_pairs(as_planes(graph), precision)))
    if precision == "int4":
        return rewrite(graph, _as_packed_product)
    return convert(graph, precision, _DYNAMIC if precision == "dynamic" else None)


def packed_product(
    draft: GraphBuilder, x: Value, units: int, block_size: int, has_zero_points: bool, **options: int
) -> Value:
    """A MatMulNBits with made-up weights."""
    bits, blocks = options.get("bits", 4), -(-x.channels // block_size)
    values = Tensor((units, blocks, block_size * bits // 8), "uint8", Constant(low=0, high=255))
    zeros = [values._replace(shape=(units, -(-blocks * bits // 8)))] if has_zero_points else []
    sizes: dict[str, Any] = {"K": x.channels, "N": units, "block_size": block_size, "bits": bits}
    return draft.apply("MatMulNBits", x, values, made_up(x, units, blocks), *zeros, **{**sizes, **options})


def _as_packed_product(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """The quantiser takes a MatMul but no Gemm, which is a product of two matrices with a bias."""
    if op.type != "FULLY_CONNECTED" or operands[1].id != NO_ID or op.inputs[0].dtype != "float32":
        return None
    x, weights, bias, *_ = *operands, None
    if bias and len(x.shape) == 2:
        return None
    x = draft.reshape(x, (*op.outputs[0].shape[:-1], weights.channels))
    x = packed_product(draft, x, weights.shape[0], _BLOCK_SIZE, has_zero_points=True)
    return [draft.apply("RELU", x) if op.options.get("activation") else x]


def _with_pairs(graph: Graph, dtype: str) -> Graph:
    """With a QUANTIZE and a DEQUANTIZE after each value that the quantiser takes, and its layers' weights in 8 bits."""
    chosen, removed = _chosen(graph)
    draft = Draft()

    def paired(old: int, value: Value) -> Value:
        if old not in chosen or value.tensor.dtype != "float32":
            return value
        narrowing = operation("QUANTIZE", [value.tensor]).replace(outputs=(quantized(value.shape, dtype),))
        return draft.apply("DEQUANTIZE", *draft.append(narrowing, [value]), dtype="float32")

    values = {port.id: paired(port.id, draft.feed(port.name, port.tensor)) for port in graph.inputs}
    for index, (op, inputs, outputs, draft.name) in enumerate(graph.nodes):
        if op.type in _ALWAYS:
            op = op.replace(inputs=tuple(_stored(op, position, dtype) for position in range(len(inputs))))
        operands = [values[i] if i != NO_ID else t and fixed(t) for i, t in zip(inputs, op.inputs)]
        results = operands[:1] if index in removed else draft.append(op, operands)
        values.update(zip(outputs, map(paired, outputs, results)))
    return draft.graph([values[value] for value in graph.outputs], graph.form, graph.repeated_weight_bytes)


def _chosen(graph: Graph) -> tuple[set[int], set[int]]:
    """The values that get a pair, and the indices of the clamps that are removed."""
    readers = graph.readers()
    chosen: set[int] = set()
    removed: set[int] = set()
    # A window operator stands between two REORDER nodes. The file has only the values outside those.
    reorders = [node for node in graph.nodes if node.op.type == "REORDER"]
    outside = {node.outputs[0]: node.inputs[0] for node in reorders if node.op.options["packs"]}
    outside.update((node.inputs[0], node.outputs[0]) for node in reorders if not node.op.options["packs"])
    for index, node in enumerate(graph.nodes):
        inputs, outputs = ([outside.get(value, value) for value in side] for side in (node.inputs, node.outputs))
        if node.op.type in _ALWAYS or "whole" in node.op.options:
            chosen.update(inputs, outputs)
        elif node.op.type in (*_PASSING_ON, *_CLAMPS) and inputs[0] in chosen:
            chosen.update(outputs)
            if node.op.type in _CLAMPS and len(readers[inputs[0]]) == 1:
                chosen.remove(inputs[0])
                removed.add(index)
    return chosen, removed


def _stored(op: Operation, position: int, dtype: str) -> Optional[Tensor]:
    """Weights are signed, a bias has 32 bits, and any other constant is stored as an activation is."""
    tensor, row = op.inputs[position], row_of(op)
    if tensor is None or tensor.constant is None or tensor.dtype != "float32":
        return tensor
    kind = "int32" if position == row.bias else "int8" if position in row.weights else dtype
    scales = Quantization(WEIGHT_SCALE, form=UNSIGNED if kind == "uint8" else "")
    return dequantized(Tensor(tensor.shape, kind, Constant(low=1, high=100), scales), "float32")
