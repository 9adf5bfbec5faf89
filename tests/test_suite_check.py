"""`lathost check` and `lathost history` on real agents. Only gross changes are timed: see test_suite_history.py."""

import dataclasses
import json
import shutil
import sys
import threading
from contextlib import contextmanager
from xml.etree import ElementTree

import numpy as np
import pytest
from agents import RunningAgent, one_operator
from trained import TimedByFormula, model_file, small_cnn

from host import cli
from host.devices import open_device
from host.measuring import bench, repeats
from host.suites import performance
from host.suites.runner import run_suite
from host.suites.suite import read_suite
from host.workspace import open_database
from host.workspace.history import Commit, History
from predictor import Network


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(repeats, "SHORTEST_SPAN_S", 0.05)
    monkeypatch.setattr(bench, "MODELS", repeats.MODELS._replace(shortest_burst_ms=2.0))
    monkeypatch.setattr(performance, "_PATIENCE_S", 0.1)
    (tmp_path / "good.tflite").write_bytes(small_cnn())


def check(capsys, text, *args):
    if text:
        with open("suite.toml", "w", encoding="utf-8") as file:
            file.write(text)
    capsys.readouterr()
    status = cli.run(["check", "suite.toml", "--json", *args])
    return status, {(cell["model"], cell["target"]): cell for cell in json.loads(capsys.readouterr().out)["cells"]}


def stages(cell):
    return " ".join(cell[stage] for stage in ("prepare", "accuracy", "performance"))


def test_the_starter_passes_and_then_catches_other_weights_until_they_are_recorded(tmp_path, capsys):
    assert cli.run(["check", "suite.toml", "--init", "good.tflite"]) == 0
    assert cli.run(["check", "suite.toml", "--init", "good.tflite"]) == 1  # it never overwrites a suite
    status, cells = check(capsys, None)
    assert (status, stages(cells["good", "local"]), cells["good", "local"]["verdict"]) == (
        0,
        "pass pass pass",
        "no baseline",
    )
    (tmp_path / "good.tflite").write_bytes(small_cnn(seed=1))
    status, cells = check(capsys, None)
    assert (status, stages(cells["good", "local"])) == (1, "pass failed idle")
    assert "over the limit of 0.5%" in cells["good", "local"]["message"]
    assert cli.run(["check", "suite.toml", "--record"]) == 0
    assert check(capsys, None)[1]["good", "local"]["accuracy"] == "pass"
    np.savez("suite-expected/good.npz", from_training=[1.0])
    assert cli.run(["check", "suite.toml", "--record"]) == 1
    assert list(np.load("suite-expected/good.npz")) == ["from_training"]


def test_faults_stay_in_their_cells_on_two_agents_and_reach_every_report(tmp_path, capsys, monkeypatch):
    net = Network()
    x = net.input(1, 8)
    (tmp_path / "nan.tflite").write_bytes(model_file(net.graph(net.apply("SQRT", net.apply("NEG", x)))))
    (tmp_path / "custom.tflite").write_bytes(b"".join(one_operator("Unheard", weights=bytes(256))))
    (tmp_path / "altered.tflite").write_bytes(small_cnn(seed=1))
    np.save("short.npy", np.zeros((1, 9)))
    with RunningAgent(tmp_path / "a") as first, RunningAgent(tmp_path / "b") as second:
        monkeypatch.setenv("LATHOST_PAIRING_CODE", f"{first.code},{second.code}")
        with RunningAgent(tmp_path / "c") as gone:
            pass
        suite = f"""
            targets = {{ a.device = "{first.spec}", b.device = "{second.spec}", off.device = "{gone.spec}" }}
            [models]
            '<b>|`x`@me' = {{ path = "good.tflite", reference = {{ options = {{ xnnpack = "off" }} }} }}
            altered = {{ path = "altered.tflite", reference = "good.tflite" }}
            custom.path = "custom.tflite"
            missing.path = "missing.tflite"
            nan.path = "nan.tflite"
            short = {{ path = "good.tflite", expected = "short.npy" }}
            plain = {{ path = "good.tflite", warmup = 2, runs = 50 }}
        """
        status, cells = check(capsys, suite, "--junit", "out.xml", "--markdown", "out.md")
    assert status == 1
    for target in "ab":
        found = {model: cell for (model, where), cell in cells.items() if where == target}
        assert [stages(cell) for cell in found.values()] == [
            *("pass pass pass", "pass failed idle", "failed idle idle", "failed idle idle"),
            *("pass failed idle", "pass failed idle", "pass idle pass"),
        ]
        causes = {"custom": "Unheard", "missing": "No such file", "nan": "NaN", "short": "1x9"}
        assert all(cause in found[model]["message"] for model, cause in causes.items())
    assert "no lathost agent answers" in cells["plain", "off"]["message"]
    junit = ElementTree.parse("out.xml").getroot()
    assert (junit.get("tests"), junit.get("failures")) == ("63", "17")
    assert junit.find("testsuite/testcase").get("classname") == "a.<b>|`x`@me"
    assert "| `` <b>\\|`x`@me `` | `a` | pass |" in (tmp_path / "out.md").read_text()


