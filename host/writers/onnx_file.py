"""Writes a graph as an ONNX file, as an exporter would: images in NCHW, and int8 as QDQ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from host.writers import Unwritable
from host.writers import onnx_messages as encode
from host.writers.onnx_layers import LAYERS
from host.writers.onnx_nodes import BLOCKS_IR_VERSION, BLOCKS_OPSET, IR_VERSION, OPSET, File, Operand
from host.writers.onnx_operators import OPERATORS
from host.writers.onnx_own import OWN, SINCE
from host.writers.onnx_qoperators import as_qoperator
from predictor.graph import NO_ID, UNKNOWN, Graph, Operation, Options, Tensor
from predictor.lowering.optimizer import in_half_precision
from predictor.lowering.quantization import QOPERATOR
from predictor.lowering.transposes import as_planes
from predictor.operators.planar import PLANAR
from predictor.readers import onnx_proto as proto
from predictor.readers.onnx_rules import CONTRIB_DOMAIN
from predictor.readers.protobuf import field, repeated
from predictor.variants import SIGNED_ACTIVATIONS, VARIANT, differences
from protocol import Piece

SPELLINGS = {**OPERATORS, **LAYERS, **OWN}
_SIZED_BY_VALUES = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
_GELU_OPSET = 20


def write(graph: Graph) -> tuple[Piece, ...]:
    graph = as_planes(in_half_precision(graph))
    file = File(max(_opset_for(node.op) for node in graph.nodes))
    values = {port.id: Operand(port.name, port.tensor) for port in graph.inputs}
    file.inputs += [_declaration(operand) for operand in values.values()]
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    for op, inputs, outputs, _ in graph.nodes:
        if outputs and read.isdisjoint(outputs):
            continue
        operands = [t and (Operand("", t) if i == NO_ID else _as_read(values[i], t)) for i, t in zip(inputs, op.inputs)]
        values.update(zip(outputs, map(Operand, _operation(file, op, operands), op.outputs)))
    for node in (node for node in graph.nodes if node.op.type in _SIZED_BY_VALUES):
        for value in node.outputs:
            name, tensor = values[value]
            values[value] = Operand(name, tensor._replace(shape=(UNKNOWN,) * len(tensor.shape)))
    body = [
        b"".join(encode.node(*node) for node in file.nodes) + field(proto.GRAPH_NAME, "lathost"),
        *file.weights,
        repeated(proto.GRAPH_INPUT, file.inputs),
        repeated(proto.GRAPH_OUTPUT, (_declaration(values[value]) for value in graph.outputs)),
    ]
    opsets = (field(1, domain) + field(2, version) for domain, version in file.opsets.items())
    ir_version = IR_VERSION if file.opsets[""] < BLOCKS_OPSET else BLOCKS_IR_VERSION
    head = field(proto.MODEL_IR_VERSION, ir_version) + repeated(proto.MODEL_OPSET, opsets)
    return encode.joined([head, *encode.nested(proto.MODEL_GRAPH, body)])


def _opset_for(op: Operation) -> int:
    return _GELU_OPSET if op.type == "GELU" and op.options.get("approximate") else SINCE.get(op.type, OPSET)


def _as_read(made: Operand, tensor: Tensor) -> Operand:
    """A value is dequantised with the scale that it was quantised with, or the runtime would not see the pair."""
    own, expected = made.tensor.quantization, tensor.quantization
    if own and expected:
        tensor = tensor._replace(quantization=expected._replace(scale=own.scale, zero_point=own.zero_point))
    return Operand(made.name, tensor)


def _operation(file: File, op: Operation, operands: list[Any]) -> Sequence[str]:
    if op.native and "opset" in op.native:
        return _as_it_is(file, op, op.native, operands)
    spelling = SPELLINGS.get(op.type.removeprefix(PLANAR))
    if spelling is None or any(t and t.quantization and t.dtype == "int16" for t in (*op.inputs, *op.outputs)):
        raise Unwritable(f"lathost cannot write {op.type} in this precision as ONNX")
    # Weights that can be replaced keep a float layer off the fast path. A variant stays off it by itself.
    file.overridable = "overridable" in op.options or (op.type.startswith(PLANAR) and VARIANT not in op.options)
    first = len(file.nodes)
    converts = op.type in ("QUANTIZE", "DEQUANTIZE", "REORDER")
    if op.type in ("CONCATENATION", "SELECT_V2"):
        operands = list(map(_in_another_scale, operands))
    if not converts:
        operands = [each and (file.dequantized(each) if each.name else each) for each in operands]
    made = spelling(file, op, *operands)
    names = [made] if isinstance(made, str) else made
    # A quantiser leaves a layer's clamp to the range of its output.
    if (activation := op.options.get("activation")) and not op.outputs[0].quantization:
        names = [file.activate(names[0], activation, op.outputs[0])]
    if not converts:
        names = [file.quantized(name, tensor) for name, tensor in zip(names, op.outputs)]
    if QOPERATOR in op.options and SIGNED_ACTIVATIONS in differences(op):
        file.nodes[first:] = as_qoperator(file.nodes[first:])
        file.opsets[CONTRIB_DOMAIN] = 1
    return names


def _in_another_scale(part: Operand) -> Operand:
    """A quantiser gives each part of a join or a choice its own scale, so that the runtime cannot simply copy it."""
    scales = part.tensor.quantization
    return part._replace(tensor=part.tensor._replace(quantization=scales and scales._replace(scale=scales.scale * 0.9)))


def _as_it_is(file: File, op: Operation, native: Options, operands: list[Any]) -> list[str]:
    if native.get("holds_weights"):
        raise Unwritable(f"{op.type} may hold weights in its attributes, and weights are never sent")
    file.opsets[native["domain"]] = native["opset"]
    file.overridable = False
    outputs = [file.new_name() for _ in op.outputs]
    inputs = [file.operand(each) for each in operands]
    file.nodes.append(encode.Node(op.type, inputs, outputs, native["attributes"], native["domain"]))
    return outputs


def _declaration(operand: Operand) -> bytes:
    return encode.value_info(operand.name, proto.type_in_file(operand.tensor), operand.tensor.shape)
