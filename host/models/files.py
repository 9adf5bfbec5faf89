"""Opens a model file for sending to a runtime. It is not read any further than that takes."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from host.devices.device import Device
from host.models.outlines import Named, onnx_outline, ort_outline, tflite_outline
from host.system.errors import UserError
from host.writers.onnx_inline import self_contained
from predictor import Graph, ModelError
from predictor.readers import ORT_FILE, model_bytes, model_format
from predictor.readers.tflite_file import read_unresolved
from protocol import Job, RuntimeOptions
from protocol.limits import MAX_MODEL_BYTES


class FileFormat(NamedTuple):
    usual_runtime: str  # it runs such a file unless another is asked for
    outline: Callable[[Any, str | None], Named]  # raises what the format's reader does for a damaged file
    with_weights: Callable[[Any, Path], Any] = lambda data, _: data  # including those that it keeps in other files
    # Its inputs with any open dimensions, and their other names, where they can be had without following the model.
    unresolved: Callable[[Any, str | None], tuple[Graph, dict[int, str]]] | None = None
    is_tunable: bool = False


# The formats that some runtime loads.
FILE_FORMATS = {
    "tflite": FileFormat("tflite", tflite_outline, unresolved=read_unresolved, is_tunable=True),
    "onnx": FileFormat("onnxruntime", onnx_outline, self_contained),
    "ort": FileFormat("onnxruntime", ort_outline),
}


def open_model(path: Path) -> tuple[str, Any]:
    """The file's format and its bytes."""
    data = model_bytes(path)
    try:
        return "ort" if re.match(ORT_FILE, data[:8], re.DOTALL) else model_format(data), data
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _runnable_format(path: Path, found: str) -> FileFormat:
    if found not in FILE_FORMATS:
        raise UserError(f"{path} is in the {found} format, which no runtime loads", "It can only be predicted.")
    return FILE_FORMATS[found]


def usual_runtime(path: Path) -> str:
    return _runnable_format(path, open_model(path)[0]).usual_runtime


def self_contained_bytes(path: Path) -> Any:
    """With any weights that the model keeps in other files."""
    found, data = open_model(path)
    data = FILE_FORMATS[found].with_weights(data, path) if found in FILE_FORMATS else data
    if len(data) > MAX_MODEL_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_MODEL_BYTES >> 30} GiB for a model that is sent to a device",
            "A prediction has no such limit: lathost predict PREDICTOR MODEL",
        )
    return data


def model_job(device: Device, options: RuntimeOptions, path: Path, signature: str | None) -> Job:
    """A job with no inputs yet. Raises a LathostError or a UserError for a file that is plainly not worth sending."""
    found, _ = open_model(path)
    usual = _runnable_format(path, found).usual_runtime
    if found != device.runtime(options.runtime).format and usual != options.runtime:
        raise UserError(
            f"{path} is in the {found} format, which {options.runtime} does not load",
            f"Convert it, or measure it on its own runtime: lathost bench MODEL --runtime {usual}",
        )
    # A compiler for an accelerator may take minutes over a large model.
    return Job(0, (bytes(self_contained_bytes(path)),), signature=signature, timeout_s=600)
