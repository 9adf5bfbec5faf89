"""Reads users' tensors from .npz and .npy files."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from host.system.errors import UserError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By name. The array of a .npy file has the name ""."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("a zip file of something else")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}", "Check the path.") from error
    except MemoryError as error:
        raise UserError(f"{path} holds more than fits in memory", "Save fewer samples.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is not a .npz or .npy file of numbers or strings", "Save it with numpy.savez."
        ) from error
    return arrays
