"""Protobuf's wire format, read in place and written in parts.

The protobuf library copies every weight in order to parse a model, and can only write a message that it holds whole.
"""

from __future__ import annotations

import struct
from typing import Any, Iterable, Iterator

from ..errors import ModelError

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
MAX_FIELDS = 500_000  # in one message; a graph has one for each node, weight and annotation


class Damaged(Exception):
    """The bytes are not the message that they should be."""


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, at
    raise Damaged


def fields(data: memoryview) -> Iterator[tuple[int, int, Any]]:
    """Each field's number, wire type and value: a number, or a view of its bytes."""
    at, end = 0, len(data)
    try:
        for _ in range(MAX_FIELDS):
            if at == end:
                return
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _read_varint(data, at)
            kind, value = tag & 7, _FIXED_BYTES.get(tag & 7, -1)
            if kind in (VARINT, LENGTH_DELIMITED):
                value, at = (data[at], at + 1) if data[at] < 0x80 else _read_varint(data, at)
            if kind == VARINT:
                yield tag >> 3, kind, value
            elif 0 <= value <= end - at:
                yield tag >> 3, kind, data[at : at + value]
                at += value
            else:
                raise Damaged
    except IndexError as error:
        raise Damaged from error
    raise ModelError(f"it has more nodes and tensors than the limit of {MAX_FIELDS:,}")


class Message:
    def __init__(self, data: Any = b"") -> None:
        if isinstance(data, int):
            raise Damaged
        self.data = memoryview(data)
        self._fields: dict[int, list[Any]] = {}
        for number, _, value in fields(self.data):
            self._fields.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def views(self, number: int) -> list[memoryview]:
        found = self._fields.get(number, [])
        if any(isinstance(value, int) for value in found):
            raise Damaged
        return found

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self._fields.get(number, ()))

    def message(self, number: int) -> Message:
        return next(self.messages(number), None) or Message()

    def texts(self, number: int) -> list[str]:
        return [str(view[:4096], "utf-8", "replace") for view in self.views(number)]

    def text(self, number: int) -> str:
        return "".join(self.texts(number)[-1:])

    def ints(self, number: int) -> list[int]:
        """Whether they are packed or not."""
        found = []
        for value in self._fields.get(number, ()):
            at = 0
            if isinstance(value, int):
                found.append(value)
            elif len(value) > 10 * MAX_FIELDS or (len(value) and value[-1] >= 0x80):
                raise Damaged
            while not isinstance(value, int) and at < len(value):
                item, at = _read_varint(value, at)
                found.append(item)
        return found

    def integer(self, number: int) -> int:
        return (self.ints(number) or [0])[-1]

    def floats(self, number: int) -> list[float]:
        packed = b"".join(view[: 4 * MAX_FIELDS] for view in self.views(number))
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))


def varint(value: int) -> bytes:
    value %= 2**64
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    groups.append(value)
    return bytes(groups)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return header(number, len(data)) + data


def header(number: int, length: int) -> bytes:
    return varint(number << 3 | LENGTH_DELIMITED) + varint(length)


def repeated(number: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join(field(number, value) for value in values)
