"""`lathost tune`. Those that quantise need the `tune` extra, and skip without it."""

import dataclasses
import json
import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
from mixes import (
    QUICK_INT8,
    claimed_precisions,
    convolutions,
    gaps_to_the_best,
    inputs,
    outputs_of,
    precisions_in,
    quick_int8_predictor,
    relative_error,
    split_of,
)
from simulated import graph_ms
from trained import TimedByFormula, model_file, small_cnn

from host import cli
from host.commands import tune as command
from host.devices import open_device
from host.measuring.targets import target_of
from host.models.interface import Slot
from host.system.errors import UserError
from host.tuning import judge, search
from host.tuning.judge import load_data
from host.tuning.tune import target_options
from predictor import Network, read_model
from protocol import RuntimeOptions

quantises = pytest.mark.skipif(not find_spec("ai_edge_quantizer"), reason="the `tune` extra is not installed")


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    """A busy machine must not cut the search short."""
    monkeypatch.setattr(search, "_SEARCH_S", 1e6)
    monkeypatch.setattr(search, "_SENSITIVITY_S", 1e6)
    monkeypatch.setattr(judge, "_PASS_S", {False: 1e6, True: 1e6})


@pytest.fixture(scope="module")
def predictor():
    return quick_int8_predictor()


@pytest.fixture(scope="module")
def host():
    with open_device() as device:
        yield device


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys, predictor, host):
    """Runs the command for the simulated device, and gives its status, what it printed and its JSON."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.json").write_text(predictor.to_json())

    def run(model, arrays, *args, cost_ms=QUICK_INT8):
        devices = {"local": host, "simulated": TimedByFormula(host, cost_ms)}
        monkeypatch.setattr(command, "open_device", lambda spec="local", agent_args=(): nullcontext(devices[spec]))
        (tmp_path / "m.tflite").write_bytes(model)
        np.savez("data.npz", **arrays)
        capsys.readouterr()
        status = cli.run(["tune", "m.tflite", "--predictor", "p.json", "--data", "data.npz", "-o", "out", *args])
        written = tmp_path / "out" / "tune.json"
        return status, "".join(capsys.readouterr()), written.exists() and json.loads(written.read_text())

    return run


@quantises
def test_where_all_int8_breaks_the_budget_a_mix_is_half_again_as_fast_and_is_what_it_claims(tune, tmp_path):
    model, given, unseen = convolutions((32,) * 5), {"whatever": inputs(48, outlier=20)}, inputs(100, 1, outlier=20)
    loose = tune(model, given, "--max-error", "50%")[2]["models"][0]
    assert set(claimed_precisions(loose)) == {"int8"} and loose["error"] > 0.04
    status, _, found = tune(model, given, "--max-error", "4%")
    assert status == 0 and found["original"]["measured_ms"] / found["models"][0]["measured_ms"] >= 1.5
    assert {path.name for path in tmp_path.glob("out/*.tflite")} == {each["file"] for each in found["models"]}
    for each in found["models"]:
        path = tmp_path / "out" / each["file"]
        assert relative_error(outputs_of(path, unseen), outputs_of("m.tflite", unseen)) <= 0.04
        assert precisions_in(path.read_bytes()) == claimed_precisions(each)
        assert each["predicted_ms"] == pytest.approx(each["measured_ms"], rel=0.1)
    assert (tmp_path / "out" / "tune.html").read_text().count("<figure>") == 2


@quantises
def test_a_tuning_that_finds_nothing_keeps_the_models_of_the_one_before(tune, tmp_path):
    model, given = convolutions((16, 16)), {"x": inputs(24)}
    assert tune(model, given, "--max-error", "50%")[0] == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("out/*.tflite")}
    assert tune(model, given, "--max-error", "50%", "--max-size", "100B")[0] == 1
    assert before and {path: path.read_bytes() for path in tmp_path.glob("out/*.tflite")} == before


@quantises
def test_the_search_comes_within_two_percent_of_trying_every_mix(predictor, host):
    found = list(gaps_to_the_best(convolutions((32, 16, 48, 16)), split_of(inputs(12)), predictor, host, (0.5, 0.8)))
    assert all(gap <= 0.02 and tried < every / 3 and every == 4**4 for gap, tried, every in found), found


@quantises
def test_layers_measured_together_still_each_get_their_precisions(tune, monkeypatch):
    monkeypatch.setattr(search, "_SENSITIVITY_S", 1e-3)
    best = tune(convolutions((32,) * 4), {"x": inputs(48, outlier=20)}, "--max-error", "4%")[2]["models"][0]
    assert claimed_precisions(best)[0] != "int8" and claimed_precisions(best).count("int8") >= 2


@quantises
def test_size_can_be_the_goal_or_a_limit_and_an_impossible_limit_fails(tune):
    model, given = convolutions((64, 64)), {"x": inputs(24)}
    smallest = tune(model, given, "--minimise", "size", "--max-error", "0.1%")[2]["models"][0]
    assert claimed_precisions(smallest) == ["float16"] * 2 and smallest["size_bytes"] < 0.52 * len(model)
    limited = tune(model, given, "--max-size", "60KB", "--max-error", "5%")[2]["models"]
    assert limited and all(each["size_bytes"] <= 60_000 for each in limited)
    shutil.rmtree("out")
    status, printed, found = tune(model, given, "--max-size", "10KB")
    assert (status, found["models"]) == (1, []) and "No mix stays within 1% error and 9.77 KiB" in printed


@quantises
def test_it_says_so_when_the_device_finds_nothing_faster(tune):
    status, printed, found = tune(
        convolutions((32, 32)),
        {"x": inputs(24)},
        "--max-error",
        "9%",
        cost_ms=lambda graph: (
            graph_ms(graph)
            * (2 if any(node.op.inputs[1:] and node.op.inputs[1].dtype == "int8" for node in graph.nodes) else 1)
        ),
    )
    assert (status, found["best"]) == (0, None) and "Nothing beats the original" in printed


@quantises
def test_with_labels_the_budget_is_a_loss_in_top_1(tune, tmp_path):
    net = Network()
    model = model_file(net.graph(net.dense(net.dense(net.input(1, 256), 256, "relu"), 4)))
    (tmp_path / "m.tflite").write_bytes(model)
    values = np.random.default_rng(0).normal(size=(400, 256)).astype("float32")
    scores = next(iter(outputs_of("m.tflite", values).values()))
    clear = np.diff(np.sort(scores))[:, -1] > 0.3
    arrays = {"x": values[clear], "Labels": np.eye(4)[scores[clear].argmax(1)]}
    _, printed, found = tune(model, arrays, "--max-error", "0.1%")
    assert (found["metric"], found["models"][0]["error"]) == ("top-1 loss", 0) and "accuracy is 100.0%" in printed
    assert "int8" in claimed_precisions(found["models"][0])  # which an output error of 0.1% would rule out
    assert "labels go up to 7" in tune(model, {"x": values, "labels": np.arange(400) % 8})[1]


@quantises
def test_an_old_file_with_float16_weights_is_quantised_and_lathost_reads_the_raw_result(corpus):
    from host.tuning.quantizer import Quantizer

    quantizer = Quantizer((corpus / "models/everyday/blazeface_short_range_f16.tflite").read_bytes())
    graph = read_model(quantizer.working_copy)
    quantizer.calibrate([{graph.inputs[0].name: np.ones((1, 128, 128, 3), "float32")}])
    raw = quantizer.quantize({node.name: "int8" for node in graph.nodes})
    assert read_model(raw).nodes[0].op.type == "QUANTIZE"
    assert set(precisions_in(quantizer.restored(raw))) == {"int8"}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (
            {"x": np.ones((20, 3, 16, 16))},
            "20x3x16x16 float64 for input0\n  The model takes input0 (1x16x16x3 float32)",
        ),
        ({"x": np.ones((20, 16, 16, 3), "uint8")}, "uint8 for input0\n  The model takes input0 (1x16x16x3 float32)"),
        ({"a": np.ones(3), "b": np.ones(3)}, "no such input\n  The model takes input0 (1x16x16x3 float32)"),
        ({"x": np.ones((5, 16, 16, 3))}, "holds 5 samples, and tuning needs 16"),
        ({"x": np.ones((20, 16, 16, 3)), "labels": np.ones(19)}, "not a class number for each of 20 samples"),
    ],
)
def test_unfit_data_is_refused_with_what_the_model_takes(tune, arrays, words):
    status, printed, written = tune(small_cnn(), arrays)
    assert (status, written) == (1, False) and words in printed


def test_a_quantised_model_and_a_folder_with_other_files_of_those_names_are_refused(tune, tmp_path):
    net = Network()
    quantised = model_file(net.graph(net.conv(net.input(1, 12, 12, 16), 8), precision="int8"))
    assert "quantised already" in tune(quantised, {"x": inputs(20)})[1]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "m-1.tflite").write_text("mine")
    assert "is not from an earlier tuning" in tune(convolutions((8,)), {"x": inputs(20)})[1]


def test_no_sample_serves_two_purposes(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(50.0))
    parts = load_data(tmp_path / "data.npy", [Slot(("x",), (1,), "float32")])
    assert [len(part.samples) for part in parts] == [12, 12, 26]
    assert sorted(sample["x"].item() for part in parts for sample in part.samples) == list(range(50))


def test_a_predictor_of_another_litert_is_explained_and_never_mixed(predictor, host):
    target = dataclasses.replace(target_of(host, RuntimeOptions()), runtime_version="0.0.1")
    with pytest.raises(UserError, match=r"0\.0\.1, and `local` has .* pins its own version"):
        target_options(host, dataclasses.replace(predictor, target=target))
