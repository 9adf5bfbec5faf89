"""Keeps an ONNX node as it is, so that `sweep --for` can time it: a variant, or an operator with no rule."""

from __future__ import annotations

from typing import Any, Mapping, Optional, Sequence

from ..building import Value
from ..errors import ModelError
from ..graph import UNKNOWN, Operation, Tensor
from ..operators import OPERATORS
from ..variants import with_checksum
from . import onnx_proto as proto
from .onnx_operators import Call
from .onnx_proto import TYPE_CODES
from .protobuf import Message

_LARGEST_NODE_BYTES = 1 << 20
_MOST_SETTINGS = 4  # floats in one attribute, such as the scales of an image's axes


def unlisted(
    call: Call, node: Message, operands: list[Any], annotations: Mapping[str, Optional[Tensor]], opset: int
) -> list[Value]:
    """Its outputs' shapes come from the file's annotations or, failing those, from the onnx package."""
    if len(node.data) > _LARGEST_NODE_BYTES or not call.type.isidentifier() or call.type in OPERATORS:
        raise ValueError("lathost has no rule for it")
    outputs: list[Any] = [annotations.get(name) for name in node.texts(proto.NODE_OUTPUT)]
    if call.type == "MatMulNBits":  # it is ONNX Runtime's own, so the onnx package has no schema for it
        x = operands[0].tensor
        outputs = [Tensor((*x.shape[:-1], call.attributes["N"]), x.dtype)]
    elif not _are_fixed(outputs):
        outputs = _inferred(call, node, operands, opset)
    if not _are_fixed(outputs):
        raise ValueError("the shape of its output is only known when the model runs")
    return call.draft.append(as_it_is(call, node, operands, outputs, opset), operands)


def as_it_is(call: Call, node: Message, operands: list[Any], outputs: Sequence[Tensor], opset: int) -> Operation:
    attributes = [bytes(view) for view in node.views(proto.NODE_ATTRIBUTE)]
    native = {"domain": node.text(proto.NODE_DOMAIN), "opset": opset, "attributes": attributes}
    if any(map(_may_be_weights, node.messages(proto.NODE_ATTRIBUTE))):
        native["holds_weights"] = True
    inputs = tuple(value and value.tensor for value in operands)
    return with_checksum(Operation(call.type, inputs, tuple(outputs), {}, native), sorted(attributes))


def _may_be_weights(attribute: Message) -> bool:
    is_long = len(attribute.floats(proto.FLOATS + 1)) > _MOST_SETTINGS
    return is_long or proto.TENSOR + 1 in attribute or proto.GRAPH + 1 in attribute


def _are_fixed(tensors: list[Optional[Tensor]]) -> bool:
    return bool(tensors) and all(tensor and UNKNOWN not in tensor.shape for tensor in tensors)


def _inferred(call: Call, node: Message, operands: list[Any], opset: int) -> list[Optional[Tensor]]:
    try:
        import onnx
    except ImportError as error:
        raise ModelError(
            f"only the onnx package knows the shape that {call.type[:80]} gives\n  Run: pip install onnx",
            may_still_run=True,
        ) from error
    named = {name: value.tensor for name, value in zip(node.texts(proto.NODE_INPUT), operands) if value}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(call.type, opset, node.text(proto.NODE_DOMAIN)),
            onnx.NodeProto.FromString(bytes(node.data)),
            {
                name: onnx.helper.make_tensor_type_proto(TYPE_CODES[proto.type_in_file(t)], t.shape)
                for name, t in named.items()
            },
            {name: onnx.numpy_helper.from_array(t.values) for name, t in named.items() if t.is_known},
        )
    except Exception as error:  # its errors have no common base
        raise ValueError("lathost has no rule for the shape of its output, and the file does not fix it") from error
    infos = (onnx.ValueInfoProto(type=found.get(name)).SerializeToString() for name in node.texts(proto.NODE_OUTPUT))
    return [proto.declared(Message(info)) for info in infos]
