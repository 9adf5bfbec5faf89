"""Spells one integer kernel as a single QLinear operator, in place of a float one between conversions."""

from __future__ import annotations

from collections.abc import Sequence

from host.writers import Unwritable
from host.writers.onnx_messages import Node, attribute

CONTRIB_DOMAIN = "com.microsoft"
_IN_THE_STANDARD = ("Conv", "MatMul")
_CONTRIBUTED = ("Gemm", "Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax", "Concat")


def as_qoperator(nodes: Sequence[Node]) -> list[Node]:
    """The nodes are DequantizeLinears, one operator and its QuantizeLinear."""
    # Each float value with the three that it is made from: the integers, their scale and their zero point.
    sources = {node.outputs[0]: node.inputs for node in nodes if node.type == "DequantizeLinear"}
    kernel, result, *others = (node for node in nodes if node.type != "DequantizeLinear")
    if others or kernel.type not in (*_IN_THE_STANDARD, *_CONTRIBUTED) or not set(kernel.inputs) <= set(sources):
        raise Unwritable(f"lathost cannot write this {kernel.type} as one QLinear operator")
    has_bias = kernel.type in ("Conv", "Gemm") and len(kernel.inputs) > 2
    operands = [name for value in kernel.inputs[: 2 if has_bias else None] for name in sources[value]]
    bias = sources[kernel.inputs[2]][:1] if has_bias else []
    result_scale = result.inputs[1:]
    inputs = {
        "Concat": [*result_scale, *operands],
        "Gemm": [*operands, *(bias or [""]), *result_scale],
    }.get(kernel.type, [*operands, *result_scale, *bias])
    attributes = [*kernel.attributes, *([attribute("opset", 13)] if kernel.type == "Softmax" else [])]
    type = "QGemm" if kernel.type == "Gemm" else f"QLinear{kernel.type}"
    return [Node(type, inputs, result.outputs, attributes, "" if kernel.type in _IN_THE_STANDARD else CONTRIB_DOMAIN)]
