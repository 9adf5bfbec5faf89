"""What the runtimes that load ONNX files have in common."""

from __future__ import annotations

from typing import Mapping

# A 1x1 convolution of one pixel in one channel, to see whether a provider or a device really starts.
SMALLEST_MODEL = bytes.fromhex(
    "080842040a0010113ac1010a600a06696e707574300a027630120276312204436f6e762a150a0c6b65726e656c5f736861706540014001a0"
    "01072a100a077374726964657340014001a001072a110a04706164734000400040004000a001072a0c0a0567726f75701801a0010212076c"
    "6174686f73742a1408010801080108011001420276304a040000803f5a200a06696e7075743012160a14080112100a0208010a0208010a02"
    "08010a020801621c0a02763112160a14080112100a0208010a0208010a0208010a020801"
)
DAMAGED = "the file is damaged, or is not an ONNX model"
# How a tensor names the file that holds its values.
_EXTERNAL_DATA = b"\x0a\x08location\x12"


def require_self_contained(model: bytes, signature: str | None) -> None:
    if signature is not None:
        raise ValueError("an ONNX model has no signatures")
    if _EXTERNAL_DATA in model:
        raise ValueError("the model keeps weights in another file, which the agent does not read")


def refuse_settings(runtime: str, settings: Mapping[str, str], known: str) -> None:
    for name in settings:
        if name != known:
            raise ValueError(f"{runtime} has no setting named {name}; it has: {known}")
