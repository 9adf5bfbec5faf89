"""Reads what the device is. Nothing here changes a setting of the device, and whatever is unreadable is None."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence

ROOT = Path("/")  # tests point this at copies of boards' /sys and /proc
_PR_SET_PDEATHSIG = 1
ANDROID = hasattr(sys, "getandroidapilevel")
_CAN_PIN = hasattr(os, "sched_setaffinity")
# Taken at import, before the agent first moves itself away from measured cores.
CORES = tuple(sorted(os.sched_getaffinity(0)) if _CAN_PIN else range(os.cpu_count() or 1))

# A little core has less than this share of the best one's capacity. Favoured x86 cores differ by a few percent.
_LITTLE_SHARE = 0.85
_ARM_PARTS = {
    "0xb76": "ARM1176", "0xc07": "Cortex-A7", "0xd03": "Cortex-A53", "0xd04": "Cortex-A35", "0xd05": "Cortex-A55",
    "0xd07": "Cortex-A57", "0xd08": "Cortex-A72", "0xd09": "Cortex-A73", "0xd0a": "Cortex-A75",
    "0xd0b": "Cortex-A76", "0xd0c": "Neoverse-N1", "0xd0d": "Cortex-A77", "0xd41": "Cortex-A78",
    "0xd42": "Cortex-A78AE", "0xd44": "Cortex-X1", "0xd46": "Cortex-A510", "0xd47": "Cortex-A710",
    "0xd48": "Cortex-X2", "0xd4d": "Cortex-A715", "0xd4e": "Cortex-X3",
}  # fmt: skip


def read(path: str | Path) -> str | None:
    try:
        with open(os.path.join(ROOT, path), "rb", buffering=0) as file:
            return (file.read() or b"").decode(errors="replace").strip("\0 \n")
    except OSError:
        return None


def number(path: str | Path) -> int | None:
    text = read(path) or ""
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def kilobyte_field(path: str, key: str) -> int | None:
    found = re.search(rf"^{key}:\s*(\d+) kB", read(path) or "", re.MULTILINE)
    return int(found[1]) << 10 if found else None


def output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=2, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def cpufreq(core: int, name: str) -> str:
    return f"sys/devices/system/cpu/cpu{core}/cpufreq/{name}"


def board() -> str:
    if ANDROID:
        return output_of("getprop", "ro.product.model") or "Android"
    return read("proc/device-tree/model") or read("sys/class/dmi/id/product_name") or platform.system()


def cpu(core: int) -> str:
    blocks = [
        dict(re.findall(r"^(.+?)\s*: (.*)$", b, re.MULTILINE)) for b in (read("proc/cpuinfo") or "").split("\n\n")
    ]
    facts = next((block for block in blocks if block.get("processor") == str(core)), blocks[0])
    if "CPU part" in facts:
        maker, part = facts.get("CPU implementer"), facts["CPU part"]
        return _ARM_PARTS[part] if maker == "0x41" and part in _ARM_PARTS else f"ARM {maker}:{part}"
    if sys.platform == "darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    return facts.get("model name") or platform.processor() or platform.machine()


def arch() -> str:
    """That of this Python: 32-bit Raspberry Pi OS boots a 64-bit kernel."""
    machine = platform.machine()
    return "armv7l" if machine in ("aarch64", "armv8l") and sys.maxsize < 1 << 32 else machine


def usable_cores() -> tuple[int, ...]:
    """A Jetson's power mode takes cores offline, and Android takes the big ones from apps in the background."""
    with unpinned():
        return tuple(sorted(os.sched_getaffinity(0))) if _CAN_PIN else CORES


def big_cores(cores: Sequence[int]) -> tuple[int, ...]:
    """All but the slowest class, fastest last."""
    for fact in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {core: number(f"sys/devices/system/cpu/cpu{core}/{fact}") or 0 for core in cores}
        if all(speeds.values()):
            slowest, fastest = min(speeds.values()), max(speeds.values())
            floor = slowest if slowest < _LITTLE_SHARE * fastest else 0
            return tuple(sorted((core for core in cores if speeds[core] > floor), key=speeds.__getitem__))
    return tuple(cores)


def power_mode() -> str | None:
    """A Jetson's nvpmodel mode, by name if its table is readable."""
    found = re.search(r"pmode:(\d+)", read("var/lib/nvpmodel/status") or "")
    if not found:
        return None
    named = re.search(rf"^< POWER_MODEL ID={int(found[1])} NAME=(\S+)", read("etc/nvpmodel.conf") or "", re.MULTILINE)
    return named[1] if named else str(int(found[1]))


@functools.lru_cache(maxsize=None)
def memory_bytes() -> int:
    if sys.platform == "win32":
        import ctypes

        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory_bytes() -> int | None:
    """What can be taken without swapping, within a container's limit if there is one."""
    free = kilobyte_field("proc/meminfo", "MemAvailable")
    limit = number("sys/fs/cgroup/memory.max")
    used = re.search(r"^anon (\d+)", read("sys/fs/cgroup/memory.stat") or "", re.MULTILINE) if limit else None
    return min(free, max(0, limit - int(used[1]))) if free and limit and used else free


def pin(cores: Sequence[int]) -> None:
    """Confines every thread of this process, where the system can. OSError unless it gets all of `cores`."""
    if _CAN_PIN and cores:
        os.sched_setaffinity(0, cores)
        if os.sched_getaffinity(0) != set(cores):
            raise OSError("some cores are unavailable")
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)


def is_pinned(cores: Sequence[int]) -> bool:
    """Android moves an app that leaves the screen to the little cores, pinned or not."""
    return not _CAN_PIN or not cores or os.sched_getaffinity(0) <= set(cores)


@contextmanager
def unpinned() -> Iterator[None]:
    """Gives this thread, and so any process that it starts, all of the agent's cores for a moment."""
    if not _CAN_PIN:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, CORES)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


def end_with_parent() -> None:
    """On Linux, has this process killed when its parent ends. Left behind, it would spoil the next timings."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
