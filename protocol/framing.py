"""Messages in a byte stream: each is a 4-byte big-endian length, then that much msgpack."""

from __future__ import annotations

from typing import Any, Callable

from protocol.codec import ProtocolError, pack, unpack

HEADER_BYTES = 4
_READ_BYTES = 64 << 10


def frame(message: object) -> bytes:
    payload = pack(message)
    return len(payload).to_bytes(HEADER_BYTES, "big") + payload


class FrameReader:
    """Bytes in, messages out. A frame over `limit_bytes` is refused by its header, before it is buffered."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> bytearray | None:
        """The next whole frame with its header, undecoded."""
        if len(self._buffer) < HEADER_BYTES:
            return None
        size = int.from_bytes(self._buffer[:HEADER_BYTES], "big")
        if size > self.limit_bytes:
            raise ProtocolError(f"a message of {size} bytes is over the limit of {self.limit_bytes}")
        if len(self._buffer) < HEADER_BYTES + size:
            return None
        whole = self._buffer[: HEADER_BYTES + size]
        del self._buffer[: HEADER_BYTES + size]
        return whole

    def pull(self, read: Callable[[int], bytes], *expected: type) -> Any:
        """The next message, which must be of an expected type. `read` is called as often as that takes."""
        while (whole := self.next_frame()) is None:
            data = read(min(self.limit_bytes, _READ_BYTES))
            if not data:
                raise EOFError("the connection was closed")
            self.feed(data)
        del whole[:HEADER_BYTES]
        message = unpack(whole)
        if not isinstance(message, expected):
            raise ProtocolError(f"{type(message).__name__} came out of turn")
        return message
