"""The process in which runtimes live, so that the agent can lose it.

Requests come on stdin. Results are appended to a journal file, and only the end of a batch is announced on stdout:
the agent sleeps through the batch, yet knows after a crash which job it was.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from device_agent import hardware, runtimes, timing
from device_agent.runtimes import Config
from protocol import FrameReader, RuntimeInfo, RuntimeOptions, frame
from protocol.limits import MAX_REQUEST_BYTES
from protocol.messages import Probe, Refusal, Run, Runtimes, Working


def main() -> None:
    scratch, config = Path(sys.argv[1]), json.loads(sys.argv[2])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tempfile.tempdir = str(scratch)  # so that a runtime's files go with the agent's, even if this process is killed
    _be_expendable()
    # Runtimes print to stdout too; that goes to the log with stderr.
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)
        requests = FrameReader(MAX_REQUEST_BYTES)
        reply: object = Runtimes(_installed(config))
        with suppress(EOFError, BrokenPipeError):
            while True:
                replies.write(frame(reply))
                replies.flush()
                request = requests.pull(lambda size: os.read(0, size), Probe, Run)
                reply = (
                    _probe(request.runtime, config) if isinstance(request, Probe) else _run(request, config, scratch)
                )


def _be_expendable() -> None:
    """When memory runs out, the kernel should pick this process; when it crashes, no model should land on disk."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        hardware.end_with_parent()


def _forbid_swapping(options: RuntimeOptions) -> None:
    """Makes an allocation beyond the free memory fail, for needs that show only once a model is loaded."""
    if sys.platform != "linux" or hardware.ANDROID:
        return
    import resource

    free, held = hardware.available_memory_bytes(), hardware.kilobyte_field("proc/self/status", "VmData")
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    # Settings choose accelerators, whose drivers reserve far more than they ever touch.
    if free and held and not options.settings:
        with suppress(ValueError, OverflowError):  # the owner's own limit, or a 32-bit address space, is lower still
            resource.setrlimit(resource.RLIMIT_DATA, (held + free, ceiling))


def _installed(config: Config) -> tuple[RuntimeInfo, ...]:
    found = []
    for name in runtimes.names():
        with suppress(Exception):  # a broken one is left out here, and explained when it is probed
            found.append(runtimes.find(name).describe(config))
    return tuple(filter(None, found))


def _probe(name: str, config: Config) -> RuntimeInfo | Refusal:
    if name not in runtimes.names():
        return Refusal("there is no such runtime")
    try:
        runtime = runtimes.find(name)
    except Exception as error:
        return Refusal(str(error))
    try:
        return runtime.probe(config)
    except Exception as error:
        return Refusal(f"{timing.describe_error(runtime, error)}\n  On the device, run: {runtime.install_command()}")


def _run(request: Run, config: Config, scratch: Path) -> Working | Refusal:
    options, uploads = request.options, scratch / "uploads"
    try:
        hardware.pin(options.cores)
    except OSError:
        return Refusal(f"cores {list(options.cores)} are offline or denied to the agent")
    runtime = runtimes.find(options.runtime)
    _forbid_swapping(options)
    gc.disable()
    with open(scratch / "journal", "ab", buffering=0) as journal:
        for job in request.jobs:
            journal.write(frame(timing.run_job(job, runtime, options, config, uploads)))
            gc.collect(0)  # a model caught in a cycle must not outlive its job
    return Working()
