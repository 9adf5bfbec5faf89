"""The sweep and the fit for runtimes that compile slowly, on simulated accelerators."""

import dataclasses
import random

import numpy as np
import pytest

from host.catalog.draw import Draw
from host.networks.probes import side_by_side
from host.networks.stacks import random_stack
from host.scoring.latency import score
from host.sweeping.extension import sweep_for
from host.sweeping.sweep import sweep
from host.system.errors import UserError
from host.workspace import open_database
from host.workspace.trials import KERNEL, PACK
from predictor import Network, Predictor, read_model
from predictor.context import waits_ms
from predictor.fusion import FUSED
from protocol import RuntimeOptions, piece_bytes
from tests.accelerator import CHIPS, SimulatedAccelerator, latency_ms
from tests.files import graph_job
from tests.simulated import SimulatedDevice, bench_of


@pytest.fixture
def workspace(tmp_path):
    random.seed(0)
    with open_database(tmp_path) as connection:
        yield connection


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """Ten minutes of one precision: the script has the full sweep."""
    random.seed(0)
    device = SimulatedAccelerator(lacks={"MIRROR_PAD"})
    device.is_local = True  # the host then waits for each result, so that every run makes the same choices
    with open_database(tmp_path_factory.mktemp("gpu")) as connection:
        bench = bench_of(device, connection)
        predictor = Predictor.from_json(sweep(bench, 600, ["float32"], seed=0).to_json())
        yield predictor, bench, device.seconds


def test_a_slow_compiler_is_swept_in_packs_within_its_budget_and_predicted(gpu):
    predictor, bench, seconds = gpu
    assert seconds <= 600 and bench.series.counts(PACK) and not bench.series.counts(KERNEL)
    draw = Draw(12345)
    unseen = [random_stack(draw, "float32") for _ in range(60)]
    pairs = [(latency_ms(CHIPS["gpu"], graph), predictor.predict(graph).latency_ms) for graph in unseen]
    assert score(pairs).hits >= 0.75


def test_the_launch_cost_and_the_fusions_are_found(gpu):
    predictor, _, _ = gpu
    assert predictor.context.launch_ms == pytest.approx(CHIPS["gpu"].launch_us / 1e3, rel=0.1)
    fused = {tuple(name.split("/")[0] for name in rule.pattern) for rule in predictor.fusions if rule.verdict == FUSED}
    assert {("CONV_2D", "RELU"), ("CONV_2D", "ADD"), ("CONV_2D", "ADD", "RELU"), ("PAD", "CONV_2D")} <= fused
    assert not {("CONV_2D", "LOGISTIC"), ("DEPTHWISE_CONV_2D", "CONV_2D")} & fused


def test_an_operator_that_the_compiler_lacks_is_never_predicted_and_spares_its_pack(gpu):
    predictor, _, _ = gpu
    assert "MIRROR_PAD/float32" not in predictor.kernels
    assert {"GELU/float32", "ARG_MAX/float32", "SLICE/float32"} <= predictor.kernels.keys()  # of like share


def test_for_spends_one_compile_on_each_kernel_and_starts_with_the_unmeasured(gpu, workspace):
    predictor, _, _ = gpu
    net = Network()
    x = net.input(1, 96, 96, 32)
    for channels in range(40, 140, 4):
        x = net.conv(x, channels, 3)
    graph = net.graph(net.apply("SIN", x))
    lacking = dataclasses.replace(predictor, kernels={n: m for n, m in predictor.kernels.items() if n != "SIN/float32"})
    extended = sweep_for(bench_of(SimulatedAccelerator(), workspace), lacking, [graph], 120).predictor
    assert len(extended.kernels["CONV_2D/float32"].corrections) >= 8
    assert extended.predict(graph).latency_ms == pytest.approx(latency_ms(CHIPS["gpu"], graph), rel=0.15)


def test_too_short_a_budget_is_refused_at_once(workspace):
    device = SimulatedAccelerator()
    with pytest.raises(UserError, match="at least --budget 226s"):
        sweep(bench_of(device, workspace), 60)
    assert device.compiles == 2


def test_a_second_sweep_adds_to_the_first(gpu):
    predictor, bench, _ = gpu
    before = sum(bench.series.counts(PACK).values()) + predictor.evidence["networks"]["count"]
    again = sweep(bench, 40, ["float32"])
    assert again.evidence["packs"] + again.evidence["networks"]["count"] > before


def test_an_npu_that_compiles_only_integer_models_is_recognised(workspace):
    class IntegerOnly(SimulatedAccelerator):
        def run_job(self, job):
            self.load_s = 5.0 if any(getattr(piece, "dtype", "") == "int8" for piece in job.model) else 0.001
            return super().run_job(job)

    bench = bench_of(IntegerOnly("npu"), workspace)
    with pytest.raises(UserError, match="takes 5 s to load"):
        sweep(
            dataclasses.replace(bench, options=RuntimeOptions(cores=(0,), settings={"delegate": "npu"})), 20, ["int8"]
        )


def test_a_device_that_loads_quickly_gets_no_packs(workspace):
    bench = bench_of(SimulatedDevice(load_s=0.03), workspace)
    assert sweep(bench, 5, ["float32"]).context.launch_ms == 0
    assert not bench.series.counts(PACK)


def test_graphs_side_by_side_stay_apart():
    graphs = [random_stack(Draw(seed), precision) for seed, precision in enumerate(("int8", "float32", "int8"))]
    pieces = graph_job(side_by_side(graphs), "tflite").model
    again = read_model(b"".join(p if isinstance(p, bytes) else bytes(piece_bytes(p)) for p in pieces))
    assert [node.op.outputs[0].shape for node in again.nodes] == [
        n.op.outputs[0].shape for g in graphs for n in g.nodes
    ]
    assert len(again.inputs) == sum(len(graph.inputs) for graph in graphs)


@pytest.mark.parametrize("seed", range(5))
def test_waits_agree_with_a_queue_stepped_through(seed):
    rng = np.random.default_rng(seed)
    bounds = np.cumsum([0, *rng.integers(1, 30, 20)])
    ms, launches = rng.lognormal(-5, 1.5, bounds[-1]), 0.01 * (rng.random(bounds[-1]) > 0.1)
    waits = waits_ms(ms, launches, bounds)
    for start, end in zip(bounds, bounds[1:]):
        queued = finished = 0.0
        for took, launch in zip(ms[start:end], launches[start:end]):
            queued += launch
            finished = max(finished, queued) + took
        assert (ms + waits)[start:end].sum() == pytest.approx(finished)
