"""The agent's state folder: its ID, its pairing code and its scratch space."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import secrets
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from device_agent import hardware
from protocol.pairing import new_code, tidy_code

_FORMAT_VERSION = 1


class StateError(OSError):
    """The stored identity cannot be used; the message says what to do."""


@dataclass(frozen=True)
class Identity:
    id: str
    code: str


class State:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "lathost")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file, self._slot = self.folder / "agent.json", 0
        if not self._file.exists():
            self._save(secrets.token_hex(16), replace=False)

    def identity(self) -> Identity:
        """Read for each handshake, so that a reset code takes effect without a restart."""
        seed, code = self._load()
        # Boards flashed from one image share the seed, but not their serial numbers.
        serial = hardware.read("proc/device-tree/serial-number")
        return Identity(hashlib.sha256(f"{seed} {serial} {self._slot}".encode()).hexdigest()[:16], code)

    def reset_code(self) -> None:
        self._save(self._load()[0], replace=True)

    def claim_scratch(self) -> Path:
        """An empty private folder. Agents that run side by side get one each, and with it an ID each."""
        if sys.platform != "win32":
            import fcntl

            for self._slot in itertools.count():
                lock = os.open(self.folder / f"lock-{self._slot}", os.O_CREAT | os.O_RDWR, 0o600)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process ends
                    break
                except BlockingIOError:
                    os.close(lock)
        scratch = self.folder / f"scratch-{self._slot}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        return scratch

    def _load(self) -> tuple[str, str]:
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["version"] == _FORMAT_VERSION:
                return str(stored["seed"]), tidy_code(stored["code"])
        except (ValueError, KeyError, TypeError):
            pass
        raise StateError(f"{self._file} is damaged or from a newer lathost\n  Delete it, restart and pair again.")

    def _save(self, seed: str, replace: bool) -> None:
        draft = self.folder / f"agent.json.{os.getpid()}"
        try:
            with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                json.dump({"version": _FORMAT_VERSION, "seed": seed, "code": new_code()}, file)
                file.flush()
                os.fsync(file.fileno())  # boards lose power
            if replace or not self._file.exists():
                draft.replace(self._file)
        finally:
            draft.unlink(missing_ok=True)
