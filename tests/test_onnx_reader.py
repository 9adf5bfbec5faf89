import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from caps import capped
from onnx_models import block, model_of, onnx, onnx_of, operators, written

from device_agent.runtimes import onnxruntime
from host.catalog.draw import Draw
from host.networks.stacks import random_stack
from host.networks.zoo import architecture
from predictor import ModelError, Network, Predictor, Target, read_model
from predictor.fusion import FUSED, FusionRule
from predictor.lowering.optimizer import spelled
from predictor.operators import family, quantities
from tests.files import lower

TFLITE = Target()
ORT = Target(runtime="onnxruntime", model_format="onnx", channel_block=8)
OPENVINO = Target(runtime="openvino", model_format="onnx")


def for_tflite(model, **options):
    return lower(read_model(model, **options), TFLITE)


def output_shapes(graph):
    shapes = {value: tensor.shape for value, tensor in graph.tensors()}
    return [shapes[value] for value in graph.outputs]


def test_lowering_for_tflite_folds_norms_merges_activations_and_changes_the_layout():
    graph = for_tflite(block().SerializeToString())
    assert [port.tensor.shape for port in graph.inputs] == [(1, 32, 32, 3)]
    assert [(node.op.type, node.op.options.get("activation")) for node in graph.nodes] == [
        *[("PAD", None), ("CONV_2D", "relu"), ("DEPTHWISE_CONV_2D", None), ("HARD_SWISH", None), ("MEAN", None)],
        *[("CONV_2D", None), ("LOGISTIC", None), ("MUL", None), ("CONV_2D", None), ("ADD", "relu"), ("MEAN", None)],
        *[("RESHAPE", None), ("FULLY_CONNECTED", None)],
    ]
    assert quantities(graph.nodes[1].op)["bias"]
    assert graph.nodes[7].op.outputs[0].shape == (1, 16, 16, 16)


def test_a_norm_is_not_folded_into_a_layer_that_something_else_reads():
    text = """m (float[1, 4, 8, 8] x) => (float y) {
        a = Conv (x, w)  b = BatchNormalization (a, c, c, c, c)  y = Add (a, b)
    }"""
    assert operators(for_tflite(onnx_of(text, w=(6, 4, 1, 1), c=(6,)))) == ["CONV_2D", "MUL", "ADD", "ADD"]


@pytest.mark.parametrize("name", ["mobilenet-v2", "resnet-18", "efficientnet-b0"])
def test_a_network_written_as_onnx_and_lowered_again_has_its_own_kernels(name):
    def described(graph):
        return [(family(node.op), quantities(node.op)) for node in graph.nodes]

    graph = architecture(name)
    assert described(for_tflite(written(graph))) == described(graph)


def test_read_shapes_are_those_that_onnx_runtime_computes():
    pytest.importorskip("onnxruntime")
    cases = {
        "Conv <strides = [2, 3], dilations = [2, 1], pads = [0, 2, 1, 0], group = 2> (x, w)": {"w": (6, 2, 3, 2)},
        'Conv <strides = [2, 2], auto_pad = "SAME_LOWER"> (x, w)': {"w": (5, 4, 4, 4)},
        "ConvTranspose <strides = [2, 3], pads = [1, 0, 1, 1], output_padding = [1, 0]> (x, w)": {"w": (4, 3, 3, 3)},
        "MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)": {},
        "AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)": {},
        "Resize (x, , s)": {"s": np.float32([1, 1, 1.5, 0.6])},
        "Slice (x, a, b, c, d)": {"a": [-1, 2], "b": [-(2**63), 2**63 - 1], "c": [3, -2], "d": [-2, 3]},
        'Pad <mode = "reflect"> (x, p)': {"p": [0, 0, 1, 2, 0, 0, 3, 0]},
        "Reshape (x, s)": {"s": [0, -1, 2]},
        "Unsqueeze (x, a)": {"a": [-1, 1]},
        "ReduceMax <axes = [-1, 1], keepdims = 0> (x)": {},
        "MatMul (x, w)": {"w": (10,)},
        "Gather <axis = 2> (x, i)": {"i": [[0, 1], [2, 3]]},
        "Softmax <axis = 1> (x)": {},
        "DepthToSpace <blocksize = 2> (x)": {},
        'Einsum <equation = "abcd,abed->ace"> (x, x)': {},
    }
    for node, weights in cases.items():
        model = model_of(f"m (float[2, 4, 9, 10] x) => (float y) {{ y = {node} }}", **weights)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        session = onnxruntime._library().InferenceSession(model.SerializeToString())
        expected = session.run(None, {"x": np.ones((2, 4, 9, 10), np.float32)})[0].shape
        assert output_shapes(read_model(model.SerializeToString())) == [expected], node


