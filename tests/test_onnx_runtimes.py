import itertools
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx_models import block, onnx, onnx_of, operators, written

from device_agent import runtimes
from device_agent.runtimes import onnxruntime, openvino
from device_agent.timing import run_job
from host import cli
from host.catalog import subject
from host.catalog.draw import Draw
from host.devices import open_device
from host.fitting.samples import samples_of
from host.measuring.alone import alone
from host.models.inputs import file_job
from host.networks.stacks import random_stack
from host.sweeping.cut import graphs_of
from host.sweeping.sampler import work_of
from host.workspace.trials import CUT, KERNEL, Pace, Round, Trial
from host.writers import Unwritable
from predictor import Network, Predictor, Target, read_model
from predictor.target import stored_target
from protocol import Job, RuntimeOptions
from tests.files import families, graph_job, lower

pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")

RUNTIMES = ("onnxruntime", "openvino")
ORT = Target(runtime="onnxruntime", model_format="onnx", channel_block=8)


def optimised_nodes(model, folder):
    """Those of the graph that ONNX Runtime really runs."""
    library = onnxruntime._library()
    options = library.SessionOptions()
    options.optimized_model_filepath = str(folder / "saved.onnx")
    library.InferenceSession(model, options)
    return onnx.load(folder / "saved.onnx").graph.node


@pytest.fixture(scope="module")
def device():
    with open_device("local") as opened:
        yield opened


def smallest(graphs):
    return min(graphs, key=lambda graph: work_of(graph))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_agent_lists_only_what_starts(device, runtime):
    info = device.runtime(runtime)
    assert (info.format, info.accelerators[0].lower()) == ("onnx", "cpu")
    assert "cuda" not in info.accelerators or info.package == "onnxruntime-gpu"


def test_both_runtimes_give_the_models_own_outputs_with_its_weights_in_another_file(device, tmp_path):
    image = np.random.default_rng(0).random((2, 3, 32, 32), np.float32)
    from onnx.reference import ReferenceEvaluator

    expected = ReferenceEvaluator(block()).run(None, {"x": image})[0]
    onnx.save(block(), tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=64)
    for runtime in RUNTIMES:
        job = file_job(device, RuntimeOptions(runtime), tmp_path / "model.onnx", arrays={"x": image})
        job = replace(job, want_outputs=True)
        as_it_is = Job(1, ((tmp_path / "model.onnx").read_bytes(),))
        result, refused = device.run(RuntimeOptions(runtime), [job, as_it_is])
        assert result.error is None
        np.testing.assert_allclose(np.frombuffer(result.outputs["y"].data, "float32").reshape(2, 10), expected, 0.02)
        assert "weights in another file" in refused.error


@pytest.mark.parametrize(
    ("runtime", "settings", "message"),
    [
        ("onnxruntime", {"provider": "cuda"}, "cuda provider"),
        ("onnxruntime", {"provider": "tensorrt"}, "tensorrt provider"),
        ("onnxruntime", {"provider": "npu"}, "choose from cpu, cuda, tensorrt"),
        ("onnxruntime", {"device": "GPU"}, "no setting named device; it has: provider"),
        ("openvino", {"device": "AUTO"}, "no device named AUTO here; it has: CPU"),
        ("openvino", {"device": "HETERO:GPU,CPU"}, "no device named"),
    ],
)
def test_what_does_not_start_is_an_error_and_never_the_cpu(device, runtime, settings, message):
    if settings.get("provider") in device.runtime(runtime).accelerators:
        pytest.skip("this machine has that provider")
    (result,) = device.run(RuntimeOptions(runtime, settings=settings), [Job(0, (block().SerializeToString(),))])
    assert message in result.error and not result.samples_ns


