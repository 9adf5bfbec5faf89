"""The agent's handle on its worker process: starts it, feeds it, and replaces it when it dies or hangs."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from device_agent import hardware
from device_agent.runtimes import Config
from protocol import FrameReader, Job, ProtocolError, Result, RuntimeInfo, RuntimeOptions, frame
from protocol.limits import HEARTBEAT_S, MAX_REPLY_BYTES
from protocol.messages import Probe, Refusal, Run, Runtimes, Working

# Importing a GPU runtime from a cold SD card takes tens of seconds.
_START_S = 120.0


class WorkerError(Exception):
    """The worker cannot do what was asked; the message says why."""


class WorkerLost(WorkerError):
    """It crashed or hung, and is gone."""


class Supervisor:
    """`send` is given frames for the host: results as they are found, and heartbeats. It may raise to give up."""

    def __init__(self, scratch: Path, config: Config, send: Callable[[bytes], None] = lambda _: None) -> None:
        self._scratch, self._config, self._send = scratch, config, send
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._installed: tuple[RuntimeInfo, ...] = ()
        self._probed: dict[str, RuntimeInfo] = {}
        self._options: RuntimeOptions | None = None

    def installed(self) -> tuple[RuntimeInfo, ...]:
        self._start()
        return self._installed

    def probe(self, runtime: str) -> RuntimeInfo:
        self._start()
        if runtime not in self._probed:
            self._ask(Probe(runtime))
            self._probed[runtime] = self._await_start()
        return self._probed[runtime]

    def run(self, options: RuntimeOptions, jobs: Sequence[Job]) -> None:
        """Sends exactly one Result for each job."""
        if self._options not in (None, options):
            self.stop()  # a runtime's thread pools keep their first size and cores
        done, suspect = 0, -1
        while done < len(jobs):
            try:
                self.probe(options.runtime)
            except WorkerLost:
                self.probe(options.runtime)
            self._options = options
            try:
                for finished in self._attempt(options, jobs[done:]):
                    done += finished
            except WorkerLost as loss:
                # Something else may have killed or stopped it, so a job is blamed only for its second loss.
                if suspect == done and done < len(jobs):
                    self._send(frame(Result(jobs[done].id, error=str(loss))))
                    done += 1
                else:
                    suspect = done

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            with suppress(OSError):
                self._process.stdin.close()  # type: ignore[union-attr]
        self._process, self._options, self._probed = None, None, {}

    def _attempt(self, options: RuntimeOptions, jobs: Sequence[Job]) -> Iterator[int]:
        """Forwards the worker's results undecoded, and yields how many each time."""
        results, done, since = FrameReader(MAX_REPLY_BYTES), 0, time.monotonic()
        os.truncate(self._scratch / "log", 0)
        with open(self._scratch / "journal", "w+b", buffering=0) as journal:
            self._ask(Run(options, tuple(jobs)))
            while True:
                job = jobs[min(done, len(jobs) - 1)]
                allowed_s = job.timeout_s + (job.burst_ms + job.warmup_ms) / 1000
                reply = self._next_reply(min(HEARTBEAT_S, max(allowed_s, 0.05)))
                results.feed(journal.read())
                frames = list(iter(results.next_frame, None))
                self._send(b"".join(frames) or frame(Working()))
                done += len(frames)
                yield len(frames)
                if reply is not None:
                    self._accept(reply)
                    return
                if frames:
                    since = time.monotonic()
                elif time.monotonic() - since > allowed_s:
                    self.stop()
                    raise WorkerLost(f"the model did not finish within {allowed_s:.3g} s")
                elif self._is_stopped():
                    self.stop()
                    raise WorkerLost("the runtime's process was stopped by a signal")

    def _is_stopped(self) -> bool:
        """This kind of hang can be told from a slow model, so it need not cost the whole timeout."""
        assert self._process is not None
        return "\nState:\tT" in (hardware.read(f"proc/{self._process.pid}/status") or "")

    def _start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        # The agent may be running from a checkout or a bundle that a new interpreter would not find.
        entry = "import sys; sys.path[0] = sys.argv.pop(); from device_agent.worker import main; main()"
        root = str(Path(__file__).parent.parent)
        command = [sys.executable, "-c", entry, str(self._scratch), json.dumps(self._config), root]
        pipe = subprocess.PIPE
        with open(self._scratch / "log", "ab") as log, hardware.unpinned():
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=_environment())
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process.stdout, self._replies), daemon=True).start()
        self._installed = self._await_start().installed

    def _ask(self, request: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        # From a thread, because a stopped worker would block this one, and with it the watch for hangs.
        threading.Thread(target=_write, args=(self._process.stdin, frame(request)), daemon=True).start()

    def _next_reply(self, timeout_s: float) -> Any:
        try:
            return self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _await_start(self) -> Any:
        for _ in range(int(_START_S / HEARTBEAT_S)):
            reply = self._next_reply(HEARTBEAT_S)
            if reply is not None:
                return self._accept(reply)
            self._send(frame(Working()))
        self.stop()
        raise WorkerLost(f"the runtime did not start within {_START_S:.0f} s")

    def _accept(self, reply: Any) -> Any:
        if isinstance(reply, Refusal):
            raise WorkerError(reply.reason)
        if isinstance(reply, Exception):
            raise WorkerLost(self._cause_of_death())
        return reply

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        status = self._process.returncode
        self.stop()
        if status is not None and status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            if name == "SIGKILL":
                return "the runtime's process was killed (SIGKILL), most likely for lack of memory"
            cause = f"the runtime crashed ({name})"
        else:
            cause = f"the runtime's process ended with status {status}"
        log = (self._scratch / "log").read_text(errors="replace").splitlines()
        last_words = [line[:300] for line in log if line.strip() and not line.startswith(("INFO", "WARNING"))]
        return ": ".join([cause, *last_words[-1:]])


def _environment() -> dict[str, str]:
    # By default glibc hands freed memory back at once, and every load pays to fault it in again.
    kept_bytes = min(256 << 20, hardware.memory_bytes() // 16)
    malloc = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(kept_bytes), "MALLOC_TOP_PAD_": str(4 << 20)}
    return {**os.environ, **malloc, "OPENBLAS_NUM_THREADS": "1"}


def _write(pipe: Any, data: bytes) -> None:
    with suppress(OSError, ValueError):  # its death is noticed by _listen
        pipe.write(data)
        pipe.flush()


def _listen(pipe: Any, replies: queue.SimpleQueue[Any]) -> None:
    reader = FrameReader(MAX_REPLY_BYTES)
    with pipe:
        try:
            while True:
                replies.put(reader.pull(pipe.read1, Runtimes, RuntimeInfo, Refusal, Working))
        except (EOFError, OSError, ProtocolError) as end:
            replies.put(end)
