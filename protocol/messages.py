"""The messages, in the order in which a connection uses them. docs/protocol.md tells the story."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from protocol.device import Condition, DeviceInfo, RuntimeInfo
from protocol.jobs import Job, Result, RuntimeOptions


@dataclass(frozen=True)
class Hello:
    """Sent first by both ends. Its layout never changes, so that any two versions can name each other."""

    version: int


@dataclass(frozen=True)
class Card:
    """What the agent tells anyone who asks. Nothing in it is proved."""

    id: str
    name: str
    board: str
    cores: int
    runtimes: Tuple[str, ...]
    temperature_c: Optional[float]
    busy: bool


@dataclass(frozen=True)
class StartTls:
    """The host's last message in the clear."""


@dataclass(frozen=True)
class Challenge:
    nonce: bytes


@dataclass(frozen=True)
class Proof:
    nonce: bytes
    mac: bytes


@dataclass(frozen=True)
class Claim:
    """Asks for sole use of the device. The holder's own `token` takes over from its dead connection."""

    user: str
    token: bytes


@dataclass(frozen=True)
class Welcome:
    info: DeviceInfo
    condition: Condition


@dataclass(frozen=True)
class Busy:
    user: str
    held_s: float


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Probe:
    """Starts a runtime; answered by its RuntimeInfo."""

    runtime: str


@dataclass(frozen=True)
class Run:
    """Answered by one Result per job, then the Condition. With no jobs, it just reads the sensors."""

    options: RuntimeOptions
    jobs: Tuple[Job, ...]


@dataclass(frozen=True)
class Missing:
    """Answers a Run whose uploads the agent does not hold. The host sends them and asks again."""

    sha256s: Tuple[bytes, ...]


@dataclass(frozen=True)
class Chunk:
    """The next part of an upload. It has no answer, so that a large model costs no round trips."""

    sha256: bytes
    data: bytes
    last: bool


@dataclass(frozen=True)
class Working:
    """The agent's heartbeat while a request takes long."""


@dataclass(frozen=True)
class Runtimes:
    """A worker's first words to its agent."""

    installed: Tuple[RuntimeInfo, ...]


# A message's place here is its code on the wire.
MESSAGES: Tuple[type, ...] = (
    Hello, Card, StartTls, Challenge, Proof, Claim, Welcome, Busy, Refusal,
    Probe, RuntimeInfo, Run, Missing, Chunk, Working, Result, Condition, Runtimes,
)  # fmt: skip
