"""A claimed device. It hides the wire, and rides out dropped links, restarts and heat."""

from __future__ import annotations

import getpass
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol, TypeVar

from host.devices.heat import wait_until_cool
from host.devices.link import LINK_ERRORS, Link
from host.devices.local import LocalAgent
from host.devices.remote import RemoteAgent
from host.devices.requests import RequestBuilder
from host.system.errors import UserError
from host.system.terminal import printable, say
from protocol import Condition, DeviceInfo, Job, ProtocolError, Result, RuntimeInfo, RuntimeOptions
from protocol.messages import Busy, Claim, Missing, Probe, Refusal, Run, Welcome

T = TypeVar("T")

# Long enough for a board to reboot and rejoin Wi-Fi.
RECONNECT_S = 300.0
# A link that opens every time, and fails every time before any result, will not get better.
_MAX_FRUITLESS_RECONNECTS = 8


class Route(Protocol):
    """A way to one agent, however often it has to be taken."""

    def connect(self) -> Link: ...

    def close(self) -> None: ...


@contextmanager
def open_device(spec: str = "local", python: str = sys.executable, agent_args: Sequence[str] = ()) -> Iterator[Device]:
    """`spec` is `local`, `host:port` or a discovered name. `python` and `agent_args` start the local agent."""
    route: Route = LocalAgent(python, agent_args) if spec == "local" else RemoteAgent(spec)
    try:
        device = Device(spec, route)
        try:
            yield device
        finally:
            device.close()
    finally:
        route.close()


