"""What a host and an agent say to each other. Bytes in, messages out: nothing here does I/O."""

from protocol.codec import ProtocolError
from protocol.device import Condition, DeviceInfo, RuntimeInfo
from protocol.framing import FrameReader, frame
from protocol.jobs import (
    ITEM_BYTES,
    Array,
    Fill,
    Job,
    Piece,
    Port,
    Ports,
    Result,
    RuntimeOptions,
    Upload,
    made_up_array,
    piece_bytes,
)

__all__ = [
    "ITEM_BYTES",
    "Array",
    "Condition",
    "DeviceInfo",
    "Fill",
    "FrameReader",
    "Job",
    "Piece",
    "Port",
    "Ports",
    "ProtocolError",
    "Result",
    "RuntimeInfo",
    "RuntimeOptions",
    "Upload",
    "frame",
    "made_up_array",
    "piece_bytes",
]
