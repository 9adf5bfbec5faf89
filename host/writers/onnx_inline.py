"""Puts an ONNX model's external weights inside it, since a job is one file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from host.writers import onnx_messages as encode
from predictor import ModelError
from predictor.readers import onnx_proto as proto
from predictor.readers.protobuf import LENGTH_DELIMITED, VARINT, Damaged, Message, field, fields, repeated, varint
from protocol import Fill, Piece, piece_bytes

# For each kind of message, the fields that lead to a tensor, with their kinds.
_PATHS = {
    "model": {proto.MODEL_GRAPH: "graph"},
    "graph": {proto.GRAPH_NODE: "node", proto.GRAPH_INITIALIZER: "tensor"},
    "node": {proto.NODE_ATTRIBUTE: "attribute"},
    "attribute": {proto.TENSOR + 1: "tensor", proto.GRAPH + 1: "graph"},
}


# Protobuf's own limit for one message.
MAX_FILE_BYTES = (2 << 30) - 1

Weights = Callable[[Message], Piece]  # gives what stands for a tensor's external bytes


def self_contained(data: Any, path: Path) -> Any:
    def size_only(tensor: Message) -> Piece:
        return Fill(proto.external_data(tensor, path.parent).size_bytes, "uint8", 0, 0)

    def content(tensor: Message) -> Piece:
        return proto.external_data(tensor, path.parent).read()

    try:
        _require_fit(len(data))
        if data.find(field(1, "location")) < 0:
            return data
        _require_fit(sum(map(piece_bytes, _inlined(memoryview(data), "model", size_only))))
        return b"".join(cast(list[bytes], _inlined(memoryview(data), "model", content)))
    except (Damaged, RecursionError, ValueError) as error:
        raise ModelError(f"{path}: {proto.DAMAGED}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _require_fit(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise ModelError(
            f"it is {size_bytes / 2**30:.2f} GiB with its weights, over the limit of 2 GiB for an ONNX model that is "
            "sent to a device\n  A prediction has no such limit: lathost predict PREDICTOR MODEL"
        )


def _inlined(message: memoryview, kind: str, weights: Weights) -> list[Piece]:
    if kind == "tensor":
        tensor = Message(message)
        if not tensor.integer(proto.TENSOR_LOCATION):
            return [bytes(message)]
        head = repeated(proto.TENSOR_DIMS, tensor.ints(proto.TENSOR_DIMS))
        head += field(proto.TENSOR_TYPE, tensor.integer(proto.TENSOR_TYPE))
        head += field(proto.TENSOR_NAME, tensor.text(proto.TENSOR_NAME))
        return [head, *encode.nested(proto.TENSOR_RAW, [weights(tensor)])]
    pieces: list[Piece] = []
    for number, wire_type, value in fields(message):
        if wire_type == LENGTH_DELIMITED and number in _PATHS[kind]:
            pieces += encode.nested(number, _inlined(value, _PATHS[kind][number], weights))
        elif wire_type in (VARINT, LENGTH_DELIMITED):
            pieces.append(field(number, value if isinstance(value, int) else bytes(value)))
        else:
            pieces.append(varint(number << 3 | wire_type) + bytes(value))
    return pieces
