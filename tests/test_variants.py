"""An attribute, a type or a form of quantisation that a sweep has not timed gets no other kernel's price."""

import json
import platform
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from known import lathost, save
from onnx_models import onnx, onnx_of, written
from trained import model_file

from device_agent.runtimes import openvino
from host.backends.onnx_families import onnx_families
from host.catalog.draw import Draw
from host.measuring.alone import alone
from predictor import Network, Predictor, Target, UnmeasuredError, read_model
from predictor.graph import NO_ID, Constant, Node, Operation, Quantization, Tensor, graph_of
from predictor.operators import family
from tests.files import families, lower

onnxruntime = pytest.importorskip("onnxruntime")

ORT = Target(runtime="onnxruntime", model_format="onnx", channel_block=8)
POOL = "AveragePool <kernel_shape = [3, 3], strides = [2, 2]"
CONSTANTS = {
    **{"zoom": np.float32([1, 1, 2, 2]), "s": np.float32(0.02), "w": (16, 16, 1, 1), "m": (32, 32)},
    **{"region": np.float32([0, 0, 0, 0, 1, 1, 1, 1]), "three": np.int8(3)},
    **{"signed": np.int8(0), "unsigned": np.uint8(128), "doubles": np.ones((32, 32))},
    **{"w8": np.ones((16, 16, 1, 1), np.int8), "wu8": np.ones((16, 16, 1, 1), np.uint8)},
    **{"m8": np.ones((32, 32), np.int8), "packed": np.ones((32, 1, 16), np.uint8), "scales": (32,)},
    **{"image8": np.ones((1, 16, 32, 32), np.int8), "image32": np.ones((2, 1, 32, 32), np.int32)},
}


def image_model(body, kind="float"):
    """`x` is an image of 16 channels, and `y` the result."""
    text = f"m ({kind}[1, 16, 32, 32] x) => ({kind}[a, b, c, d] y) {{ {body} }}"
    model = onnx.load_from_string(onnx_of(text, **{name: CONSTANTS[name] for name in CONSTANTS if f" {name}" in body}))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model.SerializeToString()


def qdq(activations="unsigned", weights="w8", weights_zero="signed", more=""):
    return f"""
        q = QuantizeLinear (x, s, {activations})  a = DequantizeLinear (q, s, {activations})
        f = DequantizeLinear ( {weights}, s, {weights_zero})  c = Conv (a, f)
        {more or "e = Identity (c)"}
        r = QuantizeLinear (e, s, {activations})  y = DequantizeLinear (r, s, {activations})"""


# A residual block: two operators read its signed input.
RESIDUAL = qdq("signed", more="g = QuantizeLinear (c, s, signed)  h = DequantizeLinear (g, s, signed)  e = Add (h, a)")
# Each differs from the plain form in one way, and a default sweep has it.
SWEPT = {
    "resize_mode": 'y = Resize <mode = "cubic"> (x, , zoom)',
    "resize_rounding": 'y = Resize <mode = "nearest"> (x, , zoom)',
    "softmax_axis": "y = Softmax <axis = 1> (x)",
    "mean_axis": "y = ReduceMean <axes = [1]> (x)",
    "ceil_mode": f"y = {POOL}, ceil_mode = 1, count_include_pad = 1> (x)",
    "unsigned_weights": qdq(weights="wu8", weights_zero="unsigned"),
    "asymmetric_weights": qdq(weights_zero="three"),
    "signed_activations": RESIDUAL,
    "quantised_choice": "a = DequantizeLinear ( image8, s, signed)  b = DequantizeLinear ( image8, s, signed)"
    "k = Less (x, s)  c = Where (k, a, b)  r = QuantizeLinear (c, s, signed)  y = DequantizeLinear (r, s, signed)",
    "long_bias": "b = DequantizeLinear ( image32, s)  y = Add (x, b)",
    "weights_only": "f = DequantizeLinear ( m8, s, signed)  y = MatMul (x, f)",
    "qoperator": "q = QuantizeLinear (x, s, signed)  r = QLinearConv (q, s, signed, w8, s, signed, s, signed)"
    "y = DequantizeLinear (r, s, signed)",
    "four_bits": "y = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 32> (x, packed, scales)",
}
REGION = 'y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"{}> (x, region, zoom)'
# No sweep has these. Beside each is the operator that ONNX Runtime must be given for it.
VARIANTS = {
    "a region": (REGION.format(""), "Resize"),
    "signed activations and asymmetric weights": (
        "q = QuantizeLinear (x, s, signed)  r = QLinearConv (q, s, signed, w8, s, three, s, signed)"
        "y = DequantizeLinear (r, s, signed)",
        "QLinearConv",
    ),
    "float64": ("y = MatMul (x, doubles)", "MatMul"),
}