def test_a_provider_that_is_listed_but_falls_back_is_an_error(monkeypatch):
    library = onnxruntime._library()
    if "CUDAExecutionProvider" in library.get_available_providers():
        pytest.skip("this build has that provider")
    monkeypatch.setattr(library, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.warns(UserWarning), pytest.raises(Exception, match=r"did not start|fallback to CPU"):
        onnxruntime.load(block().SerializeToString(), None, RuntimeOptions(settings={"provider": "cuda"}), {})


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_damaged_models_and_unknown_operators_are_explained(device, runtime):
    custom = onnx_of("m (float[4] x) => (float[4] y) { y = own.Magic (x) }")
    results = device.run(RuntimeOptions(runtime), [Job(0, (custom[:30],)), Job(1, (custom,))])
    assert "damaged" in results[0].error
    assert "Magic" in results[1].error and "does not have" in results[1].error


def test_neither_runtime_starts_its_telemetry(tmp_path):
    code = (
        "import os, sys; from device_agent.runtimes import onnxruntime, openvino; onnxruntime.probe({});"
        "openvino.probe({}); assert not any(m for n, m in sys.modules.items() if 'telemetry' in n or 'ovc' in n)"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []  # both keep an ID there once it runs


def test_a_plain_install_pulls_in_neither_runtime():
    required = (Path(__file__).parent.parent / "pyproject.toml").read_text().partition("[project.optional")[0]
    assert "onnx" not in required.partition("dependencies")[2] and "openvino" not in required


def test_every_family_runs_in_onnx_runtime_float16_included(device):
    draw, on_gpu = Draw(4), replace(ORT, settings={"provider": "cuda"})
    every = {each.name: each for target in (ORT, on_gpu) for each in families(target=target)}
    assert {"PLANAR_CONV_2D/float32", "CONV_2D/int8", "CONV_2D/float16", "LSTM/float32"} <= every.keys()
    graphs = [smallest(each.sample(draw)[0] for _ in range(4)) for each in every.values()]
    results = device.run(RuntimeOptions("onnxruntime"), [graph_job(graph, "onnx", 0, 2) for graph in graphs])
    assert {name: result.error for name, result in zip(every, results) if result.error} == {}


def test_what_onnx_cannot_express_is_unwritable():
    for name in ("WHILE/any", "TFLite_Detection_PostProcess/float32", "CONV_2D/int16", "READ_VARIABLE/float32"):
        with pytest.raises(Unwritable):
            written(next(each for each in families() if each.name == name).sample(Draw(0))[0])


def test_an_operator_with_no_rule_can_be_cut_out_and_timed(device):
    graph = read_model(onnx_of('m (float[2, 4] x) => (float[2, 2] y) { y = Einsum <equation = "ab,cb->ac"> (x, x) }'))
    job = replace(graph_job(alone(graph.nodes[0].op), "onnx"), want_outputs=True)
    (result,) = device.run(RuntimeOptions("onnxruntime"), [job])
    assert [array.shape for array in result.outputs.values()] == [(2, 2)]


def test_lowering_has_the_reorders_and_slow_convolutions_of_onnx_runtimes_own_graph(device, tmp_path):
    target, draw = replace(ORT, channel_block=device.runtime("onnxruntime").channel_block), Draw(11)
    if not target.channel_block:
        pytest.skip("this build keeps the file's layout")
    stacks = (random_stack(draw, "float32") for _ in range(60))
    graphs = [g for g in stacks if "CONV_2D" in operators(g) and work_of(g) < 3e8]
    agreeing = 0
    for model in [block().SerializeToString(), *map(written, graphs[:12])]:
        saved = Counter((node.op_type, "nchwc" in node.domain) for node in optimised_nodes(model, tmp_path))
        lowered = Counter(operators(lower(read_model(model), target)))
        slow = lowered["PLANAR_CONV_2D"] + lowered["PLANAR_DEPTHWISE_CONV_2D"]
        assert slow == saved["Conv", False] + saved["FusedConv", False]
        agreeing += lowered["REORDER"] == saved["ReorderInput", True] + saved["ReorderOutput", True]
    assert agreeing >= 11


@pytest.mark.parametrize("number", [0, 1, 2])
@pytest.mark.parametrize("step", ["Add(a, k)", "Add(k, a)", "Sub(a, k)", "Sub(k, a)", "Mul(k, a)", "Div(a, k)"])
def test_arithmetic_that_changes_nothing_is_dropped_where_onnx_runtime_drops_it(tmp_path, step, number):
    text = f"g (float[4, 64] x) => (float[4, 64] y) {{ a = Sin(x) b = {step} y = Cos(b) }}"
    model = onnx_of(text, k=np.float32([number]))
    assert len(lower(read_model(model), ORT).nodes) == len(optimised_nodes(model, tmp_path))


@pytest.mark.parametrize("operator, options", [("GELU", {}), ("GELU", {"approximate": True}), ("SWISH", {})])
def test_an_activation_that_is_timed_alone_is_one_kernel_as_it_is_inside_a_model(tmp_path, operator, options):
    net = Network()
    model = written(net.graph(net.apply(operator, net.input(4, 64), **options)))
    assert len(optimised_nodes(model, tmp_path)) == 1


def test_the_call_and_the_reorders_at_the_edges_are_taken_off_a_kernel():
    def true_ns(graph):
        kernels = lower(graph, ORT).nodes
        work = sum(
            op.outputs[0].size * (1 if op.type == "REORDER" else 5) for op, *_ in kernels if op.outputs[0].size > 2000
        )
        return (
            3000 + 400 * len(graph.inputs) + 900 * len(graph.outputs) * (kernels[0].op.type == "FULLY_CONNECTED") + work
        )

    def timed(name, graphs):
        return Trial(KERNEL, name, graphs, [Round(tuple(map(true_ns, graphs)), 1, False, 0)])

    draw, net = Draw(0), Network()
    edges = [each for each in families(["float32"], ORT) if each.entry.operator in ("CALL", "REORDER")]
    trials = [timed(each.name, each.sample(draw)) for each in edges for _ in range(60)]
    conv = net.graph(net.conv(net.input(1, 40, 40, 32), 16))
    assert operators(lower(conv, ORT)) == ["REORDER", "CONV_2D", "REORDER"]
    samples = samples_of([*trials, timed("CONV_2D/float32", (conv,))], Pace(1, 2), Predictor(ORT, {}))
    (sample,) = samples["CONV_2D/float32"]
    assert sample.measured_ms > 0.2
    assert sample.ms == pytest.approx(5 * subject(conv, "CONV_2D/float32").outputs[0].size / 1e6, rel=0.03)


def test_a_pool_that_is_cut_from_a_model_is_timed_in_the_layout_that_it_had_there():
    net, target = Network(), replace(ORT, runtime="openvino", channel_block=0)
    model = net.graph(net.average_pool(net.conv(net.input(1, 40, 40, 32), 16), 2))
    (pool,) = (node.op for node in lower(model, target).nodes if "POOL" in node.op.type)
    graphs = graphs_of(pool, target)
    trial = Trial(CUT, "AVERAGE_POOL_2D/float32", graphs, [Round((9000, 5000)[: len(graphs)], 1, False, 0)])
    assert samples_of([trial], Pace.at(1), Predictor(target, {})).keys() == {"AVERAGE_POOL_2D/float32"}


def test_small_samples_in_64_bits_start_no_family_in_32():
    (family,) = (each for each in families(target=ORT) if each.name == "SLICE/int64")
    drawn = itertools.islice(family.samples(Draw(0)), 60)
    trials = [Trial(KERNEL, family.name, graphs, [Round((9000,), 1, False, 0)]) for graphs in drawn]
    assert "SLICE/int32" in {each.family for trial in trials for each in unpriced(trial.graphs[0])}
    assert samples_of(trials, Pace.at(1), Predictor(ORT, {})).keys() == {"SLICE/int64"}


def unpriced(graph):
    return Predictor(ORT, {}).predict(graph, partial=True).kernels


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_dilated_pool_stays_in_the_layout_of_the_convolution_before_it(tmp_path, pool):
    text = f"""m (float[1, 16, 20, 20] x) => (float[1, 16, 18, 18] y) {{
        made = Conv (x, w)
        y = {pool} <kernel_shape = [2, 2], dilations = [2, 2]> (made)
    }}"""
    model = onnx_of(text, opset=19, w=np.ones((16, 16, 1, 1), np.float32))
    found = operators(lower(read_model(model), ORT))
    assert found == ["REORDER", "CONV_2D", pool, "REORDER"]
    if onnxruntime._channel_block():
        assert [node.op_type for node in optimised_nodes(model, tmp_path)][-2:] == [pool, "ReorderOutput"]


def test_openvino_compiles_a_model_that_comes_again_only_once(monkeypatch):
    compiled, compile_model = [], openvino.OpenvinoModel._compile
    monkeypatch.setattr(openvino, "_kept", {})
    monkeypatch.setattr(openvino, "_MOST_KEPT", 2)
    monkeypatch.setattr(openvino.OpenvinoModel, "_compile", lambda *given: compiled.append(compile_model(*given)))

    def compilations(channels, comes_again=True, threads=1):
        net, before = Network(), len(compiled)
        job = replace(graph_job(net.graph(net.conv(net.input(1, 8, 8, 4), channels)), "onnx"), comes_again=comes_again)
        assert run_job(job, runtimes.find("openvino"), RuntimeOptions("openvino", threads), {}, Path()).samples_ns
        return len(compiled) - before

    assert [compilations(channels) for channels in (4, 4, 8, 4, 12, 4, 8)] == [1, 0, 1, 0, 1, 0, 1]
    assert compilations(8, comes_again=False) == compilations(8, threads=2) == 1


def test_an_unknown_runtime_keeps_the_files_layout_unless_it_says_otherwise():
    net, unknown = Network(), Target(runtime="vendor", model_format="onnx")
    graph = net.graph(net.conv(net.input(1, 40, 40, 32), 16))
    kept, moved = (operators(lower(graph, replace(unknown, channels_last=said))) for said in (False, True))
    assert (kept, moved) == (["CONV_2D"], ["REORDER", "CONV_2D", "REORDER"])


def test_a_target_stored_before_runtimes_stated_their_layout_keeps_the_one_it_was_swept_with():
    facts = {"runtime": "vendor", "model_format": "onnx", "cores": []}
    assert stored_target(facts).channels_last and not stored_target({**facts, "channels_last": False}).channels_last


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_short_sweep_predicts_extends_and_validates(at_any_pace, tmp_path, capsys, runtime):
    """How near the prediction comes depends on the clock, so test_recorded_accuracy.py bounds that."""
    output, model = tmp_path / "predictor.json", tmp_path / "model.onnx"
    onnx.save(block(), model)
    common = ["-o", str(output), "--workspace", str(tmp_path / "workspace")]
    assert cli.run(["sweep", "--runtime", runtime, "--precision", "float32", "--budget", "12s", *common]) == 0
    assert cli.run(["sweep", *common, "--for", str(model)]) == 0
    predictor = Predictor.load(output)
    assert predictor.target.runtime == runtime and predictor.kernels["CONV_2D/float32"].samples >= 4
    capsys.readouterr()
    assert cli.run(["validate", str(output), str(model), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["models"]
    assert row["predicted_ms"] == pytest.approx(predictor.predict(model).latency_ms, rel=1e-3)
    assert row["measured_ms"] > 0
