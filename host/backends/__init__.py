"""One record for each runtime, looked up from the target."""

from __future__ import annotations

from host.backends.onnx import onnx_backend
from host.backends.record import Backend
from host.backends.tflite import tflite_backend
from host.system.errors import UserError
from predictor import Target

_BY_FORMAT = {"tflite": tflite_backend, "onnx": onnx_backend}

__all__ = ["Backend", "backend_of"]


def backend_of(target: Target) -> Backend:
    if target.model_format not in _BY_FORMAT:
        cause = f"lathost cannot write {target.model_format!r} models"
        raise UserError(cause, f"A runtime must take {' or '.join(_BY_FORMAT)}.")
    return _BY_FORMAT[target.model_format](target)