def variant(name):
    return image_model(VARIANTS[name][0], "double" if name == "float64" else "float")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(at_any_pace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_default_sweep_prices_the_variants_that_exports_use(monkeypatch, capsys):
    for name, body in SWEPT.items():
        Path(f"{name}.onnx").write_bytes(image_model(body))
    files = [f"{name}.onnx" for name in SWEPT]
    # Of the default families, only those of these models' operators are swept, so that each gets enough samples.
    used = {"CALL", "REORDER", *(node.op.type for file in files for node in lower(read_model(file), ORT).nodes)}
    monkeypatch.setattr(
        "host.backends.onnx.onnx_families",
        lambda *arguments: [each for each in onnx_families(*arguments) if each.entry.operator in used],
    )
    assert lathost(capsys, "sweep", "--runtime", "onnxruntime", "--budget", "24s", "--seed", "0")[0] == 0
    rows = json.loads(lathost(capsys, "validate", "predictor.json", *files, "--json")[1])["models"]
    # The plain form's price would be off by far more.
    assert [row for row in rows if not 0.15 < row["predicted_ms"] / row["measured_ms"] < 6] == []


@pytest.mark.parametrize("name", VARIANTS)
def test_an_onnx_variant_has_no_price_until_for_has_timed_it_and_then_that_of_the_model(swept_onnx, capsys, name):
    shutil.copy(swept_onnx / "predictor.json", "predictor.json")
    Path("m.onnx").write_bytes(variant(name))
    with pytest.raises(UnmeasuredError, match=r"--for m\.onnx"):
        Predictor.load("predictor.json").predict("m.onnx")
    assert lathost(capsys, "sweep", "--for", "m.onnx")[0] == 0
    (row,) = json.loads(lathost(capsys, "validate", "predictor.json", "m.onnx", "--json")[1])["models"]
    assert 0.4 < row["predicted_ms"] / row["measured_ms"] < 2.5


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_sent_to_the_device_as_the_file_has_it(name):
    def nodes(model):
        found = (node for node in onnx.load_from_string(model).graph.node if node.op_type == VARIANTS[name][1])
        return [[each for each in node.attribute if not node.op_type.endswith(("Conv", "Linear"))] for node in found]

    kernels = [node.op for node in lower(read_model(variant(name)), ORT).nodes]
    cuts = [written(alone(op)) for op in kernels if op.type not in ("REORDER", "QUANTIZE", "DEQUANTIZE")]
    (cut,) = (cut for cut in cuts if nodes(cut))
    assert nodes(cut)[0] == nodes(variant(name))[0]
    assert {*map(family, kernels)} >= {family(node.op) for node in lower(read_model(cut), ORT).nodes} - {
        *("REORDER/int8", "QUANTIZE/float32>int8", "DEQUANTIZE/int8>float32")
    }


@pytest.mark.parametrize(
    "body",
    [
        'y = Resize <mode = "linear"> (x, , zoom)',
        'y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, , zoom)',
        "y = Softmax (x)",
        "y = ReduceMean <axes = [2, 3]> (x)",
        f"y = {POOL}, ceil_mode = 1> (x)",
        qdq(),
        qdq("signed"),
    ],
)
def test_the_swept_forms_are_no_variants(body):
    assert [node.op for node in lower(read_model(image_model(body)), ORT).nodes if "(" in family(node.op)] == []


def test_openvino_runs_signed_activations_on_the_kernels_that_it_is_swept_on():
    if not openvino.describe({}):
        pytest.skip("openvino is not installed")

    def convolutions(model):
        """Each convolution and transpose that runs, with its number of bits."""
        core = openvino._core()
        running = core.compile_model(core.read_model(model), "CPU").get_runtime_model()
        layers = [layer.get_rt_info() for layer in running.get_ops()]
        kinds = [(each["layerType"].astype(str), each["runtimePrecision"].astype(str)[1:]) for each in layers]
        return [kind for kind in kinds if kind[0] in ("Convolution", "Transpose")]

    target = Target(runtime="openvino", model_format="onnx")
    (swept,) = (each for each in families(["int8"], target) if each.name == "CONV_2D/int8")
    (cut,) = (node.op for node in lower(read_model(image_model(RESIDUAL)), target).nodes if "CONV" in node.op.type)
    assert family(cut) == swept.name
    assert convolutions(written(alone(cut))) == convolutions(image_model(RESIDUAL)) == [("Convolution", "8")]
    assert [kind for kind, _ in convolutions(written(swept.sample(Draw(1))[0]))] == ["Convolution"]


def test_an_attribute_that_lathost_has_never_heard_of_makes_a_variant():
    (node,) = lower(read_model(image_model("y = Relu <in_place = 1> (x)")), ORT).nodes
    assert "in_place=1" in family(node.op)


def test_a_variants_time_is_not_lent_to_the_same_operator_with_other_attributes(swept_onnx, capsys):
    shutil.copy(swept_onnx / "predictor.json", "predictor.json")
    Path("m.onnx").write_bytes(variant("a region"))
    assert lathost(capsys, "sweep", "--for", "m.onnx")[0] == 0
    other = image_model(REGION.format(", extrapolation_value = 2.0"))
    assert Predictor.load("predictor.json").predict(other, partial=True).unmeasured


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep signed kernels")
@pytest.mark.parametrize("body", [qdq(), qdq("signed"), RESIDUAL])
def test_the_convolutions_that_are_taken_to_stay_in_float_are_those_that_onnx_runtime_leaves_so(body):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime.InferenceSession(image_model(body), options)
    real = Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)
    ours = Counter(node.op.type for node in lower(read_model(image_model(body)), ORT).nodes)
    assert (ours["CONV_2D"], ours["PLANAR_CONV_2D"]) == (real["QLinearConv"], real["Conv"])


