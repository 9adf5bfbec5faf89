"""Encodes ONNX's protobuf messages as pieces, so that a weight can stand in one as a fill instruction."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from host.writers import Unwritable
from predictor.graph import Shape
from predictor.readers import onnx_proto as proto
from predictor.readers.onnx_proto import TYPE_CODES
from predictor.readers.protobuf import field, header, repeated
from protocol import Piece, piece_bytes


class Node(NamedTuple):
    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: list[bytes]  # encoded
    domain: str = ""


def nested(number: int, pieces: list[Piece]) -> list[Piece]:
    return [header(number, sum(map(piece_bytes, pieces))), *pieces]


def attribute(name: str, value: Any) -> bytes:
    if isinstance(value, float):
        kind, data = proto.FLOAT, bytes([(proto.FLOAT + 1) << 3 | 5]) + struct.pack("<f", value)
    elif isinstance(value, int | str):
        kind = proto.STRING if isinstance(value, str) else proto.INT
        data = field(kind + 1, value)
    elif value and isinstance(value[0], str):
        kind, data = proto.STRINGS, repeated(proto.STRINGS + 1, value)
    else:
        kind, data = proto.INTS, repeated(proto.INTS + 1, value)
    return field(proto.ATTRIBUTE_NAME, name) + data + field(proto.ATTRIBUTE_TYPE, kind)


def node(type: str, inputs: Iterable[str], outputs: Iterable[str], attributes: Iterable[bytes], domain: str) -> bytes:
    names = repeated(proto.NODE_INPUT, inputs) + repeated(proto.NODE_OUTPUT, outputs)
    kind = field(proto.NODE_TYPE, type) + (field(proto.NODE_DOMAIN, domain) if domain else b"")
    return field(proto.GRAPH_NODE, names + kind + repeated(proto.NODE_ATTRIBUTE, attributes))


def _code(dtype: str) -> int:
    if dtype not in TYPE_CODES:
        raise Unwritable(f"lathost cannot write the type {dtype} as ONNX")
    return TYPE_CODES[dtype]


def value_info(name: str, dtype: str, shape: Shape) -> bytes:
    dimensions = repeated(1, (field(1, size) if size >= 0 else b"" for size in shape))
    return field(1, name) + field(2, field(1, field(1, _code(dtype)) + field(2, dimensions)))


def initializer(name: str, dtype: str, shape: Shape, data: Piece) -> list[Piece]:
    head = repeated(proto.TENSOR_DIMS, shape) + field(proto.TENSOR_TYPE, _code(dtype)) + field(proto.TENSOR_NAME, name)
    return nested(proto.GRAPH_INITIALIZER, [head, *nested(proto.TENSOR_RAW, [data])])


def joined(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """With neighbouring literals as one."""
    runs: list[Any] = [[]]
    for piece in pieces:
        if isinstance(piece, bytes):
            runs[-1].append(piece)
        else:
            runs += [piece, []]
    return tuple(b"".join(run) if isinstance(run, list) else run for run in runs)