class Device:
    info: DeviceInfo
    last_condition: Condition

    def __init__(self, spec: str, route: Route) -> None:
        self.spec, self.is_local = spec, spec == "local"
        self.reconnects = 0
        self.waited_s = 0.0  # spent cooling down and reconnecting
        self._route, self._requests = route, RequestBuilder()
        self._claim = Claim(_user(), secrets.token_bytes(16))
        self._runtimes: dict[str, RuntimeInfo] = {}
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._failures = 0
        self._cools_down = True
        try:
            busy = self._connect()
        except LINK_ERRORS as error:
            raise UserError(f"the link to {spec} failed: {error}", "Check the network and try again.") from error
        if busy:
            raise UserError(
                f"{spec} is in use by {printable(busy.user)}, for the last {busy.held_s / 60:.0f} min",
                "Try again when they have finished.",
            )

    def runtime(self, name: str) -> RuntimeInfo:
        with self._lock:
            if name not in self._runtimes:
                self._runtimes[name] = self._persist(lambda: self._probe(name))
            return self._runtimes[name]

    def resolve(self, options: RuntimeOptions) -> RuntimeOptions:
        cores, big = self.info.cores, self.info.big_cores
        chosen = tuple(sorted(set(options.cores)))
        if options.threads < 1:
            raise UserError(f"cannot run {options.threads} threads", "Give --threads 1 or more.")
        if unknown := [core for core in chosen if core not in cores]:
            raise UserError(f"{self.spec} has no usable core {unknown[0]}", f"Choose --cores from {_listed(cores)}.")
        if options.threads > len(chosen or cores):
            raise UserError(
                f"{options.threads} threads need as many cores, and {self.spec} would use {_listed(chosen or cores)}",
                "Use fewer --threads or more --cores.",
            )
        slowest_first = [core for core in cores if core not in big] + list(big)
        return replace(options, cores=chosen or tuple(sorted(slowest_first[-options.threads :])))

    def condition(self) -> Condition:
        with self._lock:
            return self._persist(self._read_condition)

    def run(self, options: RuntimeOptions, jobs: Sequence[Job], wait_for_cool: bool = True) -> list[Result]:
        """One Result per job, in order. Without `wait_for_cool`, a throttled device is used as it is."""
        with self._lock:
            options = self.resolve(options)
            self.runtime(options.runtime)
            shrunk = self._requests.shrink(jobs)
            results: list[Result] = []
            while len(results) < len(jobs):
                if wait_for_cool and self._cools_down and self.last_condition.throttled:
                    self._cool_down()
                first, before = len(results), self.last_condition
                self._persist(lambda: self._request(options, shrunk, results))
                # A device that never stops throttling is measured as it is: there is nothing better to retake.
                if self._cools_down and (before.throttled or self.last_condition.throttled):
                    results[first:] = [replace(result, disturbed=True) for result in results[first:]]
                self._cools_down |= not self.last_condition.throttled
            return results

    def close(self) -> None:
        """May be called while another thread is in `run`, which then raises."""
        self._closed.set()
        self._link.close()

    def _connect(self) -> Busy | None:
        self._link = link = self._route.connect()
        try:
            link.send(self._claim)
            answer = link.receive(Welcome, Busy, Refusal)
            if isinstance(answer, Refusal):
                raise UserError(f"{self.spec}: {_lines(answer.reason)}", "There, run: python -m device_agent --check")
        except BaseException:
            link.close()
            raise
        if isinstance(answer, Busy):
            link.close()
            return answer
        self.info, self.last_condition = answer.info, answer.condition
        return None

    def _probe(self, name: str) -> RuntimeInfo:
        self._link.send(Probe(name))
        answer = self._link.receive(RuntimeInfo, Refusal)
        if isinstance(answer, Refusal):
            others = ", ".join(runtime.name for runtime in self.info.runtimes if runtime.name != name)
            raise UserError(
                f"{self.spec} cannot start the runtime {name}: {_lines(answer.reason)}",
                f"Available there: {printable(others) or 'none'}.",
            )
        return answer

    def _read_condition(self) -> Condition:
        self._link.send(Run(RuntimeOptions(), ()))
        self.last_condition = self._link.receive(Condition)
        return self.last_condition

    def _request(self, options: RuntimeOptions, jobs: list[Job], results: list[Result]) -> None:
        """Appends results as they come, so that a dropped link costs only the jobs still to come."""
        if len(results) == len(jobs):
            return
        request, count = self._requests.next_request(options, jobs[len(results) :])
        if request is None:
            results.append(Result(jobs[len(results)].id, error="the model is over the size that an agent accepts"))
            return
        self._link.send_frame(request)
        answer = self._link.receive(Result, Missing, Refusal)
        if isinstance(answer, Missing):
            for chunk in self._requests.chunks(answer.sha256s):
                self._link.send(chunk)
            self._link.send_frame(request)
            answer = self._link.receive(Result, Refusal)
        for left in reversed(range(count)):
            if isinstance(answer, Refusal):
                break
            if answer.id != jobs[len(results)].id:
                raise ProtocolError("a result for another job")
            results.append(replace(answer, error=printable(answer.error)) if answer.error else answer)
            self._failures = 0
            answer = self._link.receive(Result if left else Condition, Refusal)
        if isinstance(answer, Refusal):
            raise UserError(f"{self.spec}: {_lines(answer.reason)}", "Put that right on the device and try again.")
        self.last_condition = answer

    def _persist(self, exchange: Callable[[], T]) -> T:
        while True:
            try:
                outcome = exchange()
            except LINK_ERRORS as error:
                self._reconnect(error)
            except KeyboardInterrupt:
                self._link.close()  # the rest of the answer must not be taken for that of the next request
                raise
            else:
                self._failures = 0
                return outcome

    def _reconnect(self, error: Exception) -> None:
        self._link.close()
        self._failures += 1
        before, started, cause = self.info, time.monotonic(), str(error)
        if not self._closed.is_set():
            say(f"{self.spec}: the link was lost ({cause}); reconnecting for up to {RECONNECT_S / 60:.0f} min")
        while not self._closed.is_set() and self._failures <= _MAX_FRUITLESS_RECONNECTS:
            try:
                busy = self._connect()
                if busy is None:
                    self.reconnects += 1
                    self.waited_s += time.monotonic() - started
                    self._require_same_target(before)
                    return
                cause = f"it is now in use by {printable(busy.user)}"
            except LINK_ERRORS as again:
                cause = str(again)
            waited_s = time.monotonic() - started
            if waited_s > RECONNECT_S:
                break
            self._closed.wait(min(2.0, 0.1 + waited_s / 4))
        self._closed.set()  # a caller that goes on to its next model must not wait all over again
        raise UserError(f"lost {self.spec}: {cause}", "Check that its agent is running, then repeat the command.")

    def _require_same_target(self, before: DeviceInfo) -> None:
        for fact in ("cpu", "arch", "power_mode", "max_frequency_khz", "runtimes"):
            old, new = getattr(before, fact), getattr(self.info, fact)
            if fact == "runtimes":
                old, new = (
                    [f"{r.package} {r.version}" for r in side if r.name in self._runtimes] for side in (old, new)
                )
            if old != new:
                self.close()
                raise UserError(
                    printable(f"{self.spec} came back as another target: {fact} was {old} and is now {new}"),
                    "Restore it, or repeat the command to measure it as it is now.",
                )

    def _cool_down(self) -> None:
        started = time.monotonic()
        self._cools_down = wait_until_cool(self.spec, self.last_condition, self.condition, self._closed.wait)
        self.waited_s += time.monotonic() - started


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"[:200]
    return socket.gethostname()


def _listed(cores: Sequence[int]) -> str:
    return ",".join(map(str, cores))


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))
