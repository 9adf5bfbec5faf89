"""No command reports, judges or stores a time that another program has stretched."""

import dataclasses
import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest
from known import lathost, save
from simulated import SimulatedDevice, bench_of, graph_ms
from trained import TimedByFormula, small_cnn

from host.commands import bench, check, sweep
from host.devices import open_device
from host.measuring import repeats
from host.networks.zoo import architecture
from host.sweeping.sweep import sweep as swept_on
from host.workspace import open_database
from predictor import Network, Predictor, read_model


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(small_cnn())


@pytest.fixture(scope="module")
def real():
    with open_device() as device:
        yield device


class Shared(TimedByFormula):
    """While `is_busy()`, another program takes half of the core, and the agent notices."""

    def is_busy(self):
        return False

    def slowdown(self):
        return 2.0 if self.is_busy() else 1.0

    def run_job(self, job):
        was_busy = self.is_busy()
        return dataclasses.replace(super().run_job(job), disturbed=was_busy)


@pytest.fixture
def device(real, monkeypatch):
    shared = Shared(real)
    for command in (bench, check, sweep):
        monkeypatch.setattr(command, "open_device", lambda spec, agent_args=(): nullcontext(shared))
    return shared


@contextmanager
def a_busy_loop_on_each_core():
    loop = "import os, sys; os.sched_setaffinity(0, [int(sys.argv[1])]); print(flush=True)\nwhile True: pass"
    processes = [
        subprocess.Popen([sys.executable, "-c", loop, str(core)], stdout=subprocess.PIPE)
        for core in os.sched_getaffinity(0)
    ]
    try:
        assert all(process.stdout.readline() for process in processes)
        yield
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_with_a_real_busy_loop_on_its_core_bench_gives_no_figure(capsys, monkeypatch):
    monkeypatch.setattr(repeats, "PATIENCE_S", 0.5, raising=False)
    net = Network()
    x = net.input(1, 128, 128, 64)
    for _ in range(4):  # far longer than a turn of the scheduler, so that no run fits between the loop's turns
        x = net.conv(x, 64, 3)
    save(net.graph(x), Path("long.tflite"))
    with a_busy_loop_on_each_core():
        status, out, _ = lathost(capsys, "bench", "long.tflite", "--json")
    (row,) = json.loads(out)
    assert status == 1 and "latency_ms" not in row and "busy" in row["error"]


def test_a_device_that_is_busy_most_of_the_time_still_gets_its_true_figure(device, capsys):
    device.is_busy = lambda: device.seconds % 6 < 5
    status, out, _ = lathost(capsys, "bench", "m.tflite", "--json")
    assert status == 0
    assert json.loads(out)[0]["latency_ms"] == pytest.approx(graph_ms(read_model("m.tflite")), rel=0.03)


def test_a_busy_cell_is_neither_a_pass_nor_a_regression_nor_a_baseline(device, capsys):
    def checked():
        status, out, _ = lathost(capsys, "check", "--json", "--junit", "out.xml")
        (cell,) = json.loads(out)["cells"]
        return status, cell["verdict"], cell["latency_ms"] is not None

    Path("suite.toml").write_text('models.net.path = "m.tflite"')
    for expected in ("no baseline", "similar"):
        device.is_busy = lambda: True
        assert checked() == (1, "busy", False)
        junit = ElementTree.parse("out.xml").getroot()
        assert (junit.get("failures"), junit.get("errors")) == ("0", "1")
        device.is_busy = lambda: False
        assert checked() == (0, expected, True)


def test_disturbed_samples_never_correct_a_predictor(device, capsys):
    with open_database(Path("elsewhere")) as connection:
        predictor = swept_on(bench_of(SimulatedDevice(load_s=0.02), connection), 20, ("float32",))
    save(predictor, Path("predictor.json"))
    save(architecture("mobilenet-v2"), Path("m.tflite"))
    device.seconds, device.is_busy = 0.0, lambda: device.seconds > 0.5
    status, _, err = lathost(capsys, "sweep", "--for", "m.tflite")
    assert status == 1 and "busy" in err
    after_ms = Predictor.load("predictor.json").predict("m.tflite").latency_ms
    assert after_ms < 1.1 * max(predictor.predict("m.tflite").latency_ms, graph_ms(read_model("m.tflite")))