def test_symbolic_dimensions_need_a_shape_but_for_the_batch():
    model = onnx_of("m (float[n, 3, h, w] image) => (float y) { y = Conv (image, k) }", k=(8, 3, 3, 3))
    with pytest.raises(ModelError, match=r"unknown dimensions: h, w\n.*--shape h=128 --shape w=128"):
        read_model(model)
    assert output_shapes(read_model(model, {"image": (2, 3, 10, 20)})) == [(2, 8, 8, 18)]
    with pytest.raises(ModelError, match="weights take 3 channels, not 20"):
        read_model(model, {"image": (1, 20, 10, 3)})


def test_a_branch_on_a_setting_follows_the_value_that_it_is_compared_with_or_given():
    text = """m (float[4] x, int64 rate) => (float[4] y) {
        usual = Equal (rate, wide)
        y = If (usual) <then_branch = a () => (float[4] p) { p = Exp (x) },
                        else_branch = b () => (float[4] q) { q = Neg (x) }>
    }"""
    model = onnx_of(text, wide=np.int64(16000))
    assert operators(read_model(model)) == ["EXP"]
    assert read_model(model).inputs[1].tensor.ints == [16000]
    assert operators(read_model(model, {"rate": (8000,)})) == ["NEG"]


def test_loops_are_unrolled_and_functions_inlined():
    text = """m (float[1, 8] x) => (float[1, 8] y) {
        y = Loop (trips, , x) <body = step (int64 i, bool go, float[1, 8] h) => (bool on, float[1, 8] next) {
            on = Identity (go)
            next = own.Layer (h, w)
        }>
    }
    <domain: "own", opset_import: ["" : 17]> Layer (a, b) => (d) { c = MatMul (a, b)  d = Tanh (c) }"""
    graph = read_model(onnx_of(text, trips=np.int64(3), w=(8, 8)))
    assert operators(graph) == ["FULLY_CONNECTED", "TANH"] * 3
    assert graph.repeated_weight_bytes == 2 * 8 * 8 * 4


