"""`--check`: tests the device's set-up and says what would mend or improve it."""

from __future__ import annotations

import importlib.util
import platform
import ssl
import sys
from typing import Iterator, NamedTuple

from device_agent import advertise, hardware, runtimes
from device_agent.sensors import Sensors
from device_agent.server import listen
from device_agent.supervisor import Supervisor, WorkerError

# Above this load, other programs are likely to take the measured core now and then.
_BUSY_LOAD_PER_CORE = 0.5


class Finding(NamedTuple):
    verdict: str  # ok, note or FAIL
    topic: str
    text: str


def check(worker: Supervisor, bind: str, port: int) -> list[Finding]:
    try:
        return [*_software(worker), *_network(bind, port), *_hardware()]
    finally:
        worker.stop()


def _software(worker: Supervisor) -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} on {hardware.arch()}")
    if not ssl.HAS_TLSv1_3:
        yield Finding("FAIL", "tls", f"{ssl.OPENSSL_VERSION} has no TLS 1.3; use a Python built with OpenSSL 1.1.1+")
    if importlib.util.find_spec("numpy") is None:
        command = "pkg install python-numpy" if hardware.ANDROID else f"{sys.executable} -m pip install numpy"
        yield Finding("FAIL", "numpy", f"not installed. Run: {command}")
        return
    try:
        names = [runtime.name for runtime in worker.installed()]
    except WorkerError as error:
        yield Finding("FAIL", "worker", f"{error}. Reinstall numpy.")
        return
    for name in names or runtimes.names()[:1]:
        try:
            found = worker.probe(name)
            yield Finding("ok", name, " ".join([found.package, found.version, *found.accelerators]))
        except WorkerError as error:
            yield Finding("FAIL", name, " ".join(str(error).split("\n ")))


def _network(bind: str, port: int) -> Iterator[Finding]:
    try:
        listen(bind, port).close()
        yield Finding("ok", "port", f"{port} is free")
    except OSError as error:
        yield Finding("note", "port", f"cannot listen on {port}: {error.strerror}. Is the agent running already?")
    if advertise.available():
        yield Finding("ok", "discovery", "zeroconf is installed")
    else:
        yield Finding("note", "discovery", "hosts must use host:port. To be found by name: pip install zeroconf")


def _hardware() -> Iterator[Finding]:
    cores = hardware.usable_cores()
    big = hardware.big_cores(cores)
    now = Sensors().condition(big[-1])
    yield Finding("ok", "board", f"{hardware.board()}, {hardware.memory_bytes() >> 20} MiB")
    yield Finding("ok", "cores", f"{hardware.cpu(big[-1])}; usable {list(cores)}, big {list(big)}")
    if now.temperature_c is None:
        yield Finding("note", "sensors", "no temperature is readable; a sweep relies on its reference kernel")
    else:
        yield Finding("ok", "sensors", f"{now.temperature_c:.0f} C")
    if now.under_voltage:
        yield Finding("note", "power", "the supply is too weak, which slows the board")
    elif now.throttled:
        yield Finding("note", "heat", "throttled now; a heat sink or a fan would help")
    if now.load and now.load > _BUSY_LOAD_PER_CORE * len(cores) + 0.5:
        yield Finding("note", "load", f"{now.load:.1f}; stopping other programs would steady the timings")
    governor = hardware.read(hardware.cpufreq(big[-1], "scaling_governor"))
    if governor not in (None, "performance") and not hardware.ANDROID:
        yield Finding("note", "governor", f"{governor}; the performance governor would steady the timings")
    if mode := hardware.power_mode():
        yield Finding("ok", "power mode", f"{mode}; a predictor holds for this mode only")
    if hardware.ANDROID:
        yield Finding("note", "android", "run termux-wake-lock and keep Termux in front, or it loses the big cores")
