"""What ONNX Runtime's quantiser writes is priced as that runtime runs it, and `precision` asks for the same."""

import json
import platform
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from known import known_predictor, lathost
from onnx_models import model_of, onnx, onnx_of

from predictor import Network, Predictor, Target, read_model
from predictor.forms import in_float
from predictor.lowering import lowering_for
from predictor.operators import family

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

ORT = Target(runtime="onnxruntime", model_format="onnx", channel_block=8)
UNSIGNED = quantization.QuantType.QUInt8
# Swish and the shortcuts each give a tensor two readers.
NETWORK = """
m (float[1, 16, 24, 24] x) => (float[1, 576, 16] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, wide, b1)  b = Sigmoid (a)  c = Mul (a, b)
    d = Conv (c, narrow, b2)  e = Relu (d)  f = Conv (e, other, b3)  g = Add (f, c)
    h = Conv (g, last, b4)  i = Reshape (h, flat)  j = Transpose <perm = [0, 2, 1]> (i)
    k = MatMul (j, up)  l = Tanh (k)  n = MatMul (l, down)  o = Add (n, j)  y = Softmax (o)
}"""


class OneImage(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([{"x": np.random.default_rng(0).random((1, 16, 24, 24), np.float32)}])

    def get_next(self):
        return next(self.samples, None)


@pytest.fixture
def plain(tmp_path):
    pointwise = dict.fromkeys(("narrow", "other", "last"), (16, 16, 1, 1))
    model = model_of(
        NETWORK,
        wide=(16, 16, 3, 3),
        **{f"b{i}": (16,) for i in range(1, 5)},
        flat=[1, 16, -1],
        up=(16, 128),
        down=(128, 16),
        **pointwise,
    )
    onnx.save(model, tmp_path / "plain.onnx")
    return tmp_path / "plain.onnx"


def static(plain, **settings):
    quantization.quantize_static(plain, plain.with_name("static.onnx"), OneImage(), **settings)
    return plain.with_name("static.onnx")


def kernels(model, precision="float32", swept=None):
    return Counter(family(node.op) for node in lowering_for(ORT, swept=swept)(read_model(model), precision).nodes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep signed kernels")
@pytest.mark.parametrize("settings", [{}, {"per_channel": True}, {"activation_type": UNSIGNED}])
def test_the_kernels_of_a_quantised_model_are_those_that_onnx_runtime_runs(plain, settings):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(plain.with_name("run.onnx")), 3
    onnxruntime.InferenceSession(static(plain, **settings), options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    real = Counter(node.op_type for node in nodes if not re.match(r"b\d", node.input[0]))  # without the biases
    ours = kernels(plain.with_name("static.onnx"))
    names = {
        **{"QLinearConv": "CONV_2D/int8", "QLinearMatMul": "FULLY_CONNECTED/int8", "QLinearAdd": "ADD/int8"},
        **{"Conv": "PLANAR_CONV_2D/float32", "MatMul": "BATCH_MATMUL/float32", "Mul": "MUL/float32"},
    }
    assert {name: ours[own] for name, own in names.items()} == {name: real[name] for name in names}
    # The runtime puts one more pair around a transpose that it has moved into float.
    widenings = ours["DEQUANTIZE/int8>float32"] + ours["DEQUANTIZE/int8>float32 (of weights)"]
    assert real["QuantizeLinear"] - ours["QUANTIZE/float32>int8"] == real["DequantizeLinear"] - widenings in (0, 1)


@pytest.mark.parametrize(("precision", "settings"), [("int8", {}), ("uint8", {"activation_type": UNSIGNED})])
def test_a_precision_gives_the_kernels_of_the_file_that_the_quantiser_writes(plain, precision, settings):
    assert kernels(plain, precision) == kernels(static(plain, **settings))


def test_a_quantised_slice_is_an_integer_kernel_except_for_a_predictor_of_the_first_release():
    text = """m (uint8[1, 64] x) => (uint8[1, 32] y) {
        a = DequantizeLinear (x, scale, zero) b = Slice (a, first, last, axis) y = QuantizeLinear (b, scale, zero)
    }"""
    ends = {name: np.int64([value]) for name, value in {"first": 0, "last": 32, "axis": 1}.items()}
    model = onnx_of(text, scale=np.array(0.1, np.float32), zero=np.array(128, np.uint8), **ends)
    assert set(kernels(model)) == {"SLICE/int8"}
    assert "SLICE/float32" in kernels(model, swept={"CONV_2D/int8"})


def test_a_predictor_of_the_first_release_still_prices_int8_as_unsigned(plain):
    assert not any("PLANAR" in name or "weights" in name for name in kernels(plain, "int8", swept={"CONV_2D/int8"}))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_channel": True},
        {"activation_type": UNSIGNED, "weight_type": UNSIGNED},
        {"quant_format": quantization.QuantFormat.QOperator},
        {"quant_format": quantization.QuantFormat.QOperator, "activation_type": UNSIGNED},
    ],
)
def test_a_default_sweep_prices_every_static_form(swept_onnx, plain, settings):
    assert Predictor.load(swept_onnx / "predictor.json").predict(static(plain, **settings)).latency_ms > 0


@pytest.mark.parametrize("weight_type", [quantization.QuantType.QInt8, UNSIGNED])
def test_a_default_sweep_prices_both_dynamic_forms(swept_onnx, plain, weight_type):
    quantization.quantize_dynamic(plain, plain.with_name("dynamic.onnx"), weight_type=weight_type)
    found = Predictor.load(swept_onnx / "predictor.json").predict(plain.with_name("dynamic.onnx"))
    assert sum("/dynamic" in kernel.family for kernel in found.kernels) == 6


def test_int4_packs_the_products_and_leaves_the_convolutions(plain):
    found = kernels(plain, "int4")
    assert (found["MatMulNBits/float32"], found["CONV_2D/float32"], found["FULLY_CONNECTED/float32"]) == (2, 4, 0)


def test_litert_leaves_in_float_what_its_quantiser_does_not_take():
    net = Network()
    x = net.activate(net.conv(net.input(1, 8, 8, 16), 64), "leaky_relu")
    graph, lower = net.graph(net.apply("DIV", x, x)), lowering_for(Target())
    names = [family(node.op) for node in lower(graph, "int8").nodes if "QUANTIZE" not in node.op.type]
    assert names == ["CONV_2D/int8", "LEAKY_RELU/float32", "DIV/int8"]
    assert family(lower(graph, "int4").nodes[0].op) == "CONV_2D/float32-int4"


def test_the_float_model_is_recovered_from_a_quantised_one(plain):
    recovered = Counter(family(node.op) for node in lowering_for(ORT)(in_float(read_model(static(plain)))).nodes)
    assert recovered == kernels(plain)


def slowed(predictor, name, factor):
    return replace(predictor, kernels={**predictor.kernels, name: replace(predictor.kernels[name], scale=factor)})


def test_a_hint_names_a_much_faster_form_and_only_that():
    net = Network()
    graph = net.graph(net.conv(net.input(1, 64, 64, 32), 32, 3))
    predictor = slowed(known_predictor(), "CONV_2D/int8", 20)
    hint = predictor.form_hint(graph, precision="int8")
    assert hint.latency_ms == predictor.predict(graph, precision=hint.precision).latency_ms
    assert hint.speed_up == pytest.approx(predictor.predict(graph, precision="int8").latency_ms / hint.latency_ms)
    assert predictor.form_hint(graph) is None
    assert slowed(predictor, "CONV_2D/int8", 0.01).form_hint(graph, precision="int8") is None


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep signed kernels")
def test_predict_prints_the_hint_for_a_signed_model(swept_onnx, plain, capsys):
    path = plain.with_name("slow.json")
    path.write_text(slowed(Predictor.load(swept_onnx / "predictor.json"), "PLANAR_CONV_2D/float32", 50).to_json())
    assert "times as fast" in lathost(capsys, "predict", path, static(plain))[2]
    (row,) = json.loads(lathost(capsys, "predict", path, static(plain), "--json")[1])
    assert row["faster_form"]["precision"] != "int8" and row["faster_form"]["speed_up"] > 1.3
    assert "Hint" not in lathost(capsys, "predict", path, plain)[2]
