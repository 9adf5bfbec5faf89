"""`lathost predict` and `lathost bench --layers`."""

import json
import re

import pytest
from known import block, known_predictor, lathost, save, unmeasured_model

from predictor import Network
from predictor.context import Context

BLOCK_MS = 0.4632


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(known_predictor(), tmp_path / "desk.json")
    save(known_predictor(hot_slowdown=1.5, context=Context(invoke_ms=1.0, interval_base=0.1)), tmp_path / "phone.json")
    save(block(), tmp_path / "block.tflite")
    save(unmeasured_model(), tmp_path / "tanh.tflite")


def test_json_has_one_object_for_each_model_in_order_with_the_fixed_keys(capsys):
    code, out, err = lathost(capsys, "predict", "desk.json", "tanh.tflite", "block.tflite", "gone.tflite", "--json")
    refused, found, missing = json.loads(out)
    assert code == 1 and set(refused) == set(missing) == {"model", "error"}
    assert "TANH" in refused["error"] and "--for tanh.tflite" in err
    assert list(found) == ["model", "latency_ms", "low_ms", "high_ms", "runtime", "kernels"]
    assert [found[f"{key}_ms"] for key in ("low", "latency", "high")] == pytest.approx(
        [BLOCK_MS / 1.1, BLOCK_MS, BLOCK_MS * 1.1]
    )
    assert [(each["operators"], each["shape"][-1], each["latency_ms"]) for each in found["kernels"]] == [
        (["CONV_2D", "RELU"], 136, pytest.approx(0.1152)),
        (["DEPTHWISE_CONV_2D", "RELU6"], 136, pytest.approx(0.1296)),
        (["CONV_2D"], 8, pytest.approx(0.2176)),
        (["ADD"], 8, pytest.approx(0.0008)),
    ]


def test_the_table_gives_the_interval_and_the_hot_time_where_there_is_one(capsys):
    assert "hot" not in lathost(capsys, "predict", "desk.json", "block.tflite")[1]
    code, out, _ = lathost(capsys, "predict", "phone.json", "block.tflite")
    assert code == 0 and re.search(r"when hot +runtime\n.* 1\.46 ms +1\.33 to 1\.61 ms +2\.19 ms", out)


def test_a_partial_prediction_is_labelled_and_never_passes_the_gate(capsys):
    code, out, _ = lathost(capsys, "predict", "desk.json", "tanh.tflite", "--partial", "--layers")
    assert code == 0 and "at least 0.0128 ms" in out and "without TANH/float32" in out and "unmeasured" in out
    code, out, err = lathost(capsys, "predict", "desk.json", "tanh.tflite", "--partial", "--max-ms", 99, "--json")
    (row,) = json.loads(out)
    assert (code, row["lower_bound"], row["within_limit"]) == (1, True, False) and "lower bound" in err


@pytest.mark.parametrize(("limit", "code"), [("0.5", 1), ("0.51ms", 0)])
def test_the_gate_is_judged_on_the_upper_end_of_the_interval(capsys, limit, code):
    assert lathost(capsys, "predict", "desk.json", "block.tflite", "--max-ms", limit)[0] == code


@pytest.mark.parametrize("option", ["--max-ms=nan", "--max-ms=0", "--on-chip=lots", "--precision=int3"])
def test_a_bad_option_is_wrong_usage(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        lathost(capsys, "predict", "desk.json", "block.tflite", option)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_several_predictors_give_a_table_of_models_by_devices(capsys, tmp_path, encoding):
    resaved = json.dumps(json.loads((tmp_path / "phone.json").read_text()), indent=2, sort_keys=True)
    (tmp_path / "phone.json").write_text(resaved, encoding)
    arguments = "predict", "desk.json", "phone.json", "block.tflite", "tanh.tflite", "--max-ms", 1
    code, out, _ = lathost(capsys, *arguments)
    header, first, second = (re.split(r"  +", line) for line in out.splitlines())
    assert (code, header, second) == (
        1,
        ["model", "desk.json (tflite)", "phone.json (tflite)"],
        ["tanh.tflite", "-", "-"],
    )
    assert first[1:] == ["0.463 ms (0.421 to 0.510 ms)", "1.46 ms (1.33 to 1.61 ms, hot 2.19 ms) over"]
    rows = json.loads(lathost(capsys, *arguments, "--json")[1])
    assert [(row["predictor"], row["within_limit"]) for row in rows[:2]] == [("desk.json", True), ("phone.json", False)]


def test_arguments_in_the_wrong_order_are_explained(capsys):
    assert "It comes first" in lathost(capsys, "predict", "block.tflite", "desk.json")[2]
    assert "Name a model" in lathost(capsys, "predict", "desk.json", "phone.json")[2]


def test_precision_converts_a_float_model_and_refuses_a_quantised_one(capsys, tmp_path):
    (row,) = json.loads(lathost(capsys, "predict", "desk.json", "block.tflite", "--precision", "INT8", "--json")[1])
    assert row["latency_ms"] == pytest.approx((BLOCK_MS + 0.0136) / 2)  # the ReLU does not fuse in int8
    save(block(precision="int8"), tmp_path / "int8.tflite")
    code, _, err = lathost(capsys, "predict", "desk.json", "int8.tflite", "--precision", "float32")
    assert code == 1 and "already quantised (int8)" in err
    assert lathost(capsys, "predict", "desk.json", "int8.tflite", "--precision", "int8")[0] == 0


def test_layers_show_time_memory_hints_and_what_spills(capsys):
    code, out, _ = lathost(capsys, "predict", "desk.json", "block.tflite", "--on-chip", "64K")
    assert code == 0 and re.search(r"CONV_2D\+RELU +float32 +1x10x10x136 +0\.115 ms +24\.9%", out)
    assert "Peak activations: 109.4 KiB, at kernel 1" in out
    assert "Hint: 128 channels in place of 136 would save 8.6%" in out
    assert "4 of 5 activations stay on chip" in out and out.count("spills") == 1


def test_names_from_a_model_do_not_steer_the_terminal(capsys, tmp_path):
    path = save(block(), tmp_path / "a\x1b[2J.tflite")
    path.write_bytes(path.read_bytes().replace(b"input0", b"\x1b[2J\x07!"))
    _, out, err = lathost(capsys, "predict", "desk.json", path, "b\x1b", "--on-chip", "1M", "--max-ms", 0.1)
    assert "?[2J?!" in out and "\x1b" not in out + err


def test_bench_times_each_kernel_and_shows_the_remainder(capsys, swept, tmp_path):
    net = Network()
    x = net.activate(net.conv(net.conv(net.input(1, 32, 32, 4), 64), 64, 3), "relu")
    save(net.graph(net.reshape(x, 1, -1)), tmp_path / "net.tflite")
    (row,) = json.loads(lathost(capsys, "bench", "net.tflite", "--layers", "--json")[1])
    small, large, relu, view = (kernel["latency_ms"] for kernel in row["kernels"])
    assert large > 5 * small > 0 and view is None
    assert small + large + relu + row["remainder_ms"] == pytest.approx(row["latency_ms"])
    code, out, _ = lathost(capsys, "bench", "net.tflite", "--predictor", swept / "predictor.json")
    assert code == 0 and re.search(r"predicted +measured +share", out) and "unexplained remainder" in out
    code, _, err = lathost(capsys, "bench", "net.tflite", "--predictor", "desk.json", "--device", "local")
    assert code == 1 and "another target" in err
