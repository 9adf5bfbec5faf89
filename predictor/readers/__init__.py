"""Reads a model file, whose format is recognised from its content."""

from __future__ import annotations

import importlib
import mmap
import os
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Optional, Sequence, Union

from ..errors import ModelError
from ..graph import Graph
from . import bundles
from .request import Request

ModelSource = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview]
Shapes = Optional[Mapping[str, Sequence[int]]]

# Each format with the pattern of a file's first bytes, and the module whose `read` takes it.
FORMATS = {
    "tflite": (rb"....TFL3", "tflite_file"),
    # A protobuf has no magic number. This is the IR version, then the tag of another of a model's fields.
    "onnx": (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx_file"),
    "nnmeter-ir": (rb"(\xef\xbb\xbf)?\s*{|\xff\xfe(\s\0)*{", "nnmeter_ir"),
}

# ONNX Runtime's own format holds a graph that is already optimised for one kind of processor.
ORT_FILE = rb"....ORTM"
_TO_TFLITE = 'open("model.tflite", "wb").write(tf.lite.TFLiteConverter.{}.convert())'
_PYTORCH = "a PyTorch file", 'torch.onnx.export(model.eval(), (example_input,), "model.onnx")'
_KERAS = "a Keras model", _TO_TFLITE.format("from_keras_model(tf.keras.models.load_model(PATH))")
_SAVED_MODEL = "a TensorFlow SavedModel", _TO_TFLITE.format("from_saved_model(FOLDER)")
# Files that only their own framework can turn into a graph, each with the line that exports it.
_TO_EXPORT = {
    rb"PK\x03\x04.{26}(metadata|config)\.json|\x89HDF": _KERAS,
    rb"PK\x03\x04.{26}[^/]*/(data|\.data|byteorder|version|archive_|model)|\x80\x02\x8a\x0al\xfc\x9c": _PYTORCH,
    rb'.{8}{"': _PYTORCH,  # safetensors
    rb"\x08\x01\x12": _SAVED_MODEL,
}


def _needs_export(what: str, line: str) -> ModelError:
    return ModelError(f"it is {what}, which lathost cannot read\n  Export it, in Python: {line}")


def model_bytes(source: ModelSource) -> Any:
    """A file is mapped, not read, so its weights never enter memory."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return source
    if os.path.isfile(os.path.join(source, "saved_model.pb")):
        raise ModelError(f"{os.fspath(source)}: {_needs_export(*_SAVED_MODEL)}")
    try:
        if bundle := bundles.holder_of(source):
            return bundles.read_member(bundle, Path(source).relative_to(bundle).parts)
        with open(source, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
    except OSError as error:
        raise ModelError(f"{os.fspath(source)}: {error.strerror}\n  Check the path.") from error


def model_format(data: Any) -> str:
    head = bytes(data[:512])
    for name, (pattern, _) in FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return name
    for pattern, advice in _TO_EXPORT.items():
        if re.match(pattern, head, re.DOTALL):
            raise _needs_export(*advice)
    if re.match(ORT_FILE, head, re.DOTALL):
        next_step = "Give the .onnx file that it was made from, or measure it: lathost bench MODEL"
        raise ModelError(f"it is in ONNX Runtime's own format, which lathost runs but cannot read\n  {next_step}")
    if inside := bundles.members(data):
        next_step = f"Name one after the bundle's own path, such as: BUNDLE.task/{inside[0]}"
        raise ModelError(f"it is a bundle of models: {', '.join(inside)}\n  {next_step}")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model itself\n  Fetch it: git lfs pull")
    cause = "it is not a model in a format that lathost reads" if head else "it is empty"
    raise ModelError(f"{cause}\n  The formats are: {', '.join(FORMATS)}.")


def models_at(path: Union[str, os.PathLike[str]]) -> list[str]:
    """The path of each model inside a bundle. Any other path stands for itself, even if nothing is there."""
    name = os.fspath(path)
    try:
        inside = bundles.members(model_bytes(name)) if os.path.isfile(name) else []
    except ModelError:
        inside = []
    return [f"{name}/{member}" for member in inside] or [name]


def source_name(source: object) -> str:
    return os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"


def read_model(source: ModelSource, shapes: Shapes = None, signature: Optional[str] = None) -> Graph:
    """The graph that runs: `shapes` sets inputs by name, and `signature` picks an entry point."""
    return read_with_format(source, shapes, signature).graph


class ReadModel(NamedTuple):
    graph: Graph
    format: str


def read_with_format(source: ModelSource, shapes: Shapes = None, signature: Optional[str] = None) -> ReadModel:
    data = model_bytes(source)
    folder = Path(source).parent if isinstance(source, (str, os.PathLike)) else None
    try:
        found = model_format(data)
        reader = importlib.import_module(f".{FORMATS[found][1]}", __name__)
        return ReadModel(reader.read(data, Request(shapes, signature, folder)), found)
    except ModelError as error:
        raise ModelError(f"{source_name(source)}: {error}", error.may_still_run) from error
    except ModuleNotFoundError as error:
        cause = f"reading {source_name(source)} needs the {error.name} package"
        raise ModelError(f"{cause}\n  Install it: pip install {error.name}") from error


def input_shapes(source: ModelSource, shapes: Shapes) -> Shapes:
    """The shapes by input, where some are given for the named dimensions of an ONNX file."""
    data = model_bytes(source)
    if not re.match(FORMATS["onnx"][0], bytes(data[:8]), re.DOTALL):
        return shapes
    from .onnx_file import shapes_by_input

    return shapes_by_input(data, shapes or {})
