"""Whoever does what an error says gets what they asked for."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from agents import one_operator
from known import lathost, save
from onnx_models import block, onnx_of
from test_model_inputs import LOOP, NMS
from trained import small_cnn

from predictor import Network

NORMED = onnx_of(
    "m (float[1, n, 64] x) => (float[1, n, 64] y) { a = MatMul (x, w) y = LayerNormalization (a, b, b) }",
    w=(64, 64),
    b=(64,),
)
CUBIC = onnx_of(
    'm (float[1, 4, 16, 16] x) => (float[1, 4, 32, 32] y) { y = Resize <mode = "cubic"> (x, , zoom) }',
    zoom=np.float32([1, 1, 2, 2]),
)
DOUBLES = onnx_of("m (float[8, 256] x) => (double[8, 256] y) { y = Cast <to = 11> (x) }")
MOD = onnx_of("m (int8[8, 256] x) => (int8[8, 256] y) { y = Mod (x, z) }", z=np.full(256, 3, np.int8))
DENSE_DOUBLES = onnx_of(
    "m (float[1, n, 64] x) => (double[1, n, 64] y) { a = MatMul (x, w) y = Cast <to = 11> (a) }", w=(64, 64)
)
# What a user puts in place of a message's capitals.
FILLED_IN = {"MODEL...": "m.tflite", "SUITE.toml": "suite.toml", "FILE.npz": "trips.npz", "NUMBER": "3"}


@pytest.fixture(autouse=True)
def _in_a_project(swept, swept_onnx, at_any_pace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(swept, tmp_path, dirs_exist_ok=True)
    shutil.copy(swept_onnx / "predictor.json", "ort.json")
    net = Network()
    save(net.graph(net.apply("CAST", net.input(1, 20, 8), dtype="float64")), Path("it's rare.tflite"))
    files = {"m.tflite": small_cnn(), "custom.tflite": b"".join(one_operator("Unheard", weights=bytes(256)))}
    files |= {"normed.onnx": NORMED, "cubic.onnx": CUBIC, "doubles.onnx": DOUBLES, "loop.onnx": LOOP, "nms.onnx": NMS}
    files |= {"dense.onnx": DENSE_DOUBLES, "mod.onnx": MOD, "block.onnx": block().SerializeToString()}
    for name, content in files.items():
        Path(name).write_bytes(content)
    np.savez("trips.npz", trips=3)


def advice(capsys, command, pattern=r"lathost ([a-z]+\b.*)$"):
    """The words that the command's error ends in."""
    status, _, err = lathost(capsys, *shlex.split(command))
    assert status == 1
    said = re.findall(pattern, err.splitlines()[-1].rpartition(": ")[2])[-1]
    for capitals, value in FILLED_IN.items():
        said = said.replace(capitals, value)
    return [shlex.split(command)[1] if word == "MODEL" else word for word in shlex.split(said)]


def succeeds(capsys, words):
    status, _, err = lathost(capsys, *words)
    assert status == 0, err
    return True


@pytest.mark.parametrize(
    "command",
    [
        """predict predictor.json "it's rare.tflite" --shape 1x90x8""",
        "predict predictor.json mod.onnx",
        "predict ort.json dense.onnx --shape n=50 --precision int8",
        "predict ort.json doubles.onnx",
        "check suite.toml",
    ],
)
def test_after_the_command_that_an_error_names_the_first_one_succeeds(capsys, command):
    assert succeeds(capsys, advice(capsys, command)) and succeeds(capsys, shlex.split(command))


def test_a_damaged_predictor_is_mended_as_its_error_says(capsys):
    whole = Path("predictor.json").read_text()
    Path("predictor.json").write_text(whole[: len(whole) // 2])
    assert succeeds(capsys, advice(capsys, "predict predictor.json m.tflite"))
    assert Path("predictor.json").read_text() == whole


@pytest.mark.parametrize("command", ["predict predictor.json cubic.onnx", "bench block.onnx --runtime tflite"])
def test_where_a_command_cannot_work_the_one_that_is_offered_in_its_place_does(capsys, command):
    offered = advice(capsys, command)
    assert "--for" not in offered and succeeds(capsys, offered)


@pytest.mark.parametrize("command", ["bench nms.onnx", "bench loop.onnx", "predict ort.json normed.onnx"])
def test_the_options_that_an_error_suggests_are_enough(capsys, command):
    assert succeeds(capsys, [*command.split(), *advice(capsys, command, r"--shape .*$")])


def test_for_fails_and_says_why_if_an_operator_cannot_run_and_is_then_not_advised_again(capsys):
    command = "predict predictor.json custom.tflite"
    status, _, err = lathost(capsys, *advice(capsys, command))
    assert status == 1 and re.search(r"Unheard in float32: .*Unheard", err)
    offered = advice(capsys, command)
    assert offered[-1] == "--partial" and succeeds(capsys, offered)


def test_every_result_names_its_runtime_and_one_from_another_format_says_that_it_is_converted(capsys):
    command = "predict", "predictor.json", "block.onnx", "m.tflite", "--partial"
    rows = json.loads(lathost(capsys, *command, "--json")[1])
    assert [(row["runtime"], row.get("converted_from")) for row in rows] == [("tflite", "onnx"), ("tflite", None)]
    assert lathost(capsys, *command)[1].count("as converted") == 1