def test_a_time_that_depends_on_values_is_refused_with_the_way_to_measure_it():
    with pytest.raises(ModelError, match=r"Reshape 'y'.*only known when the model runs") as caught:
        read_model(onnx_of("m (float[4] x, int64[2] sizes) => (float[m, n] y) { y = Reshape (x, sizes) }"))
    assert caught.value.may_still_run


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_model_from_onnx_runtimes_quantiser_has_integer_kernels(form, tmp_path):
    pytest.importorskip("onnxruntime")
    onnxruntime._library()
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter([{"x": np.random.default_rng(0).random((1, 4, 8, 8), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    text = """m (float[1, 4, 8, 8] x) => (float[1, 5] y) {
        a = Conv <pads = [1, 1, 1, 1], group = 4> (x, d, c)  b = Relu (a)  e = Conv (b, w, c)  f = Add (e, b)
        g = GlobalAveragePool (f)  h = Flatten (g)  y = MatMul (h, v)
    }"""
    model = model_of(text, d=(4, 1, 3, 3), w=(4, 4, 1, 1), c=(4,), v=(4, 5))
    del model.opset_import[1]
    onnx.save(model, tmp_path / "float.onnx")
    path = tmp_path / "int8.onnx"
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(tmp_path / "float.onnx", path, Images(), quantization.QuantFormat[form], **unsigned)
    families = [family(node.op) for node in for_tflite(path).nodes]
    assert {"DEPTHWISE_CONV_2D/int8", "CONV_2D/int8", "ADD/int8", "MEAN/int8", "FULLY_CONNECTED/int8"} <= {*families}
    assert not any(name.startswith("TRANSPOSE") for name in families)
    quantization.quantize_dynamic(tmp_path / "float.onnx", path, op_types_to_quantize=["MatMul"])
    assert [family(node.op) for node in for_tflite(path).nodes][-1] == "FULLY_CONNECTED/dynamic"


def test_external_weights_need_not_be_there_but_external_shapes_must_lie_beside_the_model(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(block(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert operators(for_tflite(path)) == operators(for_tflite(block().SerializeToString()))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(path.read_bytes().replace(b"weights.bin", b"../w/ts.bin"))
    (tmp_path / "w").mkdir()
    (tmp_path / "weights.bin").rename(tmp_path / "w" / "ts.bin")
    for broken in (path, tmp_path / "inner" / "model.onnx"):
        with pytest.raises(ModelError, match="missing, cut short or outside its folder"):
            read_model(broken)
    onnx.save(block(), path, save_as_external_data=True, location="weights.bin", size_threshold=256)
    (tmp_path / "weights.bin").unlink()
    assert "HARD_SWISH" in operators(for_tflite(path))


def test_weights_are_not_copied(tmp_path):
    net = Network()
    (tmp_path / "wide.onnx").write_bytes(written(net.graph(net.dense(net.input(1, 2048), 2048))))
    read_model(tmp_path / "wide.onnx")
    tracemalloc.start()
    graph = read_model(tmp_path / "wide.onnx")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert quantities(graph.nodes[0].op)["weight_bytes"] > 16e6 > 100 * peak_bytes


def test_precision_asks_what_a_quantised_export_would_take(swept):
    predictor = Predictor.load(swept / "predictor.json")
    found = predictor.predict(block().SerializeToString(), precision="int8")
    assert {kernel.family.rpartition("/")[2] for kernel in found.kernels} == {"int8"}


def test_each_runtime_keeps_images_packed_as_far_as_it_can():
    graph = read_model(block().SerializeToString())
    rules = [FusionRule(spelled("HARD_SWISH"), 0, verdict=FUSED)]
    assert operators(lower(graph, OPENVINO, rules)).count("REORDER") == 0
    assert "HARD_SWISH" in operators(lower(graph, OPENVINO, rules))
    assert "HARD_SWISH" not in operators(lower(graph, OPENVINO))
    assert "REORDER" not in operators(lower(graph, Target(runtime="onnxruntime", model_format="onnx")))
    assert operators(lower(graph, ORT))[:4] == ["CONV_2D", "DEPTHWISE_CONV_2D", "REORDER", "ADD"]


def test_weights_that_are_also_inputs_keep_onnx_runtime_off_its_fast_path():
    model = block()
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in model.graph.initializer[-4:]
    )
    graph = read_model(model.SerializeToString())
    assert operators(lower(graph, ORT))[:3] == ["PLANAR_CONV_2D", "BATCH_NORM", "RELU"]
    assert "BATCH_NORM" not in operators(lower(graph, OPENVINO)) + operators(lower(graph, TFLITE))


def test_every_corpus_model_is_predicted_for_tflite(corpus, swept):
    predictor = Predictor.load(swept / "predictor.json")
    shapes = {
        "ppo": {"x": (1, 3, 48, 192)},
        "yun": {"": (1, 3, 320, 320)},
        "sil": {"input": (1, 576), "state": (2, 1, 128)},
    }
    paths = list((corpus / "models" / "onnx").glob("*.onnx"))
    assert len(paths) == 9
    for path in paths:
        assert 0.005 < predictor.predict(path, shapes=shapes.get(path.name[:3])).latency_ms < 200, path


@pytest.mark.parametrize(
    ("member", "advice"), [("archive/data.pkl", "torch.onnx.export"), ("metadata.json", "from_keras_model")]
)
def test_a_frameworks_own_archive_gets_the_line_that_exports_it(member, advice, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.bin", "w") as archive:
        archive.writestr(member, "")
    with pytest.raises(ModelError, match=f"cannot read\n  Export it, in Python: .*{advice}.*$"):
        read_model(tmp_path / "model.bin")


def test_h5_files_and_saved_models_get_the_line_that_exports_them(tmp_path):
    with pytest.raises(ModelError, match="from_keras_model"):
        read_model(b"\x89HDF\r\n\x1a\n" + bytes(100))
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    for path in (tmp_path, tmp_path / "saved_model.pb"):
        with pytest.raises(ModelError, match="from_saved_model"):
            read_model(path)


def test_damaged_files_give_only_model_errors_within_bounded_time_and_memory():
    draw, chance = Draw(2), random.Random(0)
    stacks = (random_stack(draw, precision) for precision in ("float32", "int8") * 40)
    small = [
        g for g in stacks if sum(quantities(node.op)["weight_bytes"] for node in g.nodes) < 2e4 and len(g.nodes) < 40
    ]
    seeds = [block().SerializeToString()] * 3 + [written(graph) for graph in small[:4]]
    refused = 0
    with capped(seconds=60):
        for _ in range(400):
            data = bytearray(chance.choice(seeds))
            for _ in range(chance.choice((1, 1, 2, 6))):
                at = chance.randrange(min(len(data), 1500) if chance.random() < 0.7 else len(data))
                data[at] = chance.choice((0, 1, 2, 127, 255, data[at] ^ 1, data[at] + 1 & 255, chance.randrange(256)))
            try:
                graph = read_model(bytes(data if chance.random() < 0.95 else data[: chance.randrange(len(data))]))
                for target in (TFLITE, ORT, OPENVINO):
                    Predictor(target, {}).predict(graph, partial=True)
            except ModelError:
                refused += 1
    assert 120 < refused < 400


def test_odd_numbers_in_a_sound_file_give_only_model_errors():
    chance, refused = random.Random(1), 0
    numbers = (0, -1, 1, 2, 3, 5, 16, -7, 2**31, 2**62)
    types = [*{node.op_type: 0 for node in block().graph.node}, "Split", "Transpose", "MaxPool", "Pad", "GRU", "Expand"]
    with capped(seconds=60):
        for _ in range(300):
            model = block()
            node = chance.choice(model.graph.node)
            kind = chance.randrange(4)
            if kind == 0:
                name = chance.choice(("strides", "pads", "dilations", "group", "axis", "perm", "kernel_shape"))
                values = chance.choices(numbers, k=chance.choice((1, 2, 4)))
                node.attribute.append(onnx.helper.make_attribute(name, values if values[1:] else values[0]))
            elif kind == 1:
                node.op_type = chance.choice(types)
            elif kind == 2:
                node.input[chance.randrange(len(node.input))] = chance.choice(("", "x", "a", "d", "c16", "rest", "six"))
            else:
                model.graph.input[0].type.tensor_type.shape.dim[chance.randrange(4)].dim_value = chance.choice(numbers)
            try:
                for target in (TFLITE, ORT, OPENVINO):
                    Predictor(target, {}).predict(model.SerializeToString(), partial=True)
            except ModelError:
                refused += 1
    assert 60 < refused < 300


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr("predictor.readers.checked.MAX_STEPS", 1000)
    text = """m (float[1] x) => (float[1] y) {
        y = Loop (, yes, x) <body = b (int64 i, bool go, float[1] h) => (bool go, float[1] h) { z = Identity (h) }>
    }"""
    with pytest.raises(ModelError, match="more operators than the limit"):
        read_model(onnx_of(text, yes=True))
