"""TFLite's settings, with a real external delegate that the test compiles."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from host import cli
from host.devices import open_device
from host.measuring.targets import target_of
from host.networks.fixed import reference_graph
from host.workspace import open_database
from host.workspace.samples import stored_targets
from predictor import Network, Predictor
from protocol import RuntimeOptions, piece_bytes
from tests.agents import RunningAgent
from tests.files import graph_job, write_model


@pytest.fixture
def delegate(tmp_path):
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc on Linux")
    library, source = tmp_path / "libsleeper.so", Path(__file__).parent / "fixtures" / "delegate.c"
    subprocess.run(["gcc", "-shared", "-fPIC", f'-DMARK="{tmp_path}/loaded"', "-o", library, source], check=True)
    return library


@pytest.fixture
def model(tmp_path):
    net = Network()
    pieces = write_model(net.graph(net.max_pool(net.conv(net.input(1, 8, 8, 4), 4))), "tflite")
    path = tmp_path / "model.tflite"
    path.write_bytes(b"".join(piece if isinstance(piece, bytes) else bytes(piece_bytes(piece)) for piece in pieces))
    return path


@pytest.fixture
def lathost(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args: (cli.run([str(arg) for arg in args]), *capsys.readouterr())


def was_loaded(delegate):
    return (delegate.parent / "loaded").exists()


def run(device, **settings):
    return device.run(RuntimeOptions(settings=settings), [graph_job(reference_graph(), "tflite")])[0]


def test_bench_runs_the_delegate_with_its_options_and_says_what_it_left(delegate, model, lathost):
    status, out, err = lathost("bench", model, "--delegate", delegate.name, "--option", "sleep_us=5000", "--json")
    assert status == 0, err
    assert json.loads(out)[0]["latency_ms"] >= 5
    assert "left 1 of" in err


def test_xnnpack_can_be_turned_off_and_makes_another_target():
    with open_device() as device:
        assert (run(device).fallback_ops, run(device, xnnpack="off").fallback_ops) == (0, 1)
        assert target_of(device, RuntimeOptions()) != target_of(device, RuntimeOptions(settings={"xnnpack": "off"}))
        assert "no setting named speed" in run(device, speed="high").error


def test_an_agent_loads_only_the_library_and_options_that_its_owner_allowed(delegate, tmp_path, monkeypatch):
    other = shutil.copy(delegate, tmp_path / "other.so")
    allowed = "--allow-delegate", str(delegate), "--allow-option", "sleep_us=1", "--allow-option", "colour=red"
    with RunningAgent(tmp_path / "state", *allowed) as agent:
        monkeypatch.setenv("LATHOST_PAIRING_CODE", agent.code)
        with open_device(agent.spec) as device:
            assert f"--allow-delegate {other}" in run(device, delegate=str(other)).error
            assert "--allow-option sleep_us=2" in run(device, delegate=str(delegate), sleep_us="2").error
            assert not was_loaded(delegate)
            assert run(device, delegate=str(delegate), sleep_us="1").fallback_ops == 0
            assert was_loaded(delegate)
            assert "did not start: unknown option" in run(device, delegate=str(delegate), colour="red").error


def test_a_predictor_file_alone_loads_no_library(delegate, model, lathost, swept, tmp_path):
    usual = Predictor.load(swept / "predictor.json")
    target = dataclasses.replace(usual.target, settings={"delegate": str(delegate), "sleep_us": "5000"})
    evidence = {name: value for name, value in usual.evidence.items() if name != "reference_ms"}
    (tmp_path / "theirs.json").write_text(dataclasses.replace(usual, target=target, evidence=evidence).to_json())
    extend = "sweep", "-o", "theirs.json", "--for", model
    for command in (("validate", "theirs.json", model), extend, ("bench", model, "--predictor", "theirs.json")):
        status, _, err = lathost(*command)
        assert status == 1 and f"add: --delegate {delegate} --option sleep_us=5000" in err
    assert lathost("validate", "theirs.json", model, "--delegate", delegate)[0] == 1
    assert "without delegate=other.so" in lathost("validate", "theirs.json", model, "--delegate", "other.so")[2]
    assert not was_loaded(delegate)

    trusted = "--delegate", delegate, "--option", "sleep_us=5000"
    assert lathost(*extend, *trusted)[0] == 0
    (row,) = json.loads(lathost("validate", "theirs.json", model, *trusted, "--json")[1])["models"]
    assert row["measured_ms"] >= 5 and row["predicted_ms"] >= 1  # without the delegate, microseconds


def test_a_sweep_keeps_the_delegate_s_samples_under_a_target_of_their_own(delegate, lathost, tmp_path):
    lathost("sweep", "--delegate", delegate, "--option", "xnnpack=No", "--budget", "1s", "--workspace", "w")
    with open_database(tmp_path / "w") as connection:
        (target,) = stored_targets(connection).values()
    assert target.settings == {"delegate": str(delegate), "xnnpack": "off"} and was_loaded(delegate)


def test_a_sweep_refuses_a_delegate_that_takes_nothing_or_is_missing(delegate, lathost):
    status, _, err = lathost("sweep", "--delegate", delegate, "--option", "code=-1")
    assert status == 1 and "leaves a plain convolution to the CPU" in err
    status, _, err = lathost("sweep", "--delegate", "./missing.so")
    assert status == 1 and "No such file" in err