def test_a_conversion_gets_names_as_plain_words_and_its_failure_is_shown(tmp_path, capsys):
    copy = [sys.executable, "-c", "import shutil, sys; shutil.copy('good.tflite', sys.argv[1])", "{path}"]
    suite = f"""
        [models."a b; echo $HOME"]
        path = "{{model}}.tflite"
        convert = {json.dumps(copy)}
        [models.stale]
        path = "good.tflite"
        convert = {json.dumps([sys.executable, "-c", "raise SystemExit('no such checkpoint')"])}
    """
    converted, stale = check(capsys, suite)[1].values()
    assert stages(converted) == "pass idle pass" and (tmp_path / "a b; echo $HOME.tflite").is_file()
    assert stages(stale) == "failed idle idle" and "no such checkpoint" in stale["message"]


def test_quantised_inputs_and_outputs_are_compared_as_real_values(tmp_path, capsys):
    for precision in ("float32", "int8"):
        net = Network()
        graph = net.graph(net.max_pool(net.input(1, 8, 8, 4)), precision=precision)
        (tmp_path / f"{precision}.tflite").write_bytes(model_file(graph))
    values = np.random.default_rng(0).uniform(-5, 5, (40, 8, 8, 4))
    np.savez("in.npz", anything=values)
    np.save("out.npy", values.reshape(40, 4, 2, 4, 2, 4).max((2, 4)))
    suite = """
        defaults = { path = "int8.tflite", inputs = "in.npz" }
        models = { stored.expected = "out.npy", referred.reference = "float32.tflite" }
    """
    stored, referred = check(capsys, suite)[1].values()
    assert stored["accuracy"] == "pass" and 0.002 < stored["error"] < 0.005  # a quarter of a step of 0.047, over 3.1
    assert referred["error"] < 1e-6


def test_a_predictor_stands_in_for_a_board(tmp_path, capsys, swept):
    shutil.copy(swept / "predictor.json", tmp_path)
    suite = '[targets.ci]\npredictor = "predictor.json"\n[models.m]\npath = "good.tflite"\n'
    assert check(capsys, suite)[0] == 0
    assert "over the limit of 1e-05 ms" in check(capsys, suite + "max_latency_ms = 1e-5")[1]["m", "ci"]["message"]
    (tmp_path / "good.tflite").write_bytes(small_cnn((16, 16, 16, 256)))
    status, cells = check(capsys, suite)
    assert (status, cells["m", "ci"]["verdict"], cells["m", "ci"]["predicted"]) == (1, "regressed", True)
    assert "256x3x3x16" in cells["m", "ci"]["layers"][0]["after"]


def test_a_board_that_dies_is_waited_for_once_and_not_for_each_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("host.devices.device.RECONNECT_S", 0.0)
    with RunningAgent(tmp_path / "a") as agent:
        monkeypatch.setenv("LATHOST_PAIRING_CODE", agent.code)
        with open_device(agent.spec) as device:
            device.runtime("tflite")
            agent.kill()
            outcomes = run_on(tmp_path, 'targets.a = {}\nmodels.other.path = "good.tflite"', {"a": device})
    assert [outcome.record.message.partition(":")[0] for outcome in outcomes] == ["lost 127.0.0.1"] * 2
    assert capsys.readouterr().err.count("reconnecting") == 1


def run_on(tmp_path, text, devices):
    (tmp_path / "suite.toml").write_text(text + '\nmodels.m.path = "good.tflite"')
    with open_database(tmp_path) as connection:
        history = History(connection, tmp_path, lambda hashes: set())
        opener = contextmanager(lambda spec: (yield devices[spec]))
        return run_suite(read_suite(tmp_path / "suite.toml"), "s", history, Commit("", "", 0, False), opener=opener)


@pytest.mark.parametrize("on_this_machine", [False, True])
def test_boards_are_timed_at_once_and_agents_on_the_host_in_turn(tmp_path, on_this_machine):
    meeting = threading.Barrier(2, timeout=0.5 if on_this_machine else 30)

    class Meeting(TimedByFormula):
        met = None

        def run(self, options, jobs, wait_for_cool=True):
            if not jobs[0].want_outputs and not jobs[0].ports_only and self.met is None:
                try:
                    self.met = meeting.wait() >= 0
                except threading.BrokenBarrierError:
                    self.met = False
            return super().run(options, jobs)

    with open_device() as real:
        devices = {name: Meeting(real, spec=name) for name in "ab"}
        for device in devices.values() if on_this_machine else ():
            device.info = dataclasses.replace(device.info, memory_bytes=real.info.memory_bytes)
        outcomes = run_on(tmp_path, "targets = { a = {}, b = {} }", devices)
    assert not any(outcome.failed for outcome in outcomes)
    assert [device.met for device in devices.values()] == [not on_this_machine] * 2
