"""A later sweep or fit keeps what an earlier one found, and an interrupted sweep goes on where it stopped."""

import json
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
from known import lathost, save
from simulated import SimulatedDevice, graph_ms

from host.commands import sweep
from host.networks.zoo import architecture
from host.system.errors import UserError
from host.workspace import find_series, open_database
from host.workspace.trials import CUT, KERNEL
from predictor import Network, Predictor

FLOAT = ("--precision", "float32")
MOBILENET = architecture("mobilenet-v2")


class Board(SimulatedDevice):
    """It fuses ReLU6 into convolutions, and calls `each_batch` before it runs any jobs."""

    def __init__(self):
        super().__init__(lambda graph: graph_ms(graph, fused={("CONV_2D", "RELU6")}), load_s=0.01)

    def each_batch(self):
        pass

    def run(self, options, jobs, wait_for_cool=True):
        self.each_batch()
        return super().run(options, jobs)

    def unplug_after(self, seconds):
        def unplugged():
            if self.seconds > end_s:
                del self.each_batch
                raise UserError("the connection was lost")

        end_s, self.each_batch = self.seconds + seconds, unplugged


@pytest.fixture
def board(tmp_path, monkeypatch):
    random.seed(0)  # which chooses the kernels of each sweep
    made, bench = Board(), sweep.SweepSetup
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep, "open_device", lambda spec, agent_args: nullcontext(made))
    monkeypatch.setattr(sweep, "SweepSetup", lambda *args: bench(*args, made.clock))
    return made


@pytest.fixture
def run(board, capsys):
    def run(*arguments, status=0):
        found, _, err = lathost(capsys, *arguments)
        assert found == status, err
        return err

    return run


def predictor():
    return Predictor.load("predictor.json")


def stored(role):
    with open_database(Path("lathost-workspace")) as connection:
        return {trial.id: len(trial.rounds) for trial in find_series(connection, None).trials(role)}


def test_a_poorer_sweep_from_another_workspace_keeps_the_better_evidence_unless_it_is_fresh(run):
    net = Network()
    save(net.graph(net.apply("CAST", net.conv(net.input(1, 20, 20, 8), 24), dtype="int16")), Path("rare.tflite"))
    run("sweep", "--budget", "40s", *FLOAT)
    run("sweep", "--for", "rare.tflite")
    good = predictor()

    run("sweep", "--budget", "5s", *FLOAT, "--workspace", "other")
    assert predictor().kernels["CONV_2D/float32"] == good.kernels["CONV_2D/float32"]
    assert predictor().predict("rare.tflite").latency_ms == pytest.approx(good.predict("rare.tflite").latency_ms, 0.02)

    run("sweep", "--budget", "5s", *FLOAT, "--workspace", "other", "--fresh")
    assert predictor().kernels["CONV_2D/float32"].samples < good.kernels["CONV_2D/float32"].samples
    assert "CAST/float32>int16" not in predictor().kernels


def test_a_better_sweep_from_another_workspace_wins_and_keeps_the_timed_layers(run):
    save(MOBILENET, Path("m.tflite"))
    run("sweep", "--budget", "5s", *FLOAT)
    run("sweep", "--for", "m.tflite")
    poor = predictor().kernels["CONV_2D/float32"]
    run("sweep", "--budget", "30s", *FLOAT, "--workspace", "other")
    better = predictor().kernels["CONV_2D/float32"]
    assert better.samples > poor.samples and better.corrections.keys() == poor.corrections.keys() != set()
    assert predictor().predict(MOBILENET).latency_ms == pytest.approx(graph_ms(MOBILENET), rel=0.03)


def test_sweeping_another_precision_moves_no_float_model(run):
    net = Network()
    model = net.graph(net.activate(net.conv(net.input(1, 64, 64, 1), 16), "relu6"))
    run("sweep", "--budget", "40s", *FLOAT)
    before = predictor().predict(model)
    run("sweep", "--budget", "10s", "--precision", "int8", "--workspace", "other")
    after = predictor().predict(model)
    assert len(before.kernels) == len(after.kernels) == 1 and after.latency_ms == pytest.approx(before.latency_ms)
    assert "CONV_2D/int8" in predictor().kernels


def test_an_interrupted_fresh_sweep_is_not_fitted_in_place_of_a_whole_one_and_then_resumes(run, board):
    run("sweep", "--budget", "30s", *FLOAT)
    good = predictor()
    board.unplug_after(8)
    run("sweep", "--budget", "15s", *FLOAT, "--fresh", status=1)
    fragment = stored(KERNEL)
    run("fit")
    assert predictor().kernels == good.kernels

    started_s = board.seconds
    assert "Resuming" in run("sweep", "--budget", "15s", *FLOAT, "--fresh")
    assert board.seconds - started_s < 9 and set() < fragment.keys() < stored(KERNEL).keys()


def test_an_interrupted_for_sweep_times_no_kernel_anew(run, board):
    save(MOBILENET, Path("m.tflite"))
    run("sweep", "--budget", "10s", *FLOAT)
    board.unplug_after(3)
    run("sweep", "--for", "m.tflite", status=1)
    first = stored(CUT)
    said = run("sweep", "--for", "m.tflite")
    assert "Resuming" in said and f"Timing {len(stored(CUT))} kernels" in said
    assert first and max(stored(CUT).values()) <= 7


def test_a_refused_budget_is_not_stored(run, board):
    board.load_s = 5.0
    assert "budget" in run("sweep", "--budget", "2s", status=1)
    board.load_s = 0.01
    assert "Resuming" not in run("sweep", "--budget", "5s", *FLOAT)


def test_a_sweep_that_is_still_running_is_not_resumed_by_a_second(run, board):
    def second_sweep():
        if board.seconds > 4:
            del board.each_batch
            said.append(run("sweep", "--budget", "10s", *FLOAT, status=1))

    said, board.each_batch = [], second_sweep
    run("sweep", "--budget", "10s", *FLOAT)
    assert "Resuming" not in said[0] and "running" in said[0]
    assert json.loads(Path("predictor.json").read_text())["kernels"]
