"""Opens a model file for sending to a runtime. It is not read any further than that takes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, cast

from host.system.errors import UserError
from host.writers.onnx_inline import self_contained
from predictor import ModelError
from predictor.readers import ORT_FILE, model_bytes, model_format
from protocol import Job
from protocol.limits import MAX_MODEL_BYTES

# For each format that a runtime loads, the runtime that runs it unless another is asked for.
USUAL_RUNTIMES = {"tflite": "tflite", "onnx": "onnxruntime", "ort": "onnxruntime"}


def open_model(path: Path) -> tuple[str, Any]:
    """The file's format and its bytes."""
    data = model_bytes(path)
    try:
        return "ort" if re.match(ORT_FILE, data[:8], re.DOTALL) else model_format(data), data
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def usual_runtime(path: Path) -> str:
    return USUAL_RUNTIMES.get(open_model(path)[0], "tflite")


def self_contained_bytes(path: Path) -> Any:
    """Its bytes, with any weights that it keeps in other files."""
    return _whole(path, *open_model(path))


def _whole(path: Path, found: str, data: Any) -> Any:
    if found == "onnx":
        return b"".join(cast(tuple[bytes, ...], self_contained(data, path)))
    if len(data) > MAX_MODEL_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_MODEL_BYTES >> 30} GiB for a model that is sent to a device",
            "A prediction has no such limit: lathost predict PREDICTOR MODEL",
        )
    return data


def model_job(path: Path, runtime: str, runtime_format: str, signature: str | None) -> Job:
    """A job with no inputs yet. Raises a LathostError or a UserError for a file that is plainly not worth sending."""
    found, data = open_model(path)
    if found not in USUAL_RUNTIMES:
        raise UserError(f"{path} is in the {found} format, which no runtime loads", "It can only be predicted.")
    if found != runtime_format and USUAL_RUNTIMES[found] != runtime:
        raise UserError(
            f"{path} is in the {found} format, which {runtime} does not load",
            f"Convert it, or measure it on its own runtime: lathost bench MODEL --runtime {USUAL_RUNTIMES[found]}",
        )
    # A compiler for an accelerator may take minutes over a large model.
    return Job(0, (bytes(_whole(path, found, data)),), signature=signature, timeout_s=600)
