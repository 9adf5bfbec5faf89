"""Caps on memory and time, so that a fuzz test fails instead of taking the machine down."""

import contextlib
import resource
import signal
from pathlib import Path

import pytest


@contextlib.contextmanager
def capped(more_bytes=1 << 30, seconds=120):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it took over {seconds} s of processor time"))
    resource.setrlimit(resource.RLIMIT_AS, (in_use + more_bytes, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
