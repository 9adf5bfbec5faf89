"""The user's pairings: one file per device, readable by its owner only."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from host.devices.link import Address
from host.system.errors import UserError
from host.system.files import write_atomically
from host.system.terminal import say
from protocol.pairing import tidy_code

CODE_VARIABLE = "LATHOST_PAIRING_CODE"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Pairing:
    id: str
    name: str
    address: Address  # where it last answered
    code: str


def folder() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("APPDATA") or Path.home() / ".config"
    return Path(base, "lathost", "pairings")


def load() -> dict[str, Pairing]:
    """By device ID. A file that cannot be used costs only its own device, and says so."""
    found = {}
    for path in sorted(folder().glob("*.json")):
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != _FORMAT_VERSION:
                raise ValueError
            address = Address(str(stored["host"]), int(stored["port"]))
            pairing = Pairing(str(stored["id"]), str(stored["name"]), address, tidy_code(stored["code"]))
            found[pairing.id] = pairing
        except (ValueError, KeyError, TypeError):
            say(f"warning: {path} is damaged or from a newer lathost; delete it and pair that device again")
    return found


def save(pairing: Pairing) -> None:
    stored = {"id": pairing.id, "name": pairing.name, **pairing.address._asdict(), "code": pairing.code}
    # The ID is the device's own word, so it is no file name as it stands.
    path = folder() / f"{hashlib.sha256(pairing.id.encode()).hexdigest()[:16]}.json"
    write_atomically({path: json.dumps({"version": _FORMAT_VERSION, **stored}, indent=2)}, mode=0o600)


def codes_from_environment() -> list[str]:
    """For CI: one code, or one for each device with commas between."""
    try:
        return [tidy_code(typed) for typed in os.environ.get(CODE_VARIABLE, "").split(",") if typed.strip()]
    except ValueError as error:
        raise UserError(
            f"{CODE_VARIABLE} is wrong: {error}", "Put commas between the codes of several devices."
        ) from None
