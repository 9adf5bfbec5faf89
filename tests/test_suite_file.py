"""The suite file and users' arrays: read as people write them, or refused with the cause."""

import random

import numpy as np
import pytest

from host.models.arrays import read_arrays
from host.models.interface import Slot
from host.models.samples import fit_inputs
from host.scoring.outputs import Limits, compare
from host.suites.suite import read_suite
from host.system.errors import UserError
from host.system.units import percentage
from predictor.graph import Quantization

SUITE = """\
version = 1

[targets.pi4]
threads = 2
taskset = "f0"
skip = ["big"]

[targets.ci]
predictor = "pi4.json"

[defaults]
runs = 7

[models.kws]
path = "models/{model}.tflite"
convert = "python export.py --to '{path}' {target}"
expected = "right.npz"
max_error = "1.5%"
max_latency_ms = { pi4 = 30 }

[models.big]
path = "big.tflite"
shapes = { input = [1, 96, 96, 3] }
runs = 2
"""


def cells(tmp_path, text):
    path = tmp_path / "suite.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_suite(path).cells


def test_a_suite_is_a_matrix_less_its_skips(tmp_path):
    on_board, predicted, big = cells(tmp_path, SUITE)
    assert (on_board.target.device, on_board.target.options.cores, on_board.max_latency_ms) == ("pi4", (4, 5, 6, 7), 30)
    assert on_board.model.convert == ("python", "export.py", "--to", "models/kws.tflite", "pi4")
    assert (on_board.model.runs, on_board.model.limits) == (7, Limits(0.015))
    assert (predicted.target.predictor, predicted.max_latency_ms) == (tmp_path / "pi4.json", None)
    assert (big.target.name, big.model.runs, big.model.shapes) == ("ci", 2, {"input": (1, 96, 96, 3)})


@pytest.mark.parametrize(
    "saved",
    [
        SUITE.replace("\n", "\r\n"),
        SUITE.replace("\n", "\r"),
        "\ufeff" + SUITE,
        SUITE.replace("\n", "  \n\n"),
        SUITE.replace("= 30", '= "30.0"').replace("= 7", '= "7"'),
        SUITE.replace("max_error", "Max-Error").replace("[targets", "[Targets").replace("[models", "[MODELS"),
        SUITE.replace('["big"]', '"BIG;"').replace("{ pi4 =", "{ Pi4 ="),
        SUITE.replace("1.5%", "1,5 %").replace("[1, 96, 96, 3]", '"1X96x96x3"').replace('"f0"', '"0xF0"'),
        SUITE.replace('"models/{model}.tflite"', r"'models\{model}.tflite'"),
    ],
)
def test_other_ways_of_saving_it_give_the_same_cells(tmp_path, saved):
    assert cells(tmp_path, saved) == cells(tmp_path, SUITE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SUITE.replace("threads", "treads"), ["[targets.pi4]", "`treads`", "Did you mean `threads`?"]),
        (SUITE.replace("[models.big]", "[model.big]"), ["`model`", "Did you mean `models`?"]),
        (SUITE.replace('["big"]', '["bigg"]'), ["unknown model `bigg`", "`big`"]),
        (SUITE.replace("{ pi4 =", "{ pi5 ="), ["unknown target `pi5`", "`pi4`"]),
        (SUITE.replace('"1.5%"', "1.5"), ["max_error", "percentage with its sign"]),
        (SUITE.replace('"f0"', "10"), ["hexadecimal mask in quotes"]),
        (SUITE.replace("big.tflite", r"models\new.tflite"), ["single quotes"]),
        (SUITE.replace('"big.tflite"', "\u201cbig.tflite\u201d"), ["line 22", "straight quotes"]),
        (SUITE.replace("{target}", "&& rm x"), ["there is no shell"]),
        (SUITE.replace('expected = "right.npz"', ""), ["`max_error` and nothing to compare with"]),
        (SUITE.replace("predictor =", "threads = 2\npredictor ="), ["both `predictor` and `threads`"]),
        (SUITE.replace("version = 1", "version = 2\nnovelty = 1"), ["format version 2"]),
        ('[[models]]\npath = "a.tflite"', ["[models.detector]"]),
        (SUITE.encode("utf-16"), ["not UTF-8"]),
        ("", ["lists no model"]),
        ("#" * 2_000_000, ["limit of 1 MiB"]),
    ],
    ids=range(16),
)
def test_a_fault_in_it_is_named(tmp_path, text, words):
    with pytest.raises(UserError) as caught:
        cells(tmp_path, text)
    assert all(word in str(caught.value) for word in words), caught.value


