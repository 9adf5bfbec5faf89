"""Reads users' tensors from .npz and .npy files."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from host.errors import UserError


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """By name. A lone array has the name "", which stands for a model's only input or output."""
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a .npz or .npy file of numbers", "Save it with numpy.savez.") from error
    return {"": next(iter(arrays.values()))} if len(arrays) == 1 else arrays