def dense_with(weights):
    x, y = Tensor((8, 64)), Tensor((8, 32))
    return graph_of(Node(Operation("FULLY_CONNECTED", (x, weights, None), (y,), {}), (0, NO_ID, NO_ID), (1,)))


def stored_as(dtype):
    return Tensor((32, 64), dtype, Constant(low=1, high=3), Quantization(0.01, 0, 0))


def widened(stored):
    result = Tensor(stored.shape)
    return result._replace(constant=Constant(origin=Operation("DEQUANTIZE", (stored,), (result,), {})))


def in_blocks(stored):
    return stored._replace(quantization=stored.quantization._replace(block_size=32))


@pytest.mark.parametrize(
    ("weights", "named"),
    [
        (lambda: widened(stored_as("int2")), "weights stored as int2"),
        (lambda: stored_as("int2"), "int2 weights"),
        (lambda: stored_as("uint4"), "uint4 weights"),
        (lambda: stored_as("float8_e4m3fn"), "float8_e4m3fn weights"),
        (lambda: in_blocks(stored_as("int8")), "in blocks"),
    ],
)
def test_tflite_weights_of_an_unswept_kind_are_named_and_cut_out_as_they_are(swept, weights, named):
    found = Predictor.load(swept / "predictor.json").predict(model_file(dense_with(weights())), partial=True)
    (name,) = found.unmeasured
    (node,) = read_model(model_file(alone(found.graph.nodes[0].op))).nodes
    assert named in name and family(node.op) == name


def test_a_default_sweep_prices_the_weights_that_ai_edge_quantizer_writes(swept):
    forms = [stored_as("int4"), in_blocks(stored_as("int4")), widened(stored_as("int8")), widened(stored_as("int4"))]
    found = Predictor.load(swept / "predictor.json").predict_many(model_file(dense_with(each)) for each in forms)
    assert [each.kernels[0].family.partition("/")[2] for each in found] == [
        *("float32-int4", "float32-int4 (in blocks)"),
        *("float32 (weights stored as int8)", "float32 (weights stored as int4)"),
    ]


def test_a_tflite_model_that_asks_for_float16_arithmetic_is_not_priced_as_float32(swept):
    net = Network()
    plain = net.graph(net.conv(net.input(1, 8, 8, 3), 8))
    (node,) = plain.nodes
    asking = node._replace(op=node.op.replace(options={**node.op.options, "variant": "float16 arithmetic"}))
    content = save(plain._replace(nodes=(asking,)), Path("m.tflite")).read_bytes()
    assert b"reduced_precision_support" in content
    predictor = Predictor.load(swept / "predictor.json")
    assert predictor.predict(content, partial=True).unmeasured == {"CONV_2D/float32 (float16 arithmetic)": 1}
    assert not predictor.predict(content.replace(b"fp16accfp16", b"fp16accfp32"), partial=True).unmeasured
