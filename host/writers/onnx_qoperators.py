"""Spells one integer kernel as a single QLinear operator, in place of a float one between conversions."""

from __future__ import annotations

from collections.abc import Sequence

from host.writers import Unwritable
from host.writers.onnx_messages import Node
from predictor.readers.onnx_rules import CONTRIB_DOMAIN

_NAMES = ("Conv", "MatMul", "Gemm")


def as_qoperator(nodes: Sequence[Node]) -> list[Node]:
    """The nodes are DequantizeLinears, one operator and its QuantizeLinear."""
    # Each float value with the three that it is made from: the integers, their scale and their zero point.
    sources = {node.outputs[0]: node.inputs for node in nodes if node.type == "DequantizeLinear"}
    kernel, result, *others = (node for node in nodes if node.type != "DequantizeLinear")
    if others or kernel.type not in _NAMES or not set(kernel.inputs) <= set(sources):
        raise Unwritable(f"lathost cannot write this {kernel.type} as one QLinear operator")
    operands = [name for value in kernel.inputs[:2] for name in sources[value]]
    bias, result_scale = [sources[value][0] for value in kernel.inputs[2:]], result.inputs[1:]
    if kernel.type == "Gemm":
        return [
            Node(
                "QGemm", [*operands, *(bias or [""]), *result_scale], result.outputs, kernel.attributes, CONTRIB_DOMAIN
            )
        ]
    return [Node(f"QLinear{kernel.type}", [*operands, *result_scale, *bias], result.outputs, kernel.attributes)]
