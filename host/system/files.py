"""Writing files so that nothing is lost: not to a mistyped name, a crash or a full disk."""

from __future__ import annotations

import mmap
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from host.system.errors import UserError


class FileKind(NamedTuple):
    """A kind of file that lathost writes. Only a file of the same kind is ever replaced by one."""

    name: str  # as in "it is not a predictor"
    start: bytes  # a pattern that the first bytes of such a file match, and those of no other
    end: bytes = b""  # what its last bytes are


ANYTHING, NOTHING = b"", b"(?!)"  # patterns that every file matches, and that none does

# Far enough to reach the mark of any kind, wherever a user's editor has moved it within a predictor.
_SEARCHED_BYTES = 8 << 20


def require_replaceable(path: Path, kind: FileKind) -> None:
    """Raises unless a file of this kind can be written there, and nothing else would be lost by it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder", "Name a file.")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file", "Name a file.")
    with _writing(path):
        if path.exists() and path.stat().st_size and not _is_of_kind(path, kind):
            raise UserError(f"{path} exists and is not {kind.name}", "Choose another file, or remove this one.")
        # Missing folders are made only when there is something to write.
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()


def _is_of_kind(path: Path, kind: FileKind) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        ends_right = content[len(content) - len(kind.end) :] == kind.end
        return ends_right and re.match(kind.start, content[:_SEARCHED_BYTES], re.DOTALL) is not None


def write_output(path: Path, kind: FileKind, content: str | bytes, mode: int = 0o666) -> None:
    """For a path that the user chose. It is checked again, since the work may have taken minutes."""
    require_replaceable(path, kind)
    write_atomically({path: content}, mode)


def write_atomically(contents: Mapping[Path, str | bytes], mode: int = 0o666) -> None:
    """No file takes an old one's place until all of them are whole on the disk."""
    places = {path: path.resolve() for path in contents}  # a link stays a link
    drafts = {path: place.with_name(f".lathost-{secrets.token_hex(8)}") for path, place in places.items()}
    made: list[Path] = []
    try:
        for path, content in contents.items():
            with _writing(path):
                drafts[path].parent.mkdir(parents=True, exist_ok=True)
                with open(drafts[path], "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                    made.append(drafts[path])
                    file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _writing(path):
                os.replace(draft, places[path])
    finally:
        for draft in made:
            draft.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}", "Free some space or choose another path.") from error
