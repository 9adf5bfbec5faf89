"""`Device.run` on boards that fail: dropped links, restarts, lost workers, heat and little memory."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from agents import Relay, RunningAgent, one_operator, quick_jobs, wait_for

from host.devices import open_device
from host.devices.heat import wait_until_cool
from host.system.errors import UserError
from predictor import Network
from protocol import Condition, Job, RuntimeOptions
from tests.files import write_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and signals")
OPTIONS = RuntimeOptions()
# Runs the agent and its worker on an imitation of /sys and /proc.
SITE = "import pathlib, device_agent.hardware as h; h.ROOT = pathlib.Path({!r})"


@pytest.fixture
def agent(tmp_path, monkeypatch):
    with RunningAgent(tmp_path / "state") as running:
        monkeypatch.setenv("LATHOST_PAIRING_CODE", running.code)
        yield running


@pytest.fixture
def board(tmp_path, monkeypatch):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "draft").write_text(str(content))
        (tmp_path / "draft").replace(tmp_path / name)

    write("sitecustomize.py", SITE.format(str(tmp_path)))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parent.parent}")
    monkeypatch.setattr("host.devices.heat._POLL_S", 0.01)
    write("sys/class/thermal/cooling_device0/type", "cpufreq-cpu0")
    write.throttle = lambda level: write("sys/class/thermal/cooling_device0/cur_state", level)
    write.throttle(0)
    return write


def run_during(fault, agent, device):
    """Springs `fault` once a batch has begun, and checks that every job still gets its samples."""
    journal = agent.state / "scratch-0/journal"
    journal.unlink(missing_ok=True)
    jobs = quick_jobs(20, burst_ms=0, warmup_ms=20)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(device.run, OPTIONS, jobs)
        wait_for(lambda: journal.exists() and journal.stat().st_size)
        fault()
        results = running.result()
    assert [(result.id, result.error, len(result.samples_ns)) for result in results] == [
        (n, None, 2) for n in range(20)
    ]


def test_a_batch_survives_lost_links_agents_and_workers(agent, monkeypatch):
    monkeypatch.setattr("host.devices.link.SILENCE_S", 3.0)
    with Relay(agent.port) as relay, open_device(relay.spec) as device:
        for fault in (relay.cut, lambda: (agent.kill(), agent.start()), relay.mute):
            before = device.reconnects
            run_during(fault, agent, device)
            device.condition()
            assert device.reconnects > before
        for number in (signal.SIGKILL, signal.SIGSTOP):
            run_during(lambda number=number: os.kill(agent.worker(), number), agent, device)


def test_an_upload_survives_a_cut_half_way(agent):
    def cut_once(data, offset, upstream):
        if offset > 500_000:
            relay.alter = None
            relay.cut()
        return data

    with Relay(agent.port, alter=cut_once) as relay, open_device(relay.spec) as device:
        (result,) = device.run(OPTIONS, [Job(0, one_operator(size=500_000, weights=bytes(2_000_000)))])
        assert result.samples_ns and device.reconnects == 1


def test_a_killed_local_agent_is_started_again_and_leaves_no_files():
    with open_device() as device:
        scratch = Path(device._route._scratch)
        device._route._process.kill()
        assert device.run(OPTIONS, quick_jobs(1))[0].samples_ns and device.reconnects == 1
    assert not scratch.exists() and not Path(device._route._scratch).exists()


def test_an_agent_that_stays_dead_is_a_clear_error(agent, monkeypatch):
    monkeypatch.setattr("host.devices.device.RECONNECT_S", 0.2)
    with open_device(agent.spec) as device:
        agent.kill()
        with pytest.raises(UserError, match=f"lost {agent.spec}"):
            device.run(OPTIONS, quick_jobs(1))
    with pytest.raises(UserError, match=f"no lathost agent answers at {agent.spec}"):
        open_device(agent.spec).__enter__()


def test_a_host_that_leaves_mid_batch_frees_the_device(agent):
    with ThreadPoolExecutor() as pool:
        with open_device(agent.spec) as device:
            running = pool.submit(device.run, OPTIONS, quick_jobs(2000, warmup_ms=500))
            wait_for(agent.has_run_anything)
        assert isinstance(running.exception(), UserError)
    with open_device(agent.spec) as device:
        assert device.run(OPTIONS, quick_jobs(1))[0].samples_ns
    wait_for(lambda: agent.worker() is None)


def test_a_board_that_returns_in_another_power_mode_is_not_mixed_in(board):
    board("var/lib/nvpmodel/status", "pmode:0000")
    with open_device() as device, pytest.raises(UserError, match="power_mode was 0 and is now 1"):
        board("var/lib/nvpmodel/status", "pmode:0001")
        device._route._process.kill()
        device.run(OPTIONS, quick_jobs(1))


def test_heat_marks_results_and_is_waited_out(board, capsys):
    with open_device() as device:
        board.throttle(1)
        assert all(result.disturbed for result in device.run(OPTIONS, quick_jobs(3)))
        assert device.run(OPTIONS, quick_jobs(1), wait_for_cool=False)[0].disturbed and device.waited_s == 0
        board.throttle(0)
        assert not all(result.disturbed for result in device.run(OPTIONS, quick_jobs(50)))
        assert device.waited_s >= 0.1 and "fan would help" in capsys.readouterr().err

        board.throttle(1)
        device.condition()
        assert not all(result.disturbed for result in device.run(OPTIONS, quick_jobs(50)))
        assert "stays throttled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fall_c", "clears_at_c", "outcome"),
    [(1, 83, (True, 5)), (0.5, 60, (True, 50)), (0.1, 84.5, (True, 14)), (0, 0, (False, 20)), (0.2, 0, (False, 180))],
)
def test_cooling_ends_with_a_margin_or_when_it_is_hopeless(fall_c, clears_at_c, outcome):
    polls = []

    def read():
        temperature_c = 85 - fall_c * len(polls)
        return Condition(temperature_c, throttled=temperature_c > clears_at_c)

    assert (wait_until_cool("pi", read(), read, polls.append), len(polls)) == outcome


def test_a_kernel_too_large_for_the_board_is_skipped(board, tmp_path):
    board("proc/meminfo", "MemAvailable: 100000 kB")
    (tmp_path / "proc/self").symlink_to("/proc/self")
    weights, output = one_operator(size=50_000_000), one_operator("TILE", 1024, copies=100_000)
    with open_device() as device:
        heavy, wide, fine = device.run(OPTIONS, [Job(0, weights), Job(1, output), *quick_jobs(1)])
    assert "97 MiB is free" in heavy.error and "memory" in wide.error and fine.samples_ns


def test_a_competitor_on_the_measured_core_marks_results():
    with open_device() as device:
        # Each run outlasts a turn on the core, so that none of them escapes the competitor.
        net = Network()
        model = write_model(net.graph(net.conv(net.input(1, 128, 128, 128), 128, 5)), "tflite")
        jobs = [replace(job, model=model) for job in quick_jobs(3, burst_ms=100)]
        core = device.resolve(OPTIONS).cores[0]
        spin = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
            try:
                rival.stdout.readline()
                assert all(result.disturbed for result in device.run(OPTIONS, jobs))
            finally:
                rival.kill()
