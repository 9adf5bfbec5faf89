"""The library as an app uses it: the builder, batches, memory, hints, and a copy under another name."""

import os
import random
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from known import block, known_predictor, save

from host.devices import open_device
from host.networks.zoo import architecture
from predictor import LathostError, ModelError, Network, Target, read_model
from predictor.latency import Correction
from predictor.resolve import reshaped
from predictor.widths import free_widths, rewidened
from protocol import RuntimeOptions
from tests.files import graph_job

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd, path=""):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=environment, text=True)


def test_a_copy_under_another_name_works_and_imports_only_numpy(tmp_path):
    shutil.copytree(ROOT / "predictor", tmp_path / "app" / "latency")
    save(known_predictor(), tmp_path / "p.json")
    save(block(), tmp_path / "m.tflite")
    program = """if True:
        import sys, numpy
        before = set(sys.modules)
        from app.latency import ModelError, Predictor
        device = Predictor.load("p.json")
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
        sys.modules["tflite"] = None
        try:
            device.predict("m.tflite")
        except ModelError as error:
            print(str(error).split()[-1])
        del sys.modules["tflite"]
        print(round(device.predict("m.tflite").latency_ms, 4), "predictor" in sys.modules)
    """
    assert python("-c", program, cwd=tmp_path).split() == ["app", "tflite", "0.4632", "False"]


def test_the_manuals_examples_and_the_search_run(tmp_path):
    save(known_predictor(), tmp_path / "predictor.json")
    save(block(), tmp_path / "model.tflite")
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.S))
    assert "128 channels in place of 136" in python("-c", program, cwd=tmp_path, path=ROOT)
    found = python(ROOT / "docs" / "examples" / "search.py", "predictor.json", "200", cwd=tmp_path, path=ROOT)
    assert 190 < float(re.search(r"at most ([\d.]+) ms", found)[1]) <= 200


def test_paths_bytes_and_graphs_give_the_same_alone_or_together(tmp_path):
    predictor, path = known_predictor(), save(block(), tmp_path / "m.tflite")
    models = [path, str(path), path.read_bytes(), block(), read_model(path), block(128), block(precision="int8")]
    together = [each.latency_ms for each in predictor.predict_many(iter(models))]
    assert together == [predictor.predict(model).latency_ms for model in models]
    assert together[:5] == pytest.approx([0.4632] * 5) and predictor.predict_many([]) == []


def test_more_files_than_a_process_may_have_open_are_predicted(tmp_path):
    path, limits = save(block(precision="float16"), tmp_path / "m.tflite"), resource.getrlimit(resource.RLIMIT_NOFILE)
    predictor = known_predictor()
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        found = predictor.predict_many([path] * 120)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found[-1].memory() == predictor.predict(path).memory()


@pytest.mark.parametrize("model", [None, 3, Network(), ["m.tflite"], b"", "."])
def test_what_is_not_a_model_raises_the_librarys_own_error(model):
    with pytest.raises(ModelError):
        known_predictor().predict(model)
    with pytest.raises(ModelError, match="several models"):
        known_predictor().predict_many("m.tflite")


def test_sizes_and_names_as_people_type_them_mean_the_same_or_are_refused():
    def latency(channels=24, **options):
        net = Network()
        return (
            known_predictor().predict(net.graph(net.conv(net.input(1, 9.0, 9, 8), channels, 3, **options))).latency_ms
        )

    assert latency(24.0) == latency(np.int64(24)) == latency(padding="SAME") != latency(padding="valid")
    for wrong in ({"channels": 24.5}, {"groups": 0}, {"padding": "full"}, {"activation": "ReLU"}, {"stride": 0}):
        with pytest.raises(ModelError):
            latency(**wrong)


@pytest.mark.parametrize("seed", range(4))
def test_any_arguments_give_a_finite_prediction_or_the_librarys_own_error(seed):
    rng, predictor, built = random.Random(seed), known_predictor(), 0
    layers = [name for name, member in vars(Network).items() if name[0] != "_" and name != "place"]
    odd = [0, -1, 2.5, 4.0, 10**30, float("nan"), float("inf"), None, True, "", "relu", "valid", "ADD", [3, 3], (), {}]
    for _ in range(2500):
        net = Network()
        x = net.input(*rng.choice([(1, 8, 8, 4), (4, 4), (4,), ()]))
        usual = [1, 2, 3, 4, 8, (1, 1), (2, 3), x, [x, x]]
        arguments = [rng.choice(usual if rng.random() < 0.7 else odd) for _ in range(rng.randint(0, 4))]
        try:
            result = getattr(net, rng.choice(layers))(*[x][: rng.random() < 0.85], *arguments)
            found = predictor.predict(net.graph(result, precision=rng.choice(("float32", "int8"))), partial=True)
        except LathostError:
            continue
        assert 0 < found.latency_ms < float("inf") and found.memory(64).peak_bytes >= 0
        predictor.hints(found)
        built += 1
    assert built > 50


def test_memory_follows_the_lifetimes_and_leaves_out_what_is_fused():
    memory = known_predictor().predict(block()).memory()
    narrow, wide = 100 * 8 * 4, 100 * 136 * 4
    assert memory.live_bytes == (narrow + wide, narrow + 2 * wide, 2 * narrow + wide, 3 * narrow)
    assert (memory.peak_kernel, memory.peak_bytes) == (1, narrow + 2 * wide)
    assert memory.weight_bytes == 4 * (9 * 136 + 10 * 136 + 137 * 8)


