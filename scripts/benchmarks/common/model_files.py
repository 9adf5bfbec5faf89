"""Writes graphs as model files."""

from __future__ import annotations

import os
from pathlib import Path

from host.backends import backend_of
from predictor import Graph, Target
from protocol import piece_bytes


def save(graph: Graph, path: Path) -> Path:
    """In the format that the file's ending names. Made-up weights are zeros, and take no room on the disk."""
    backend = backend_of(Target(model_format=path.suffix.removeprefix(".")))
    with path.open("wb") as file:
        for piece in backend.write(graph):
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                file.seek(piece_bytes(piece), os.SEEK_CUR)
        file.truncate()
    return path
