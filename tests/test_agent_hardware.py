"""Reading boards, on imitations of their /sys and /proc."""

import os

import pytest

from device_agent import hardware
from device_agent.sensors import Sensors

CPU = "sys/devices/system/cpu/cpu"


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
            (tmp_path / name).chmod(0o755)

    return write


def zones(**readings):
    return {
        f"sys/class/thermal/thermal_zone{number}/{name}": value
        for number, (kind, reading) in enumerate(readings.items())
        for name, value in (("type", kind), ("temp", reading))
    }


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
@pytest.mark.parametrize(
    ("flags", "throttled", "weak"),
    [("0x0", False, False), ("0xe0000", False, False), ("0x80008", True, False), ("0x50005", True, True)],
)
def test_a_pi_is_throttled_only_when_its_firmware_says_so_now(board, flags, throttled, weak):
    board({"bin/vcgencmd": f"#!/bin/sh\necho throttled={flags}", f"{CPU}3/cpufreq/scaling_cur_freq": 1_800_000})
    board({**zones(cpu_thermal=81_250), "proc/device-tree/model": "Raspberry Pi 4 Model B Rev 1.4\0"})
    now = Sensors().condition(3)
    assert (now.throttled, now.under_voltage, now.temperature_c, now.frequency_khz) == (
        throttled,
        weak,
        81.25,
        1_800_000,
    )
    assert hardware.board() == "Raspberry Pi 4 Model B Rev 1.4"


def test_a_jetson_has_a_power_mode_and_its_pmic_zone_is_ignored(board):
    board(zones(AO_therm=45_000, PMIC_Die=100_000, off=-256_000))
    board({"var/lib/nvpmodel/status": "pmode:0002 fmode:quiet"})
    assert Sensors().temperature_c() == 45 and hardware.power_mode() == "2"
    board({"etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_15W >"})
    assert hardware.power_mode() == "MODE_15W"


def test_heat_lowers_the_frequency_limit_without_changing_the_target(board):
    brake, fan = "sys/class/thermal/cooling_device0/", "sys/class/thermal/cooling_device1/"
    board({brake + "type": "cpufreq-cpu0", brake + "cur_state": 0, fan + "type": "pwm-fan", fan + "cur_state": 3})
    board({f"{CPU}0/cpufreq/scaling_max_freq": 1_500_000, f"{CPU}0/cpufreq/cpuinfo_max_freq": 2_000_000})
    sensors = Sensors()
    assert (sensors.top_frequency_khz(0), sensors.condition(0).throttled) == (1_500_000, False)
    board({brake + "cur_state": 2, f"{CPU}0/cpufreq/scaling_max_freq": 900_000})
    assert (sensors.top_frequency_khz(0), sensors.condition(0).throttled) == (1_500_000, True)


@pytest.mark.parametrize(
    ("fact", "speeds", "big"),
    [
        ("cpu_capacity", [380, 380, 380, 380, 870, 870, 870, 1024], (4, 5, 6, 7)),
        ("cpu_capacity", [1024, 530, 530, 870], (3, 0)),
        ("cpufreq/cpuinfo_max_freq", [1416, 1416, 1800, 1800], (2, 3)),
        ("cpufreq/cpuinfo_max_freq", [4700, 4900, 4700, 4700], (0, 2, 3, 1)),
        ("nothing", [1, 1], (0, 1)),
    ],
)
def test_big_cores_leave_out_the_little_ones_and_end_with_the_fastest(board, fact, speeds, big):
    board({f"{CPU}{core}/{fact}": speed for core, speed in enumerate(speeds)})
    assert hardware.big_cores(range(len(speeds))) == big


def test_the_cpu_is_named_for_the_measured_core(board):
    block = "processor\t: {}\nBogoMIPS\t: 48.00\nCPU implementer\t: 0x41\nCPU part\t: {}\n"
    board({"proc/cpuinfo": "\n".join([block.format(0, "0xd05"), block.format(1, "0xd0b")])})
    assert (hardware.cpu(0), hardware.cpu(1)) == ("Cortex-A55", "Cortex-A76")


def test_free_memory_respects_a_containers_limit(board):
    board({"proc/meminfo": "MemTotal: 8000 kB\nMemAvailable:    4000 kB"})
    assert hardware.available_memory_bytes() == 4000 << 10
    board({"sys/fs/cgroup/memory.max": 1000, "sys/fs/cgroup/memory.stat": "anon 300\nfile 600"})
    assert hardware.available_memory_bytes() == 700


def test_a_device_that_denies_everything_reports_nothing(board):
    assert set(vars(Sensors().condition(0)).values()) == {None}
