"""Writes a graph as a model file, in pieces: literal bytes, and weights for the agent to fill in."""

from __future__ import annotations

from host.system.errors import UserError
from predictor.graph import Tensor
from protocol.jobs import ITEM_BYTES, Fill


class Unwritable(UserError):
    """The format has no way to express one of the graph's operators."""


# Types that a Fill lacks, each with its bits, and the whole type and range whose values are valid, normal ones of it.
_PACKED = {
    **dict.fromkeys(("int4", "uint4"), (4, "uint8", 0, 255)),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), (8, "uint8", 0x20, 0x38)),
    **{"int2": (2, "uint8", 0, 255), "bfloat16": (16, "uint16", 0x3C00, 0x3E00)},
}


def fill_for(tensor: Tensor, dtype: str, seed: int) -> Fill:
    """The instruction to make up a constant's values, as they are stored in `dtype`."""
    assert tensor.constant is not None
    if dtype in ITEM_BYTES:
        return Fill(tensor.size, dtype, tensor.constant.low, tensor.constant.high, seed)
    if dtype not in _PACKED:
        raise Unwritable(f"lathost cannot make up values of the type {dtype}")
    bits, whole, low, high = _PACKED[dtype]
    return Fill(-(-tensor.size * bits // (8 * ITEM_BYTES[whole])), whole, low, high, seed)
