"""`bench`, `validate` and `check` time what was asked, for any model that the runtime runs."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from known import lathost, save
from onnx_models import onnx_of
from trained import small_cnn

from host.measuring import bench, repeats
from predictor import Network
from predictor.graph import Node, Operation, Tensor, graph_of

onnxruntime = pytest.importorskip("onnxruntime")

WEIGHTS = {"w": (128, 128)}
NMS = onnx_of(
    """m (float[1, n, 4] x) => (int64[k, 3] y) {
        t = Transpose <perm = [0, 2, 1]> (x)
        scores = ReduceMean <axes = [1]> (t)
        y = NonMaxSuppression (x, scores, most, overlap)
    }""",
    most=[20],
    overlap=np.float32([0.5]),
)
TRIM = onnx_of(
    """m (float[1, 4000, 128] x, int64[1] lengths) => (float[1, n, 128] y) {
        kept = Slice (x, zero, lengths, one)
        y = MatMul (kept, w)
    }""",
    zero=[0],
    one=[1],
    **WEIGHTS,
)
LOOP = onnx_of(
    """m (int64 trips, float[128, 128] x) => (float[128, 128] y) {
        y = Loop (trips, , x) <body = b (int64 i, bool go, float[128, 128] a) => (bool on, float[128, 128] c) {
            on = Identity (go)
            c = Softmax (a)
        }>
    }"""
)
BRANCH = onnx_of(
    """m (bool cached, float[8, 128] x) => (float[8, 128] y) {
        y = If (cached) <
            then_branch = t () => (float[8, 128] a) { a = Relu (x) },
            else_branch = e () => (float[8, 128] b) { b = MatMul (x, w) }>
    }""",
    **WEIGHTS,
)
SCALED = onnx_of("m (float[1, 3, 8, 8] x, float[4] zoom) => (float[1, 3, h, w] y) { y = Resize (x, , zoom) }")
VARYING = onnx_of(
    """m (float[64] x) => (int64[1, n] y) {
        noise = RandomUniformLike (x)
        chosen = Greater (noise, x)
        y = NonZero (chosen)
    }"""
)
CACHE = onnx_of(
    """m (float[1, n, 128] x, float[1, p, 128] past) => (float[1, t, 128] y) {
        both = Concat <axis = 1> (past, x)
        y = MatMul (both, w)
    }""",
    **WEIGHTS,
)
WORDS = onnx_of("m (string[n] words) => (string[n] y) { y = StringNormalizer (words) }")
TOKENS = onnx_of(
    """m (int64[1, 16] ids, int64[1, 16] attention_mask) => (float[1, 16, 128] y) {
        rows = Gather (w, ids)
        mask = Cast <to = 1> (attention_mask)
        column = Unsqueeze (mask, last)
        y = Mul (rows, column)
    }""",
    last=[2],
    **WEIGHTS,
)


@pytest.fixture(autouse=True)
def _briefly_in_a_scratch_folder(at_any_pace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "MODELS", repeats.MODELS._replace(shortest_burst_ms=2.0))


def benched(capsys, model, *options, **arrays):
    Path("m.onnx").write_bytes(model)
    np.savez("given.npz", **arrays)
    status, out, _ = lathost(capsys, "bench", "m.onnx", "--json", *options, *["--input", "given.npz"] * bool(arrays))
    (row,) = json.loads(out)
    assert status == int("error" in row)
    return row


def test_a_shape_is_used_even_where_lathost_cannot_follow_the_model(capsys):
    small, large = (benched(capsys, NMS, "--shape", f"x=1x{boxes}x4")["latency_ms"] for boxes in (10, 100_000))
    assert large > 20 * small
    assert "--shape n=" in benched(capsys, NMS)["error"]
    assert benched(capsys, NMS, x=np.ones((1, 50, 4), np.float32))["latency_ms"] > 0


def test_a_shape_that_the_runtime_refuses_is_not_replaced_by_the_files_own(capsys):
    net = Network()
    save(net.graph(net.dense(net.reshape(net.conv(net.input(1, 8, 8, 3), 4), 1, 256), 2)), Path("m.tflite"))
    status, out, _ = lathost(capsys, "bench", "m.tflite", "--shape", "64x8x8x3", "--json")
    (row,) = json.loads(out)
    assert status == 1 and "latency_ms" not in row and "fixes a shape inside" in row["error"]


@pytest.mark.parametrize(
    ("options", "arrays", "message"),
    [
        (["--shape", "other=1x5x4"], {}, "other"),
        ([], {"x": np.ones((1, 5, 4)), "other": np.ones(3)}, "other"),
        (["--shape", "x=1x9x4"], {"x": np.ones((1, 5, 4))}, "disagree"),
    ],
)
def test_a_shape_or_an_array_that_cannot_be_used_is_refused(capsys, options, arrays, message):
    assert message in benched(capsys, NMS, *options, **arrays)["error"]


@pytest.mark.parametrize(
    ("model", "name"), [(TRIM, "lengths"), (LOOP, "trips"), (BRANCH, "cached"), (SCALED, "zoom")], ids=lambda x: x[:7]
)
def test_an_input_that_decides_the_work_is_named_and_never_guessed(capsys, model, name):
    error = benched(capsys, model)["error"]
    assert f"the values of {name} " in error and "--input" in error and " x " not in error


@pytest.mark.parametrize(
    ("model", "name", "shape"), [(TRIM, "lengths", (1,)), (LOOP, "trips", ())], ids=["cut", "loop"]
)
def test_the_given_value_of_such_an_input_sets_the_time(capsys, model, name, shape):
    little, much = (benched(capsys, model, **{name: np.full(shape, count)})["latency_ms"] for count in (2, 2000))
    assert much > 20 * little


@pytest.mark.parametrize(
    ("model", "options", "arrays"),
    [
        (VARYING, [], {}),
        (CACHE, ["--shape", "x=1x4x128", "--shape", "past=1x0x128"], {}),
        (WORDS, [], {"words": np.array(["one", "zwölf"])}),
        (TOKENS, [], {}),
    ],
    ids=["an output of varying length", "an empty dimension", "strings", "made-up tokens and masks"],
)
def test_whatever_the_runtime_runs_gets_a_time(capsys, model, options, arrays):
    row = benched(capsys, model, *options, **arrays)
    assert row["latency_ms"] > 0 and row["runtime"] == "onnxruntime"


def test_tflite_takes_strings_too(capsys):
    words = Tensor((2,), "string")
    equal = Operation("EQUAL", (words, words), (Tensor((2,), "bool"),), {}, {"version": 3})
    save(graph_of(Node(equal, (0, 0), (1,))), Path("m.tflite"))
    np.savez("given.npz", input0=np.array(["one", "two"]))
    status, out, _ = lathost(capsys, "bench", "m.tflite", "--input", "given.npz", "--json")
    assert status == 0 and json.loads(out)[0]["latency_ms"] > 0


def test_an_ort_file_is_timed_and_its_deciding_inputs_are_found(capsys):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "m.ort"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(TRIM, options)
    assert "the values of lengths" in lathost(capsys, "bench", "m.ort")[2]
    np.savez("given.npz", lengths=[10])
    status, out, _ = lathost(capsys, "bench", "m.ort", "--input", "given.npz", "--json")
    assert status == 0 and json.loads(out)[0]["latency_ms"] > 0


def test_each_model_in_a_task_bundle_gets_its_own_time(capsys):
    with zipfile.ZipFile("hands.task", "w") as bundle:
        bundle.writestr("detector.tflite", small_cnn((64,) * 4, side=48))
        bundle.writestr("landmarks.tflite", small_cnn((4,), side=4))
        bundle.writestr("labels.txt", "left")
    status, out, _ = lathost(capsys, "bench", "hands.task", "--json")
    times = {Path(row["model"]).name: row["latency_ms"] for row in json.loads(out)}
    assert status == 0 and times["detector.tflite"] > 20 * times["landmarks.tflite"] and len(times) == 2


def test_a_suite_runs_a_model_that_lathost_cannot_follow(capsys):
    Path("m.onnx").write_bytes(NMS)
    Path("suite.toml").write_text(
        'targets.cpu = { device = "local", runtime = "onnxruntime" }\n'
        'models.nms = { path = "m.onnx", shapes = { x = [1, 50, 4] } }'
    )
    status, out, _ = lathost(capsys, "check", "--json")
    (cell,) = json.loads(out)["cells"]
    assert (status, cell["prepare"], cell["performance"]) == (0, "pass", "pass"), cell["message"]
