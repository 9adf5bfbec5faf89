"""What a reader is asked for, beside the file's bytes."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Optional, Sequence

from ..errors import ModelError


class Request(NamedTuple):
    shapes: Optional[Mapping[str, Sequence[int]]] = None
    signature: Optional[str] = None
    folder: Optional[Path] = None  # the model's own, where files with its weights lie


def refuse_signature(request: Request) -> None:
    if request.signature is not None:
        raise ModelError(f"it has no signature named {request.signature}\n  Only .tflite files have signatures.")
