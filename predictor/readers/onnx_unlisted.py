"""Keeps an ONNX operator that lathost has no rule for as it is, so that `sweep --for` can time it."""

from __future__ import annotations

from typing import Any, Mapping, Optional

from ..builder import Value
from ..errors import ModelError
from ..graph import UNKNOWN, Operation, Tensor
from ..operators import OPERATORS
from . import onnx_proto as proto
from .onnx_operators import Call
from .onnx_proto import Message

_LARGEST_NODE_BYTES = 1 << 20
_CODES = {name: code for code, name in proto.DTYPES.items()}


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
    attributes = [bytes(view) for view in node.views(proto.NODE_ATTRIBUTE)]
    native = {"domain": node.text(proto.NODE_DOMAIN), "opset": opset, "attributes": attributes}
    inputs = tuple(value and value.tensor for value in operands)
    return call.draft.place(Operation(call.type, inputs, tuple(outputs), {}, native), operands)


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
            {name: onnx.helper.make_tensor_type_proto(_CODES[t.dtype], t.shape) for name, t in named.items()},
            {name: onnx.numpy_helper.from_array(t.values) for name, t in named.items() if t.is_known},
        )
    except Exception as error:  # its errors have no common base
        raise ValueError("lathost has no rule for the shape of its output, and the file does not fix it") from error
    infos = (onnx.ValueInfoProto(type=found.get(name)).SerializeToString() for name in node.texts(proto.NODE_OUTPUT))
    return [proto.declared(Message(info)) for info in infos]
