"""Sweep, fit, predict, bench and validate, as commands, on the real runtime."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from test_reader import file_of, small_network

from host import cli
from host.workspace import find_series, open_database
from host.workspace.trials import CUT
from predictor import Network, Predictor

ROOT = Path(__file__).parent.parent


@pytest.fixture
def lathost(swept, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with `predictor.json` and `model.tflite`. Gives its exit code, stdout and stderr."""
    shutil.copy(swept / "predictor.json", tmp_path)
    (tmp_path / "model.tflite").write_bytes(file_of(small_network()))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return cli.run([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def test_refitting_needs_no_device_and_gives_the_same_file(lathost, swept):
    code, out, _ = lathost("fit", "--workspace", swept / "lathost-workspace", "-o", "again.json")
    assert code == 0 and "unseen kernels" in out
    assert Path("again.json").read_text() == Path("predictor.json").read_text()


def test_fusions_are_printed_with_their_evidence(lathost):
    code, out, _ = lathost("fusions", "predictor.json")
    assert code == 0 and "CONV_2D > RELU6" in out and "saving (interval)" in out


def test_validate_shows_predicted_beside_measured_and_counts_a_bad_file_as_a_miss(lathost, at_any_pace):
    Path("cut.tflite").write_bytes(Path("model.tflite").read_bytes()[:300])
    code, out, err = lathost("validate", "predictor.json", "model.tflite", "cut.tflite", "absent.tflite", "--json")
    good, cut, absent = json.loads(out)["models"]
    assert code == 1 and json.loads(out)["summary"]["count"] == 3
    assert good["measured_ms"] > 0 and good["low_ms"] < good["predicted_ms"] < good["high_ms"]
    assert "damaged or incomplete" in cut["error"] and not cut["hit"]
    assert "absent.tflite: No such file" in absent["error"] and "Traceback" not in err


@pytest.mark.parametrize("command", ["validate pi.json model.tflite", "sweep -o pi.json --for model.tflite"])
def test_a_boards_predictor_is_never_compared_with_another_device(lathost, command):
    own = Predictor.load("predictor.json")
    Path("pi.json").write_text(replace(own, target=replace(own.target, cpu="Cortex-A72")).to_json())
    code, _, err = lathost(*command.split())
    assert code == 1 and "is another target: its cpu is" in err


def test_a_sweep_does_not_overwrite_a_model_or_another_targets_predictor(lathost):
    own = Predictor.load("predictor.json")
    Path("pi.json").write_text(replace(own, target=replace(own.target, cpu="Cortex-A72")).to_json())
    Path("new.json").write_text(own.to_json().replace('"version":1', '"version":2'))
    messages = {"model.tflite": "is not a predictor", "pi.json": "another target", "new.json": "format version 2"}
    for name, message in messages.items():
        before = Path(name).read_bytes()
        code, _, err = lathost("sweep", "-o", name, "--budget", "2s", "--fresh")
        assert code == 1 and message in err and Path(name).read_bytes() == before


@pytest.mark.skipif(os.cpu_count() < 2, reason="this machine has one core")
def test_two_threads_are_a_target_of_their_own(lathost):
    sweep = "sweep", "--threads", 2, "--precision", "float32", "--budget", "8s"
    assert lathost(*sweep)[0] == 1  # predictor.json is for one thread
    assert lathost(*sweep, "-o", "two.json")[0] == 0
    two = Predictor.load("two.json")
    assert (two.target.threads, len(set(two.target.cores))) == (2, 2)
    assert two.predict("model.tflite").latency_ms > 0


def test_a_dead_agent_is_a_short_error(lathost):
    code, _, err = lathost("sweep", "127.0.0.1:1")
    assert code == 1 and err.startswith("error: ") and "127.0.0.1:1" in err


def test_for_adds_an_unmeasured_operator_without_the_workspace_and_never_times_the_model_whole(lathost):
    net = Network()
    x = net.conv(net.input(1, 20, 20, 8, dtype="float32"), 24)
    Path("rare.tflite").write_bytes(file_of(net.graph(net.apply("CAST", x, dtype="float64"))))
    before = Predictor.load("predictor.json")
    code, _, err = lathost("predict", "predictor.json", "rare.tflite")
    assert code == 1 and "CAST in float32>float64" in err

    assert lathost(*err.split("lathost ")[-1].split())[0] == 0
    after = Predictor.load("predictor.json")
    assert set(after.kernels) == {*before.kernels, "CAST/float32>float64"}
    assert all(after.kernels[name].tree == model.tree for name, model in before.kernels.items())
    assert after.predict("rare.tflite", shapes={"": (1, 26, 26, 8)}).kernels[1].latency_ms > 0
    with open_database(Path("lathost-workspace")) as connection:
        trials = list(find_series(connection, None).trials(CUT))
    assert len(trials) == 6 and all(len(trial.graphs[0].nodes) == 1 for trial in trials)


def test_for_times_custom_operators_and_sparse_weights_as_they_are(lathost, corpus):
    models = [
        corpus / f"models/hard/{name}_f16.tflite" for name in ("selfie_segmentation", "blazeface_full_range_sparse")
    ]
    assert lathost("sweep", "--for", *models, "--budget", "20s")[0] == 0
    assert lathost("predict", "predictor.json", *models)[0] == 0
    with closing(sqlite3.connect("lathost-workspace/workspace.sqlite")) as connection:
        assert connection.execute("SELECT source, error FROM trials WHERE error IS NOT NULL").fetchall() == []


def test_bench_names_each_unrunnable_models_cause_and_then_serves_the_next(lathost, corpus):
    models = sorted((corpus / "models/unrunnable").iterdir())
    code, out, _ = lathost("bench", *models, "model.tflite", "--json")
    *failed, good = json.loads(out)
    assert code == 1 and 0 < good["latency_ms"] <= good["p90_ms"]
    for row, cause in zip(failed, ("Micro", "crashed", "Edge TPU", "Ethos-U", "quantisation", "Flex"), strict=True):
        assert cause in row["error"]


def test_a_sustained_run_gives_latency_over_time(lathost):
    code, out, _ = lathost("bench", "model.tflite", "--sustained", "1s", "--json")
    points = json.loads(out)[0]["sustained"]
    assert code == 0 and points[-1]["at_s"] >= 1 and all(point["median_ms"] > 0 for point in points)


def test_predicting_needs_no_runtime(lathost):
    hide = "import sys; sys.modules.update(ai_edge_litert=None, tflite_runtime=None); from host.launch import main"
    command = [sys.executable, "-c", f"{hide}; sys.exit(main())", "predict", Path.cwd() / "predictor.json"]
    done = subprocess.run([*command, Path.cwd() / "model.tflite", "--json"], cwd=ROOT, capture_output=True, check=True)
    assert json.loads(done.stdout)[0]["latency_ms"] > 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_loses_nothing_and_the_same_command_resumes(tmp_path, how):
    def rounds():
        with suppress(sqlite3.Error), closing(sqlite3.connect(tmp_path / "workspace.sqlite")) as connection:
            return connection.execute("SELECT rowid, samples FROM rounds").fetchall()
        return []

    options = ["--budget", "6s", "--precision", "float32", "--workspace", tmp_path, "-o", tmp_path / "p.json"]
    command = [sys.executable, "-m", "host", "sweep", *options]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        while not (before := rounds()) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert not (tmp_path / "p.json").exists()
    again = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert again.returncode == 0 and "Resuming" in again.stderr, again.stderr
    assert rounds()[: len(before)] == before != rounds()
