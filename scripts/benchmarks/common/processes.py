"""Runs and times `lathost` as a process of its own, from this checkout."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from host.system.errors import UserError
from scripts.installing.environments import ROOT

_MOST_RUNS = 5
_ENOUGH_S = 2.0  # once the runs have taken this long together, a start's noise no longer matters
_PEAK_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # macOS counts bytes, and Linux kibibytes


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # resident, with mapped pages. On Linux it is never below the size of the process that asks.


def start_python(*arguments: object, **options: Any) -> subprocess.Popen:
    """As after an install, the process finds compiled modules from its second run on."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)


def python_output(*arguments: object, cwd: Path | None = None) -> str:
    """What it printed, even if it then failed. Its errors go to stderr."""
    return start_python(*arguments, cwd=cwd, stdout=subprocess.PIPE, text=True).communicate()[0]


def start_lathost(*arguments: object, cwd: Path | None = None) -> subprocess.Popen:
    """Only its messages are shown."""
    return start_python("-m", "host", *arguments, cwd=cwd, stdout=subprocess.DEVNULL)


def run_lathost(*arguments: object, cwd: Path | None = None) -> None:
    _require_success(start_lathost(*arguments, cwd=cwd).wait(), arguments[0])


def time_lathost(*arguments: object, cwd: Path | None = None) -> Cost:
    """The quickest of up to five runs. It needs Linux or macOS."""
    runs: list[Cost] = []
    while len(runs) < _MOST_RUNS and sum(run.seconds for run in runs) < _ENOUGH_S:
        started = time.perf_counter()
        process = start_lathost(*arguments, cwd=cwd)
        _, status, usage = os.wait4(process.pid, 0)
        runs.append(Cost(time.perf_counter() - started, usage.ru_maxrss / _PEAK_UNITS_PER_MB))
        process.returncode = os.waitstatus_to_exitcode(status)
        _require_success(process.returncode, arguments[0])
    return min(runs)


def _require_success(status: int, command: object) -> None:
    if status:
        raise UserError(f"lathost {command} ended with status {status}", "Its own message is above.")


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started
