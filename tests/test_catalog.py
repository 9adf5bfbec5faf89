from statistics import median

import pytest

from host.catalog import subject, terms_to_try
from host.catalog.draw import Draw
from host.devices import open_device
from host.networks.stacks import random_stack
from host.networks.zoo import architecture
from host.sweeping.sampler import work_of
from predictor import Network, read_model
from predictor.latency import parse_term
from predictor.operators import ONCE_ONLY, family, quantities
from predictor.precision import PRECISIONS
from predictor.stand_ins import stand_ins
from protocol import RuntimeOptions
from tests.files import families, graph_job


def small_samples(each, draw, count):
    while count:
        graphs = each.sample(draw)
        op = subject(graphs[0], each.name)
        if family(op) == each.name and work_of(graphs[0]) < 3e6:
            count -= 1
            yield graphs


def test_every_family_and_kind_of_network_runs_on_the_real_runtime():
    draw = Draw(11)
    named = [(each.name, graph) for each in families() for graphs in small_samples(each, draw, 3) for graph in graphs]
    stacks = ((name, random_stack(draw, name)) for name in PRECISIONS * 10)
    named += [(name, graph) for name, graph in stacks if work_of(graph) < 5e7]
    with open_device() as device:
        results = device.run(RuntimeOptions(), [graph_job(graph, "tflite", 0, 2) for _, graph in named])
    assert {name: result.error for (name, _), result in zip(named, results) if result.error} == {}


def test_terms_use_only_quantities_that_their_operator_has():
    draw = Draw(2)
    for each in families():
        known = quantities(subject(each.sample(draw)[0], each.name))
        assert {name for term in terms_to_try(each.name) for name, _ in parse_term(term)} <= set(known), each.name


def test_convolutions_come_in_the_shapes_that_real_networks_use():
    draw, conv = Draw(4), families(["float32"])[0]
    ops = [subject(conv.sample(draw)[0], conv.name) for _ in range(500)]
    images = [op.inputs[0].shape for op in ops]
    assert any(batch > 1 for batch, *_ in images)
    assert any(1 < height != width > 1 for _, height, width, _ in images)
    assert any(height == 1 < width for _, height, width, _ in images)
    for name in ("dilation", "groups", "stride", "window"):
        assert any(quantities(op)[name] > 1 for op in ops), name


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_typical_kernel_is_under_two_kilobytes_on_the_wire(precision):
    from protocol import frame
    from protocol.messages import Run

    draw, conv = Draw(4), families([precision])[0]
    jobs = [graph_job(conv.sample(draw)[0], "tflite") for _ in range(50)]
    assert median(len(frame(Run(RuntimeOptions(), (job,)))) for job in jobs) < 2000


@pytest.mark.parametrize(
    ("name", "published_millions"),
    [("mobilenet-v2", 300), ("mobilenet-v3", 219), ("efficientnet-b0", 390), ("resnet-18", 1814), ("resnet-50", 4089)],
)
def test_well_known_architectures_have_their_published_multiply_adds(name, published_millions):
    ops = [node.op for node in architecture(name).nodes if node.op.type.endswith(("CONV_2D", "CONNECTED"))]
    total = sum(op.inputs[1].size * quantities(op)["rows"] for op in ops)
    assert total / 1e6 == pytest.approx(published_millions, rel=0.02)


def test_the_catalog_covers_every_everyday_operator(corpus):
    graphs = map(read_model, (corpus / "models/everyday").iterdir())
    used = {family(node.op) for graph in graphs for node in graph.nodes if node.op.type not in ONCE_ONLY}
    swept = {each.name for each in families()}
    assert [name for name in used if swept.isdisjoint((name, *stand_ins(name)))] == []


def test_gathers_are_sampled_with_a_constant_table_and_with_constant_indices():
    draw, gather = Draw(4), next(each for each in families() if each.name == "GATHER/float32")
    ops = [subject(gather.sample(draw)[0], gather.name) for _ in range(40)]
    assert {tuple(tensor.constant is not None for tensor in op.inputs) for op in ops} == {(True, False), (False, True)}


def test_dynamic_layers_are_sampled_however_few_their_weights():
    name, draw = "DEPTHWISE_CONV_2D/dynamic", Draw(0)
    each = next(each for each in families() if each.name == name)
    ops = [subject(each.sample(draw)[0], name) for _ in range(100)]
    assert {family(op) for op in ops} == {name}
    assert sum(op.inputs[1].size < 500 for op in ops) > 10


@pytest.mark.parametrize(
    ("shape", "order", "scattered"),
    [
        ((1, 8, 4, 6), (0, 2, 3, 1), False),
        ((1, 8, 4, 6), (0, 2, 1, 3), False),
        ((1, 8, 1, 4, 6), (2, 0, 3, 4, 1), True),  # though only one axis longer than 1 moves
        ((2, 8, 4, 6), (2, 3, 0, 1), False),  # neighbours move as one
    ],
)
def test_a_transpose_is_scattered_where_onnx_runtime_takes_its_slow_loop(shape, order, scattered):
    net = Network()
    net.transpose(net.input(*shape), *order)
    assert quantities(net.nodes[-1].op)["scattered"] == scattered
