"""Writes a graph as a model file, in pieces: literal bytes, and weights for the agent to fill in."""

from __future__ import annotations

import importlib

from host.errors import UserError
from predictor.graph import Graph
from protocol.jobs import Piece

# Each model format with the module whose `write` makes it.
WRITERS = {"tflite": "tflite_file", "onnx": "onnx_file"}


class Unwritable(UserError):
    """The format has no way to express one of the graph's operators."""


def write_model(graph: Graph, model_format: str) -> tuple[Piece, ...]:
    if model_format not in WRITERS:
        raise UserError(f"lathost cannot write {model_format!r} models", f"A runtime must take {' or '.join(WRITERS)}.")
    return importlib.import_module(f"{__name__}.{WRITERS[model_format]}").write(graph)
