"""Large models and inputs, kept as files named by their hash so that each crosses the network once."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Iterable

from protocol import ProtocolError
from protocol.limits import MAX_MODEL_BYTES
from protocol.messages import Chunk

# Room for a suite of ordinary models, without filling a small SD card.
_KEPT_BYTES = 512 << 20


class Uploads:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._draft = folder, folder / "draft"
        self._sizes: dict[bytes, int] = {}  # least recently used first
        self.restart()

    def restart(self) -> None:
        """Forgets an upload that was cut short."""
        self._hash, self._received_bytes = hashlib.sha256(), 0
        self._failure: OSError | None = None
        self._draft.unlink(missing_ok=True)

    def missing(self, wanted: Iterable[bytes]) -> tuple[bytes, ...]:
        """Also makes room, sparing `wanted`. Raises the OSError of any chunk that could not be stored."""
        failure = self._failure
        self.restart()
        needed = dict.fromkeys(wanted)
        for sha256 in needed.keys() & self._sizes.keys():
            self._sizes[sha256] = self._sizes.pop(sha256)
        excess = sum(self._sizes.values()) - (0 if failure else _KEPT_BYTES)
        for sha256 in list(self._sizes):
            if excess > 0 and sha256 not in needed:
                excess -= self._sizes.pop(sha256)
                (self._folder / sha256.hex()).unlink(missing_ok=True)
        if failure:
            raise failure
        return tuple(sha256 for sha256 in needed if sha256 not in self._sizes)

    def add(self, chunk: Chunk) -> None:
        if self._failure:
            return
        self._hash.update(chunk.data)
        self._received_bytes += len(chunk.data)
        if self._received_bytes > MAX_MODEL_BYTES or (chunk.last and self._hash.digest() != chunk.sha256):
            raise ProtocolError("an upload is too large or does not match its hash")
        try:
            with open(self._draft, "ab") as draft:
                draft.write(chunk.data)
            if chunk.last:
                self._draft.replace(self._folder / chunk.sha256.hex())
                self._sizes[chunk.sha256] = self._received_bytes
                self.restart()
        except OSError as error:
            self._failure = error