def test_weights_count_as_stored_and_equal_layers_count_twice(tmp_path):
    net = Network()
    x = net.dense(net.dense(net.input(1, 64), 64), 64)
    for precision, size in (("float32", 4), ("float16", 2)):
        graph = net.graph(x, precision=precision)
        for model in (graph, save(graph, tmp_path / f"{precision}.tflite")):
            assert known_predictor().predict(model).memory().weight_bytes == 2 * 65 * 64 * size


def test_weights_that_an_unrolled_network_shares_count_once(corpus):
    for name in ("kws_unrolled_lstm_int8", "captcha_ocr_while_dynrange", "blazeface_full_range_sparse_f16"):
        path, predictor = corpus / "models" / "hard" / f"{name}.tflite", known_predictor()
        alone, together = predictor.predict(path, partial=True), predictor.predict_many([path], partial=True)[0]
        assert 0.5 < alone.memory().weight_bytes / path.stat().st_size < 1 and alone.memory() == together.memory()


def test_what_is_placed_on_chip_fits_at_every_kernel_and_nothing_more_would():
    found = known_predictor().predict(architecture("efficientnet-b0"))
    for capacity in (0, 100_000, 1 << 20, found.memory().peak_bytes):
        placed, used = found.memory(capacity).activations, np.zeros(len(found.kernels))
        for each in placed:
            used[each.first : each.last + 1] += each.bytes * each.on_chip
        spilled = [each for each in placed if not each.on_chip]
        assert used.max() <= capacity and bool(spilled) == (capacity < found.memory().peak_bytes)
        assert all(used[each.first : each.last + 1].max() + each.bytes > capacity for each in spilled)


def test_a_hint_names_the_step_and_following_it_gives_the_promised_time():
    net, predictor = Network(), known_predictor()
    x = net.depthwise(net.conv(net.input(1, 30, 30, 64), 136, 3))
    found = predictor.predict(net.graph(net.dense(net.mean(x), 10)))
    (hint,) = predictor.hints(found)
    assert (str(hint), hint.kernels) == ("136 channels cost the same as 144; 128 would save 11.1%", (0, 1, 2))
    assert predictor.predict(hint.follow(found.graph)).latency_ms == pytest.approx(found.latency_ms - hint.saving_ms)


def test_no_hint_is_given_for_a_width_that_is_tidy_fixed_or_far_from_a_step():
    net, predictor = Network(), known_predictor()
    x = net.input(1, 10, 10, 136)
    tied_to_input = net.graph(net.conv(net.add(x, net.conv(x, 136)), 16))
    net = Network()
    joined = net.graph(net.conv(net.concat([net.conv(net.input(1, 10, 10, 8), 136)] * 2), 16))
    for graph in (block(128), block(24), block(143), tied_to_input, joined):
        assert predictor.hints(predictor.predict(graph)) == []


def test_a_correction_for_one_layer_does_not_pass_for_a_step():
    predictor = known_predictor()
    model = predictor.kernels["CONV_2D/float32"]
    corrected = {**vars(model), "corrected_by": ("filters",), "corrections": {(143,): Correction((1,), (3.0,))}}
    predictor.kernels["CONV_2D/float32"] = type(model)(**corrected)
    assert predictor.hints(predictor.predict(block(143))) == []


@pytest.mark.parametrize("name", ["mobilenet-v3", "efficientnet-b0", "resnet-18", "vit-tiny"])
def test_any_free_width_can_be_changed_and_the_network_still_fits_together(name):
    graph = architecture(name, "int8")
    for width in free_widths(graph):
        graph = rewidened(graph, width, 2000 + width) if width > 1 else graph
    made = dict(graph.tensors())
    for op, inputs, _, _ in graph.nodes:
        assert [t.shape for t in reshaped(op, op.inputs).outputs] == [t.shape for t in op.outputs]
        assert all(made[value].shape == tensor.shape for value, tensor in zip(inputs, op.inputs) if value in made)


def test_hints_on_an_onnx_model_are_about_its_channels_and_not_its_images_width():
    onnx_models = pytest.importorskip("onnx_models")
    text = """m (float[1, 16, 20, 36] x) => (float[1, 16, 20, 36] y) {
        a = Conv (x, widening)
        b = Sigmoid (a)
        c = Mul (b, scales)
        d = Mul (c, a)
        y = Conv (d, narrowing)
    }"""
    model = onnx_models.onnx_of(text, widening=(136, 16, 1, 1), scales=(136, 1, 1), narrowing=(16, 136, 1, 1))
    predictor = known_predictor(target=Target(runtime="onnxruntime", model_format="onnx", channel_block=8))
    predictor.kernels["REORDER/float32"] = predictor.kernels["RELU/float32"]
    found = predictor.predict(model)
    (hint,) = predictor.hints(found)
    assert (hint.channels, hint.better, list(free_widths(found.graph))) == (136, 128, [136])
    followed = predictor.predict(hint.follow(found.graph))
    assert found.latency_ms - followed.latency_ms == pytest.approx(hint.saving_ms)
    shapes = {tensor.shape for node in followed.graph.nodes for tensor in node.op.outputs}
    assert shapes == {(1, 20, 36, 16), (1, 20, 36, 128), (1, 128, 20, 36)}


def test_real_models_with_their_widths_changed_still_run(corpus):
    graphs = []
    for path in sorted((corpus / "models" / "everyday").glob("*.tflite")):
        graph = read_model(path)
        for width in sorted(free_widths(graph)):
            graph = rewidened(graph, width, width - 1) if width > 2 else graph
        graphs.append((path.name, graph))
    with open_device("local") as device:
        results = device.run(RuntimeOptions(), [graph_job(graph, "tflite", max_runs=2) for _, graph in graphs])
    assert [(name, result.error) for (name, _), result in zip(graphs, results) if result.error] == []
