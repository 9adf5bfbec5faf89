"""MediaPipe's .task bundles: zip files of .tflite models, and sometimes of further bundles.

A model inside goes by the bundle's path and its own, as if the bundle were a folder: `hands.task/detector.tflite`.
"""

from __future__ import annotations

import errno
import io
import os
import re
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence, Union

from ..errors import ModelError

# A flatbuffer ends at 2 GB. Published bundles hold up to seven models, two bundles deep.
MAX_MEMBER_BYTES = 2 << 30
MAX_MEMBERS = 256
_DEEPEST = 3
_ZIP = rb"\0{0,8}PK\x03\x04"  # MediaPipe pads the start, so that its models are aligned


def holder_of(path: Union[str, os.PathLike[str]]) -> Optional[Path]:
    """The file that the path leads through, if it does."""
    return None if os.path.exists(path) else next((each for each in Path(path).parents if os.path.isfile(each)), None)


def members(data: Any, depth: int = 1) -> list[str]:
    """The paths of the models inside; none if it is not a bundle."""
    if not re.match(_ZIP, bytes(data[:12])):
        return []
    found = []
    with _opened(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if name.endswith((".tflite", ".task"))]
        for name in names[: MAX_MEMBERS + 1]:
            if name.endswith(".tflite"):
                found.append(name)
            elif depth < _DEEPEST:
                found += [f"{name}/{inner}" for inner in members(_read(archive, name), depth + 1)]
            if len(found) > MAX_MEMBERS:
                raise ModelError(f"it holds more models than the limit of {MAX_MEMBERS}")
    return found


def read_member(bundle: Any, parts: Sequence[str]) -> bytes:
    """`bundle` is a path or an open file, and `parts` are those of the model's path inside it."""
    with _opened(bundle) as archive:
        for length in range(len(parts), 0, -1):
            if (name := "/".join(parts[:length])) in archive.namelist():
                data = _read(archive, name)
                return read_member(io.BytesIO(data), parts[length:]) if parts[length:] else data
    raise FileNotFoundError(errno.ENOENT, "The bundle holds no such model")


def _read(archive: Any, name: str) -> bytes:
    if archive.getinfo(name).file_size > MAX_MEMBER_BYTES:
        raise ModelError(f"{name[:200]} in the bundle is over the limit of {MAX_MEMBER_BYTES >> 30} GiB")
    return archive.read(name)


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    import zipfile  # here, since it would add a twentieth to the time of every `predict`
    import zlib

    try:
        with zipfile.ZipFile(source) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ModelError("it is a damaged bundle, or none at all\n  Check the path, or copy it again.") from error