def test_no_value_in_any_place_gives_a_traceback(tmp_path):
    values = [
        "1",
        "-1",
        "1e99",
        "nan",
        "true",
        '""',
        '"x"',
        "[]",
        "[[1]]",
        "{}",
        "{ a = {} }",
        "1979-05-27",
        '["a", 1]',
    ]
    keys = ["path", "convert", "shapes", "reference", "skip", "max_latency_ms", "min_cosine", "cores", "options"]
    draw, refused = random.Random(0), 0
    for _ in range(600):
        lines = SUITE.splitlines()
        at = draw.randrange(len(lines))
        lines[at] = (
            f"{lines[at].partition(' =')[0] if ' =' in lines[at] else draw.choice(keys)} = {draw.choice(values)}"
        )
        try:
            assert cells(tmp_path, "\n".join(lines))
        except UserError:
            refused += 1
    assert 300 < refused < 600


IMAGE = Slot(("serving_default_x:0", "x"), (1, 4, 4, 3), "float32")
STATE = Slot(("h",), (1, 2), "int8", Quantization(0.5, 10))


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 4, 4, 3), 1), ((4, 4, 3), 1), ((5, 4, 4, 3), 5), ((5, 1, 4, 4, 3), 5)]
)
def test_a_lone_array_serves_a_one_input_model_whatever_its_name(shape, count):
    samples = fit_inputs({"whatever": np.ones(shape)}, [IMAGE], "data.npz")
    assert [(each[IMAGE.name].shape, each[IMAGE.name].dtype) for each in samples] == [(IMAGE.shape, "float32")] * count


def test_inputs_go_by_signature_names_and_floats_are_quantised():
    (sample,) = fit_inputs({"h": np.array([1.0, 900.0]), "x": np.ones((4, 4, 3))}, [IMAGE, STATE], "data.npz")
    assert sample["h"].tolist() == [[12, 127]]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.ones((5, 3, 4, 4)), "h": np.ones((5, 2))}, "5x3x4x4 float64 for x"),
        ({"x": np.ones((5, 4, 4, 3), "uint8"), "h": np.ones((5, 2))}, "5x4x4x3 uint8 for x"),
        ({"x": np.ones((0, 4, 4, 3)), "h": np.ones((0, 2))}, "0x4x4x3"),
        ({"image": np.ones((5, 4, 4, 3)), "h": np.ones((5, 2))}, "holds image"),
        ({"x": np.ones((5, 4, 4, 3))}, "no array for the input h"),
        ({"x": np.ones((5, 4, 4, 3)), "h": np.ones((4, 2))}, "4 samples of one input and 5"),
    ],
)
def test_unfit_data_gets_an_error_that_shows_what_the_model_takes(arrays, cause):
    with pytest.raises(UserError, match=cause) as caught:
        fit_inputs(arrays, [IMAGE, STATE], "data.npz")
    assert "x (1x4x4x3 float32), h (1x2 int8)" in str(caught.value)


def test_files_that_are_not_plain_arrays_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "empty.npz")
    (tmp_path / "text.npz").write_text("1,2,3")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="file of numbers"):
            read_arrays(path)


def test_the_comparisons_have_their_textbook_values():
    expected = [
        {"a": np.array([[3.0, 4.0]]), "b": np.array([1e6])},
        {"a": np.array([[1.0, 0.0]]), "b": np.array([1e6])},
    ]
    actual = [{**expected[0], "a": np.array([[4.0, 3.0]])}, expected[1]]
    found = compare(actual, expected)
    assert (found.error, found.cosine, found.top1) == pytest.approx((2 / 8, (24 / 25 + 1) / 2, 0.5))
    assert [len(each.broken_by(found)) for each in (Limits(), Limits(min_cosine=0.9), Limits(0.3, 0.99, 0.6))] == [
        1,
        0,
        2,
    ]
    assert percentage("0.5%") == 0.005


@pytest.mark.parametrize(
    ("actual", "cause"), [([1.0, np.nan], "holds NaN"), ([[1.0, 2.0]], "is 1x2, not 2"), ([1.0, np.inf], "infinite")]
)
def test_nan_infinity_and_a_wrong_shape_fail(actual, cause):
    with pytest.raises(UserError, match=cause):
        compare([{"y": np.array(actual)}], [{"y": np.array([1.0, 2.0])}])
