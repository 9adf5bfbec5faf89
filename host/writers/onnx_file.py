"""Writes a graph as an ONNX file, as an exporter would: images in NCHW, and int8 as QDQ."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from host.writers import Unwritable
from host.writers import onnx_proto as encode
from host.writers.onnx_layers import LAYERS
from host.writers.onnx_operators import OPERATORS, Operand
from predictor.graph import NO_ID, Graph, Operation, Shape, Tensor
from predictor.lowering.runtimes import in_half_precision
from predictor.lowering.transposes import as_planes
from predictor.operators.planar import PLANAR
from predictor.readers import onnx_proto as proto
from protocol import Fill, Piece

# The oldest with layer norm as one operator. ONNX Runtime has read it since 1.13, before JetPack 5's wheels.
OPSET, _IR_VERSION = 17, 8
SPELLINGS = {**OPERATORS, **LAYERS}


def write(graph: Graph) -> tuple[Piece, ...]:
    return File().finish(as_planes(in_half_precision(graph)))


class File:
    def __init__(self) -> None:
        self._nodes: list[bytes] = []
        self._weights: list[Piece] = []
        self._inputs: list[bytes] = []
        self._literals: dict[tuple, str] = {}
        self._opsets = {"": OPSET}
        self._count = itertools.count()
        self.overridable = False  # whether the weights that are added next are also inputs

    def finish(self, graph: Graph) -> tuple[Piece, ...]:
        values = {port.id: Operand(port.name, port.tensor) for port in graph.inputs}
        self._inputs += [_declaration(operand) for operand in values.values()]
        read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        for op, inputs, outputs, _ in graph.nodes:
            if outputs and read.isdisjoint(outputs):
                continue
            operands = [t and Operand("" if i == NO_ID else values[i].name, t) for i, t in zip(inputs, op.inputs)]
            values.update(zip(outputs, map(Operand, self._operation(op, operands), op.outputs)))
        body = [
            b"".join(self._nodes) + encode.field(proto.GRAPH_NAME, "lathost"),
            *self._weights,
            encode.repeated(proto.GRAPH_INPUT, self._inputs),
            encode.repeated(proto.GRAPH_OUTPUT, (_declaration(values[value]) for value in graph.outputs)),
        ]
        opsets = (encode.field(1, domain) + encode.field(2, version) for domain, version in self._opsets.items())
        head = encode.field(proto.MODEL_IR_VERSION, _IR_VERSION) + encode.repeated(proto.MODEL_OPSET, opsets)
        return encode.joined([head, *encode.nested(proto.MODEL_GRAPH, body)])

    def _operation(self, op: Operation, operands: list[Any]) -> Sequence[str]:
        if op.native and "opset" in op.native:
            self._opsets[op.native["domain"]] = op.native["opset"]
            outputs = [self._name() for _ in op.outputs]
            inputs = [self.operand(each) for each in operands]
            self._nodes.append(encode.node(op.type, inputs, outputs, op.native["attributes"], op.native["domain"]))
            return outputs
        spelling = SPELLINGS.get(op.type.removeprefix(PLANAR))
        if spelling is None or any(t and t.quantization and t.dtype == "int16" for t in (*op.inputs, *op.outputs)):
            raise Unwritable(f"lathost cannot write {op.type} in this precision as ONNX")
        self.overridable = "overridable" in op.options or op.type.startswith(PLANAR)
        converts = op.type in ("QUANTIZE", "DEQUANTIZE", "REORDER")
        if not converts:
            operands = [each and (self.dequantized(each) if each.name else each) for each in operands]
        made = spelling(self, op, *operands)
        names = [made] if isinstance(made, str) else made
        # A quantiser leaves a layer's clamp to the range of its output.
        if (activation := op.options.get("activation")) and not op.outputs[0].quantization:
            names = [self.activate(names[0], activation, op.outputs[0])]
        return names if converts else [self.quantized(name, tensor) for name, tensor in zip(names, op.outputs)]

    def _name(self) -> str:
        return f"v{next(self._count)}"

    def add_all(self, type: str, count: int, *inputs: str | Operand | None, **attributes: Any) -> list[str]:
        names = [each if isinstance(each, str) else self.operand(each) for each in inputs]
        outputs = [self._name() for _ in range(count)]
        encoded = [encode.attribute(name, value) for name, value in attributes.items()]
        while names and not names[-1]:
            names.pop()
        self._nodes.append(encode.node(type, names, outputs, encoded, ""))
        return outputs

    def add(self, type: str, *inputs: str | Operand | None, **attributes: Any) -> str:
        return self.add_all(type, 1, *inputs, **attributes)[0]

    def literal(self, values: Any, dtype: str = "int64") -> str:
        array = np.asarray(values, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._literals:
            self._literals[key] = self._name()
            self._weights += encode.initializer(self._literals[key], *key)
        return self._literals[key]

    def number(self, value: float, like: Tensor) -> str:
        """A scalar of the type that `like` is computed in."""
        return self.literal(value, "float32" if like.quantization else like.dtype)

    def stored(self, tensor: Tensor, shape: Shape, dtype: str) -> str:
        values, name = tensor.constant, self._name()
        assert values is not None
        made_up = Fill(tensor.size, dtype, values.low, values.high, len(self._weights))
        self._weights += encode.initializer(name, dtype, shape, bytes(values.data) if tensor.is_known else made_up)
        if self.overridable:
            self._inputs.append(encode.value_info(name, dtype, shape))
        return name

    def weight(self, tensor: Tensor, shape: Shape, axis: int = 0) -> str:
        """A layer's weights or bias, in ONNX's order of axes. Their values do not follow, as none changes the time."""
        name, scales = self.stored(tensor, shape, tensor.dtype), tensor.quantization
        if scales is None:
            return name
        each = () if scales.axis is None else shape[axis : axis + 1]
        scale, zero = np.full(each, scales.scale), np.full(each, scales.zero_point)
        return self.add(
            "DequantizeLinear", name, self.literal(scale, "float32"), self.literal(zero, tensor.dtype), axis=axis
        )

    def operand(self, operand: Operand | None) -> str:
        if operand is None or operand.name:
            return operand.name if operand else ""
        tensor = operand.tensor
        if tensor.constant is None:
            raise Unwritable("ONNX keeps no state between runs")
        name = self.stored(tensor, tensor.shape, encode.stored_as(tensor.dtype))
        return self.dequantized(Operand(name, tensor)).name

    def _scale(self, tensor: Tensor) -> tuple[str, str]:
        assert tensor.quantization is not None
        scale, zero_point, _ = tensor.quantization
        return self.literal(scale, "float32"), self.literal(zero_point + 128 * (tensor.dtype == "int8"), "uint8")

    def dequantized(self, operand: Operand) -> Operand:
        if operand.tensor.quantization is None:
            return operand
        return operand._replace(name=self.add("DequantizeLinear", operand.name, *self._scale(operand.tensor)))

    def quantized(self, name: str, tensor: Tensor) -> str:
        return self.add("QuantizeLinear", name, *self._scale(tensor)) if tensor.quantization else name

    def activate(self, name: str, activation: str, tensor: Tensor) -> str:
        if activation in ("relu", "tanh"):
            return self.add(activation.title(), name)
        low, high = {"relu6": (0, 6), "relu_0_to_1": (0, 1)}.get(activation, (-1, 1))
        return self.add("Clip", name, self.number(low, tensor), self.number(high, tensor))


def _declaration(operand: Operand) -> bytes:
    return encode.value_info(operand.name, encode.stored_as(operand.tensor.dtype), operand.tensor.shape)
