"""The pairing code, and the proof that an end of one TLS tunnel knows it."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from dataclasses import dataclass

from protocol.limits import VERSION

# Crockford's base 32 has no I, L, O or U, so a misread letter can be put right.
_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_MISREAD = str.maketrans("ILO", "110")
# 100 bits: a fake agent gets one proof to attack offline, so the code must be beyond guessing.
CODE_LENGTH = 20
NONCE_BYTES = 16


def new_code() -> str:
    return tidy_code("".join(secrets.choice(_ALPHABET) for _ in range(CODE_LENGTH)))


def tidy_code(typed: str) -> str:
    """The code as the agent prints it, whatever the letter case and separators. ValueError if it cannot be one."""
    letters = "".join(filter(str.isalnum, typed)).upper().translate(_MISREAD)
    if len(letters) != CODE_LENGTH or not set(letters) <= set(_ALPHABET):
        raise ValueError(f"a pairing code has {CODE_LENGTH} letters and digits, in four groups, and no U")
    return "-".join(letters[start : start + 5] for start in range(0, CODE_LENGTH, 5))


@dataclass(frozen=True)
class Transcript:
    """What a proof is bound to. A relay that opens the tunnel has another certificate; a replay, other nonces."""

    device_id: str
    certificate: bytes
    agent_nonce: bytes
    host_nonce: bytes

    def mac(self, code: str, role: str) -> bytes:
        """`role` is "host" or "agent": without it, a fake agent could echo the host's proof."""
        parts = (f"lathost {VERSION} {role}".encode(), self.device_id.encode(), self.certificate)
        hashes = (hashlib.sha256(part).digest() for part in (*parts, self.agent_nonce, self.host_nonce))
        return hmac.digest(code.encode(), b"".join(hashes), "sha256")

    def proves(self, mac: bytes, code: str, role: str) -> bool:
        return hmac.compare_digest(mac, self.mac(code, role))
