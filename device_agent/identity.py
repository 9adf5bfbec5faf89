"""The agent's stored ID and pairing code."""

from __future__ import annotations

import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from protocol.pairing import new_code, tidy_code

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Identity:
    id: str
    code: str


def load(folder: Path) -> Identity:
    """Makes one on first use. ValueError if the file is damaged or of a newer format."""
    path = folder / "agent.json"
    if not path.exists():
        return save(folder, Identity(secrets.token_hex(8), new_code()))
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == _FORMAT_VERSION:
            return Identity(str(stored["id"]), tidy_code(stored["code"]))
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is damaged or from a newer lathost\n  Delete it, start the agent and pair again.")


def save(folder: Path, identity: Identity) -> Identity:
    draft = folder / "agent.json.new"
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        json.dump({"version": _FORMAT_VERSION, "id": identity.id, "code": identity.code}, file)
        file.flush()
        os.fsync(file.fileno())  # boards lose power
    draft.replace(folder / "agent.json")
    return identity
