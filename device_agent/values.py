"""Turns pieces into bytes and arrays, and makes up the values that a job leaves out."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Iterable, Mapping, Sequence

import numpy as np

from device_agent.runtimes import Input
from protocol import ITEM_BYTES, Array, Fill, Piece, Upload, made_up_array

# Fills repeat one block, as drawing every value would cost more than the kernel. Its length is prime, so that
# rows of a tensor do not repeat, and too long for a branch predictor to learn.
_BLOCK = 16381
_UNIFORM = np.random.default_rng(0).random(_BLOCK)


def join(pieces: Iterable[Piece], uploads: Path) -> bytes:
    parts: list[bytes | memoryview] = []
    for piece in pieces:
        if isinstance(piece, Fill):
            parts += _tiles(piece)
        elif isinstance(piece, Upload):
            parts.append((uploads / piece.sha256.hex()).read_bytes())
        else:
            parts.append(piece)
    return b"".join(parts)


def _tiles(fill: Fill) -> list[memoryview]:
    block, item_bytes = _block(fill.dtype, fill.low, fill.high), ITEM_BYTES[fill.dtype]
    start, size = fill.seed * 7919 % _BLOCK * item_bytes, fill.count * item_bytes
    head = block[start : start + size]
    whole, rest = divmod(size - len(head), len(block))
    return [head, *[block] * whole, block[:rest]]


@functools.lru_cache(maxsize=128)
def _block(name: str, low: float, high: float) -> memoryview:
    dtype = np.dtype(name)
    if low == high:
        values = np.full(_BLOCK, low, dtype)
    elif dtype.kind in "fc":
        values = (_UNIFORM * (high - low) + low).astype(dtype)
        # Denormal numbers are slow on some processors.
        values[np.abs(values) < np.finfo(dtype).tiny] = high
    else:
        values = np.floor(_UNIFORM * (high - low + 1) + low).astype(dtype)
    return memoryview(values.tobytes())


def input_values(inputs: Sequence[Input], given: Mapping[str, Array], uploads: Path) -> list[np.ndarray]:
    unknown = [name for name in given if not any(name in wanted.names for wanted in inputs)]
    if unknown:
        known = ", ".join(f"{wanted.names[0]} ({wanted.dtype} {list(wanted.shape)})" for wanted in inputs)
        raise ValueError(f"the model has no input named {unknown[0]!r}; it takes {known}")
    values = []
    for position, wanted in enumerate(inputs):
        array = next((given[name] for name in wanted.names if name in given), None) or _default(wanted, position)
        if array.dtype != wanted.dtype:
            raise ValueError(f"input {wanted.names[0]!r} must be {wanted.dtype}, not {array.dtype}")
        data = join((array.data,), uploads)
        is_text = array.dtype == "string"
        flat = np.array(data.split(b"\0")[:-1], bytes) if is_text else np.frombuffer(data, array.dtype)
        values.append(flat.reshape(array.shape))
    return values


def _default(wanted: Input, seed: int) -> Array:
    if wanted.dtype not in (*ITEM_BYTES, "string"):
        raise ValueError(f"input {wanted.names[0]!r} has the type {wanted.dtype}, which lathost cannot fill")
    return made_up_array(wanted.dtype, tuple(1 if size < 0 else size for size in wanted.shape), seed)


def to_array(values: np.ndarray) -> Array:
    if values.dtype.kind in "OSU":
        texts = (item.encode() if isinstance(item, str) else bytes(item) for item in values.flat)
        return Array("string", values.shape, b"".join(text + b"\0" for text in texts))
    return Array(values.dtype.name, values.shape, values.tobytes())
