"""Writing a file so that a crash or a full disk leaves the old one whole."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from host.errors import UserError


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            try:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
                file.close()
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}", "Free some space or choose another path.") from error
