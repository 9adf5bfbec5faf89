"""Serves one paired host at a time."""

from __future__ import annotations

import select
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from device_agent import hardware
from device_agent.identity import Identity
from device_agent.runtimes import Config
from device_agent.sensors import Sensors
from device_agent.supervisor import Supervisor, WorkerError
from device_agent.uploads import Uploads
from protocol import DeviceInfo, FrameReader, RuntimeInfo, Upload, frame
from protocol.limits import CHUNK_BYTES, HEARTBEAT_S, MAX_JOBS, MAX_REQUEST_BYTES, SILENCE_S
from protocol.messages import Busy, Card, Chunk, Claim, Missing, Probe, Refusal, Run, Welcome

# While a batch runs, each step of any stranger waits its turn this long, which caps their share of a spare core.
_STRANGER_PACE_S = 0.02
# A host that vanishes without closing its connection is given up after about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}


@dataclass(frozen=True)
class _Holder:
    claim: Claim
    handle: socket.socket
    since: float


class Agent:
    def __init__(self, name: str, identity: Callable[[], Identity], scratch: Path, config: Config) -> None:
        self.name, self.identity = name, identity
        self.runtimes: tuple[RuntimeInfo, ...] = ()
        self._scratch, self._config = scratch, config
        self._id, self._board = identity().id, hardware.board()
        self._sensors, self._uploads = Sensors(), Uploads(scratch / "uploads")
        self._lease, self._pace = threading.Lock(), threading.Lock()
        self._holder: _Holder | None = None
        self._clock_stopped = threading.Event()
        self._clock_stopped.set()
        self._has_spare_core = True
        self._core = hardware.CORES[-1]

    def list_runtimes(self) -> None:
        """For the card, before any host has come."""
        worker = Supervisor(self._scratch, self._config)
        try:
            self.runtimes = worker.installed()
        finally:
            worker.stop()

    def card(self) -> Card:
        runtimes = tuple(f"{runtime.name} {runtime.version}" for runtime in self.runtimes)
        temperature_c, busy = self._sensors.temperature_c(), self._lease.locked()
        return Card(self._id, self.name, self._board, len(hardware.CORES), runtimes, temperature_c, busy)

    def yield_to_clock(self) -> None:
        """Holds a stranger back while a batch is being timed: longer if it would run on a measured core."""
        if not self._clock_stopped.is_set():
            with self._pace:
                self._clock_stopped.wait(_STRANGER_PACE_S if self._has_spare_core else 10 * _STRANGER_PACE_S)

    def serve(self, tunnel: socket.socket, reader: FrameReader, handle: socket.socket) -> None:
        claim, holder = reader.pull(tunnel.recv, Claim), self._holder
        returning = holder is not None and holder.claim.token == claim.token
        if holder and returning:
            hang_up(holder.handle)
        # A host that has just left is noticed at the next heartbeat.
        if not self._lease.acquire(timeout=(8 if returning else 2) * HEARTBEAT_S):
            holder = self._holder
            tunnel.sendall(frame(Busy(holder.claim.user, time.monotonic() - holder.since) if holder else Busy("?", 0)))
            return
        self._holder = _Holder(claim, handle, time.monotonic())
        worker = Supervisor(self._scratch, self._config, lambda data: _send_unless_gone(tunnel, data))
        try:
            _keep_alive(tunnel)
            reader.limit_bytes = MAX_REQUEST_BYTES
            self._uploads.restart()
            request = claim
            while True:
                tunnel.settimeout(4 * SILENCE_S)
                try:
                    reply = self._answer(request, worker)
                except WorkerError as error:
                    reply = Refusal(str(error))
                if reply is not None:
                    tunnel.sendall(frame(reply))
                tunnel.settimeout(None)
                request = reader.pull(tunnel.recv, Run, Chunk, Probe)
        finally:
            worker.stop()
            self._holder = None
            self._lease.release()

    def _answer(self, request: object, worker: Supervisor) -> object:
        if isinstance(request, Chunk):
            self._uploads.add(request)
            return None
        if isinstance(request, Probe):
            return worker.probe(request.runtime)
        if isinstance(request, Run):
            return self._run(request, worker)
        self.runtimes = worker.installed()
        return Welcome(self._describe(), self._sensors.condition(self._core))

    def _describe(self) -> DeviceInfo:
        cores = hardware.usable_cores()
        big = hardware.big_cores(cores)
        self._core = big[-1]
        return DeviceInfo(
            self._id, self.name, self._board, hardware.cpu(self._core), hardware.arch(), cores, big,
            hardware.memory_bytes(), self._sensors.top_frequency_khz(self._core), hardware.power_mode(),
            hardware.read(hardware.cpufreq(self._core, "scaling_governor")), self.runtimes,
        )  # fmt: skip

    def _run(self, request: Run, worker: Supervisor) -> object:
        options, jobs = request.options, request.jobs
        if len(jobs) > MAX_JOBS:
            return Refusal(f"a request is limited to {MAX_JOBS} jobs")
        if jobs:
            if not set(options.cores) <= set(hardware.CORES) or not 0 < options.threads <= len(options.cores):
                return Refusal(f"cannot run {options.threads} threads on cores {list(options.cores)}")
            try:
                missing = self._uploads.missing(p.sha256 for job in jobs for p in job.pieces() if isinstance(p, Upload))
            except OSError as error:
                return Refusal(f"cannot store the model in {self._scratch}: {error.strerror}")
            if missing:
                return Missing(missing)
            self._step_aside(options.cores)
            self._clock_stopped.clear()
            try:
                worker.run(options, jobs)
            finally:
                self._clock_stopped.set()
        return self._sensors.condition(self._core)

    def _step_aside(self, measured: tuple[int, ...]) -> None:
        spare = [core for core in hardware.CORES if core not in measured]
        self._core, self._has_spare_core = measured[-1], bool(spare)
        with suppress(OSError):
            hardware.pin(spare)


def hang_up(connection: socket.socket) -> None:
    """Wakes the thread that is blocked on the connection, which closing it would not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _send_unless_gone(tunnel: socket.socket, data: bytes) -> None:
    # A host says nothing while it waits for an answer, so anything readable is the end of the connection.
    if select.select([tunnel], [], [], 0)[0]:
        raise EOFError("the host has gone")
    # In parts, because the timeout covers a whole call and large outputs can take minutes.
    for start in range(0, len(data), CHUNK_BYTES):
        tunnel.sendall(memoryview(data)[start : start + CHUNK_BYTES])


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        with suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
