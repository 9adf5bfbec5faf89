"""Reads the device's condition: heat, throttling, frequency, load and free memory."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from device_agent import hardware
from device_agent.hardware import cpufreq, number, read
from protocol import Condition

# Zones on the processor itself. Where none is named so, any will do but those that say nothing of it:
# a Jetson's PMIC zone always reads 100 C.
_CPU_ZONE = re.compile(r"cpu|soc[-_]?\d*[-_]?therm|x86_pkg|big|tsens", re.IGNORECASE)
_FALSE_ZONE = re.compile(r"pmic|batt|bcl|charg|wifi|step", re.IGNORECASE)
# Cooling devices that slow the processor, unlike fans.
_CPU_BRAKE = re.compile(r"cpufreq|cpu-balanced|^processor$", re.IGNORECASE)
# The present-state bits of a Raspberry Pi's get_throttled: under-voltage, capped, throttled, soft heat limit.
_PI_UNDER_VOLTAGE, _PI_SLOWED = 0x1, 0xE


class Sensors:
    def __init__(self) -> None:
        zones = {path: kind for path, kind in _thermal("thermal_zone*").items() if not _FALSE_ZONE.search(kind)}
        self._zones = [path for path, kind in zones.items() if _CPU_ZONE.search(kind)] or list(zones)
        self._brakes = [path for path, kind in _thermal("cooling_device*").items() if _CPU_BRAKE.search(kind)]
        self._vcgencmd = shutil.which("vcgencmd")
        self._top_khz: dict[int, int | None] = {}

    def temperature_c(self) -> float | None:
        readings = [number(zone / "temp") or 0 for zone in self._zones]
        # Most drivers count thousandths of a degree and some whole degrees; switched-off zones read nonsense.
        degrees = [reading / 1000 if reading > 1000 else float(reading) for reading in readings]
        return max((value for value in degrees if 0 < value < 130), default=None)

    def top_frequency_khz(self, core: int) -> int | None:
        """The limit that the owner has set. Heat lowers the same file, so it is not believed then."""
        if not hardware.ANDROID and not self._braking():
            self._top_khz[core] = number(cpufreq(core, "scaling_max_freq"))
        elif core not in self._top_khz:
            self._top_khz[core] = number(cpufreq(core, "cpuinfo_max_freq"))
        return self._top_khz[core]

    def condition(self, core: int) -> Condition:
        pi = self._pi_flags()
        top = self._top_khz.get(core) or self.top_frequency_khz(core)
        limit = number(cpufreq(core, "scaling_max_freq"))
        signs = [
            None if pi is None else bool(pi & _PI_SLOWED),
            self._braking() if self._brakes else None,
            limit < top if limit and top else None,
        ]
        load = read("proc/loadavg")
        return Condition(
            temperature_c=self.temperature_c(),
            throttled=max((sign for sign in signs if sign is not None), default=None),
            frequency_khz=number(cpufreq(core, "scaling_cur_freq")),
            load=float(load.split()[0]) if load else None,
            available_memory_bytes=hardware.available_memory_bytes(),
            under_voltage=None if pi is None else bool(pi & _PI_UNDER_VOLTAGE),
        )

    def _braking(self) -> bool:
        return any(number(brake / "cur_state") for brake in self._brakes)

    def _pi_flags(self) -> int | None:
        """A Pi's firmware throttles behind the kernel's back, so sysfs keeps showing the full frequency."""
        text = hardware.output_of(self._vcgencmd, "get_throttled") if self._vcgencmd else None
        found = re.search(r"throttled=0x([0-9a-fA-F]+)", text or "")
        return int(found[1], 16) if found else None


def _thermal(pattern: str) -> dict[Path, str]:
    with suppress(OSError):  # Android may deny the listing
        return {path: read(path / "type") or "" for path in (hardware.ROOT / "sys/class/thermal").glob(pattern)}
    return {}
