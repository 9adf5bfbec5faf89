"""What commands print: tables and JSON on stdout, messages on stderr."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO


def say(message: str) -> None:
    try:
        print(message, file=sys.stderr, flush=True)
    except BrokenPipeError:  # nobody reads the progress any more, which is no reason to stop the work
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """For a stream whose reader has gone. Without this, Python complains again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_error(message: str) -> None:
    say("\n".join(map(printable, f"error: {message}".split("\n"))))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Columns whose index is in `right` are aligned right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        cells = [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(line)]
        print("  ".join(cells).rstrip())


def printable(text: str) -> str:
    """Names from models and devices must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def format_ms(latency_ms: float) -> str:
    decimals = 4 if latency_ms < 0.1 else 3 if latency_ms < 1 else 2 if latency_ms < 100 else 1
    return f"{latency_ms:.{decimals}f} ms"


def format_bytes(count: float) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count:.0f} B" if count < 2**10 else f"{count / size:.{2 if count < 10 * size else 1}f} {unit}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return " ".join(f"{count} {unit}" for count, unit in ((minutes, "min"), (rest, "s")) if count) or "0 s"
