"""Reads a model file, whose format is recognised from its content."""

from __future__ import annotations

import importlib
import mmap
import os
from typing import Any, Mapping, Optional, Sequence, Union

from ..errors import ModelError
from ..graph import Graph

ModelSource = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview]
Shapes = Optional[Mapping[str, Sequence[int]]]

# Each format with the test of a file's first bytes, and the module whose `read` takes it.
FORMATS = {
    "tflite": (lambda head: head[4:8] == b"TFL3", "tflite_file"),
}


def model_bytes(source: ModelSource) -> Any:
    """A file is mapped, not read, so its weights never enter memory."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return source
    try:
        with open(source, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
    except OSError as error:
        raise ModelError(f"{os.fspath(source)}: {error.strerror}\n  Check the path.") from error


def model_format(data: Any) -> str:
    head = bytes(data[:64])
    for name, (recognises, _) in FORMATS.items():
        if recognises(head):
            return name
    cause = "it is not a model in a format that lathost reads" if head else "it is empty"
    raise ModelError(f"{cause}\n  The formats are: {', '.join(FORMATS)}.")


def source_name(source: object) -> str:
    return os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"


def read_model(source: ModelSource, shapes: Shapes = None, signature: Optional[str] = None) -> Graph:
    """The graph that runs: `shapes` sets inputs by name, and `signature` picks an entry point."""
    data = model_bytes(source)
    try:
        reader = importlib.import_module(f".{FORMATS[model_format(data)][1]}", __name__)
        return reader.read(data, shapes, signature)
    except ModelError as error:
        raise ModelError(f"{source_name(source)}: {error}", error.may_still_run) from error
