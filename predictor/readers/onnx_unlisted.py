"""Keeps an ONNX node as it is, so that `sweep --for` can time it: a variant, or an operator with no rule."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Optional, Sequence

from ..building import Value
from ..errors import ModelError
from ..graph import UNKNOWN, Operation, Tensor
from ..operators import OPERATORS
from ..variants import with_checksum
from . import onnx_proto as proto
from .onnx_call import Call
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
    if not _are_fixed(outputs):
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


def definition(call: Call, node: Message, operands: list[Any]) -> Message:
    """The function by which the standard defines the node's operator, which only the onnx package holds."""
    with _asking_onnx(call) as onnx:
        schema = onnx.defs.get_schema(call.type, call.opset)
        opset = max(
            each
            for each in (*schema.context_dependent_function_opset_versions, *schema.function_opset_versions)
            if each <= call.opset
        )
        if not schema.has_context_dependent_function:
            return Message(schema.get_function_with_opset_version(opset))
        types = [(_type_of(onnx, value) if value else onnx.TypeProto()).SerializeToString() for value in operands]
        # Inside another function, the node's own attributes are only references.
        names = node.texts(proto.NODE_INPUT), node.texts(proto.NODE_OUTPUT)
        resolved = onnx.helper.make_node(call.type, *names, **call.attributes).SerializeToString()
        return Message(schema.get_context_dependent_function_with_opset_version(opset, resolved, types))


def _inferred(call: Call, node: Message, operands: list[Any], opset: int) -> list[Optional[Tensor]]:
    named = {name: value for name, value in zip(node.texts(proto.NODE_INPUT), operands) if value}
    known = {name: value.tensor.values for name, value in named.items() if value.tensor.is_known}
    with _asking_onnx(call) as onnx:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(call.type, opset, node.text(proto.NODE_DOMAIN)),
            onnx.NodeProto.FromString(bytes(node.data)),
            {name: _type_of(onnx, value) for name, value in named.items()},
            {name: onnx.numpy_helper.from_array(values) for name, values in known.items()},
        )
    infos = (onnx.ValueInfoProto(type=found.get(name)).SerializeToString() for name in node.texts(proto.NODE_OUTPUT))
    return [proto.declared(Message(info)) for info in infos]


def _type_of(onnx: Any, value: Value) -> Any:
    return onnx.helper.make_tensor_type_proto(TYPE_CODES[proto.type_in_file(value.tensor)], value.shape)


@contextmanager
def _asking_onnx(call: Call) -> Iterator[Any]:
    try:
        import onnx
    except ImportError as error:
        raise ModelError(
            f"only the onnx package knows the shape that {call.type[:80]} gives\n  Run: pip install onnx",
            may_still_run=True,
        ) from error
    try:
        yield onnx
    except Exception as error:  # its errors have no common base
        raise ValueError("lathost has no rule for the shape of its output, and the file does not fix it") from error
