"""What a host asks a device to time, and what comes back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Dict, Iterator, Optional, Tuple, Union

# The types that a Fill can have, with their sizes in bytes. An Array of literal bytes may also be a "string".
ITEM_BYTES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2, "float16": 2, "int32": 4, "uint32": 4,
    "float32": 4, "int64": 8, "uint64": 8, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip

# Floats suit logarithms, roots and divisors. Wider integers are usually indices, where only 0 is always in range.
_MADE_UP_RANGES: Dict[str, Tuple[float, float]] = {
    **{"bool": (0, 1), "int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767), "uint16": (0, 65535)},
    **dict.fromkeys(("float16", "float32", "float64", "complex64", "complex128"), (0.05, 0.999)),
}


@dataclass(frozen=True)
class Fill:
    """`count` values between `low` and `high` (both included), which the agent makes up from `seed`."""

    count: int
    dtype: str
    low: float
    high: float
    seed: int = 0


@dataclass(frozen=True)
class Upload:
    """Stands on the wire for large literal bytes, which travel once and apart from the job."""

    sha256: bytes
    size_bytes: int


# A model is the concatenation of its pieces, so that weights nobody cares about never cross the wire.
Piece = Union[bytes, Fill, Upload]


@dataclass(frozen=True)
class Array:
    """A tensor's values, little-endian and row-major. Strings are UTF-8, with a zero byte after each."""

    dtype: str
    shape: Tuple[int, ...]
    data: Piece


@dataclass(frozen=True)
class Port:
    """An input or an output of a model, as the runtime that loaded it sees it."""

    names: Tuple[str, ...]  # the tensor's own, then any that a signature gives it; a job may use any
    dtype: str  # numpy's name, or "string"
    shape: Tuple[int, ...]  # with -1 for a dimension that the model leaves open
    scale: float = 0.0  # of one step of a quantised tensor; 0 for any other
    zero_point: int = 0


@dataclass(frozen=True)
class Ports:
    inputs: Tuple[Port, ...]
    outputs: Tuple[Port, ...]  # a runtime whose outputs have one name and no scale need not list them


@dataclass(frozen=True)
class RuntimeOptions:
    """How every job of one batch is run."""

    runtime: str = "tflite"
    threads: int = 1
    cores: Tuple[int, ...] = ()  # empty: the agent's fastest
    settings: Dict[str, str] = field(default_factory=dict)  # the runtime's own, such as a provider


@dataclass(frozen=True)
class Job:
    """Load one model, run it once untimed, warm it up, then time it.

    Warm-up lasts `warmup_runs` and at least `warmup_ms`. Timing stops at `max_runs`, or earlier once
    `min_runs` are done and `burst_ms` has passed.
    """

    id: int
    model: Tuple[Piece, ...]
    burst_ms: float = 1.0
    min_runs: int = 2
    max_runs: int = 1000
    warmup_runs: int = 0
    warmup_ms: float = 0.0
    timeout_s: float = 60.0
    # By input name. An array's shape resizes its input; inputs left out get values valid for their type.
    inputs: Dict[str, Array] = field(default_factory=dict)
    signature: Optional[str] = None
    want_outputs: bool = False
    want_memory: bool = False
    # What the model needs beyond its own bytes, if the host knows: a device without that much free skips the job.
    activation_bytes: int = 0
    ports_only: bool = False  # load the model and return its ports, without running it
    # The model is small and will be sent again, so a runtime that compiles may keep it. `load_ns` then says nothing.
    comes_again: bool = False

    def pieces(self) -> Iterator[Piece]:
        yield from self.model
        for array in self.inputs.values():
            yield array.data


@dataclass(frozen=True)
class Result:
    """One job's outcome: every raw sample, or the reason why there is none."""

    id: int
    samples_ns: Tuple[int, ...] = ()
    load_ns: int = 0
    first_run_ns: int = 0
    total_ns: int = 0  # all the device time that the job took, filling and freeing included
    error: Optional[str] = None
    # Operators that the runtime's accelerated path left to its fallback; None where it does not say.
    fallback_ops: Optional[int] = None
    disturbed: bool = False  # the device was throttled, or the worker lost its core, during the burst
    outputs: Dict[str, Array] = field(default_factory=dict)
    peak_memory_bytes: Optional[int] = None
    ports: Optional[Ports] = None  # if they were asked for, unless the runtime chooses its own inputs


def piece_bytes(piece: Piece) -> int:
    if isinstance(piece, Fill):
        return piece.count * ITEM_BYTES[piece.dtype]
    return piece.size_bytes if isinstance(piece, Upload) else len(piece)


def made_up_array(dtype: str, shape: Tuple[int, ...], seed: int = 0) -> Array:
    """Values for an input that nobody gave. The type is one of ITEM_BYTES, or "string"."""
    count = math.prod(shape)
    if dtype == "string":
        return Array(dtype, shape, b"some text\0" * count)
    return Array(dtype, shape, Fill(count, dtype, *_MADE_UP_RANGES.get(dtype, (0, 0)), seed))
