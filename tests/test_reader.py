import random

import pytest
from caps import capped

from host.catalog import subject
from host.catalog.draw import Draw
from host.networks.stacks import random_stack
from predictor import LathostError, ModelError, Network, Predictor, read_model
from predictor.graph import UNKNOWN, Node, Operation, Tensor, constant, graph_of
from predictor.operators import family, quantities
from predictor.precision import PRECISIONS
from predictor.resolve import with_computed_shapes
from protocol import piece_bytes
from tests.files import families, write_model


def file_of(graph):
    pieces = write_model(graph, "tflite")
    return b"".join(piece if isinstance(piece, bytes) else bytes(piece_bytes(piece)) for piece in pieces)


def described(graph):
    """A file cannot tell one scale for each of one channel from one for all."""
    found = [(family(node.op), quantities(node.op)) for node in graph.nodes]
    return [(name, {**each, "per_channel": False} if each["channels"] == 1 else each) for name, each in found]


def with_input_shape(graph, shape):
    (port,) = graph.inputs
    return graph._replace(inputs=(port._replace(tensor=port.tensor._replace(shape=shape)),))


def small_network():
    net = Network()
    return net.graph(net.dense(net.mean(net.conv(net.input(1, 16, 16, 3), 8, 3, 2, "relu")), 5))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_written_network_reads_back_as_the_same_kernels(precision):
    draw = Draw(3)
    graphs = (random_stack(draw, precision) for _ in range(12))
    small = [graph for graph in graphs if sum(quantities(node.op)["weight_bytes"] for node in graph.nodes) < 4e6]
    assert small
    for graph in small:
        assert described(read_model(file_of(graph))) == described(graph)


def test_every_family_keeps_its_quantities_through_a_file():
    draw = Draw(5)
    for each in families():
        graph = min((each.sample(draw)[0] for _ in range(4)), key=lambda g: quantities(subject(g, each.name))["bytes"])
        if each.entry.operator != "WHILE":
            assert described(read_model(file_of(graph))) == described(graph), each.name


def test_a_shape_propagates_through_the_graph():
    graph = read_model(file_of(small_network()), {"input0": (2, 33, 20, 3)})
    assert [node.op.outputs[0].shape for node in graph.nodes] == [(2, 17, 10, 8), (2, 8), (2, 5)]


def test_an_unknown_batch_is_one_and_any_other_unknown_is_named():
    batched = read_model(file_of(with_input_shape(small_network(), (UNKNOWN, 16, 16, 3))))
    assert batched.inputs[0].tensor.shape == (1, 16, 16, 3)
    with pytest.raises(ModelError, match=r"unknown dimensions: input input0 \(1x\?x16x3\)"):
        read_model(file_of(with_input_shape(small_network(), (1, UNKNOWN, 16, 3))))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"image": (1, 8, 8, 3)}, "no input named image"),
        ({"input0": (8, 8, 3)}, "does not fit"),
        ({"input0": (1, 8, 8, 4)}, "take 3 channels, not 4"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(shapes, message):
    with pytest.raises(ModelError, match=message):
        read_model(file_of(small_network()), shapes)


def test_arithmetic_on_shapes_is_folded_away():
    net = Network()
    x = net.input(1, 6, 4)
    size = net.apply("REDUCE_PROD", net.apply("SHAPE", x, dtype="int32"), constant([0]), keep_dims=True)
    flat = net.place(Operation("RESHAPE", (x.tensor, size.tensor), (Tensor((24,)),), {}), (x.id, size.id))
    graph = read_model(file_of(net.graph(flat)), {"": (3, 5, 4)})
    assert [(node.op.type, node.op.outputs[0].shape) for node in graph.nodes] == [("RESHAPE", (60,))]


def loop(limit_is_input):
    def state(net):
        return net.input(dtype="int32"), net.input(dtype="int32"), net.input(1, 8)

    test, body, net = Network(), Network(), Network()
    cond = test.graph(test.apply("LESS", *state(test)[:2], dtype="bool"))
    counter, limit, x = state(body)
    step = body.graph(body.apply("ADD", counter, constant(1)), limit, body.dense(x, 8))
    x, limit = net.input(1, 8), net.input(dtype="int32")
    operands = constant(0), limit.tensor if limit_is_input else constant(7), x.tensor
    op = Operation("WHILE", operands, (limit.tensor, limit.tensor, x.tensor), {"cond": cond, "body": step})
    return file_of(graph_of(Node(op, (-1, limit.id if limit_is_input else -1, x.id), (10, 11, 12))))


def test_a_counted_loop_is_unrolled_and_its_weights_count_once():
    graph = read_model(loop(limit_is_input=False))
    assert [node.op.type for node in graph.nodes] == ["FULLY_CONNECTED"] * 7 + ["WHILE"]
    assert graph.repeated_weight_bytes == 6 * (64 + 8) * 4


def test_a_loop_that_depends_on_the_input_is_refused_with_the_reason():
    with pytest.raises(ModelError, match="goes round depends on the input's values"):
        read_model(loop(limit_is_input=True))


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"<html>Not found</html>", "not a model")])
def test_a_mislabelled_file_is_named(tmp_path, content, message):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(ModelError, match=f"model.tflite: it.* {message}"):
        read_model(tmp_path / "model.tflite")


def test_a_file_cut_anywhere_in_its_tables_or_weights_is_refused():
    data = file_of(small_network())
    for length in range(8, len(data) - 128, 7):
        with pytest.raises(ModelError, match="damaged or incomplete"):
            read_model(data[:length])


def test_damaged_files_give_a_prediction_or_a_clear_error(swept):
    predictor, chance, draw = Predictor.load(swept / "predictor.json"), random.Random(1), Draw(1)
    graphs = [small_network(), *(each.sample(draw)[0] for each in families(["int8"])[::3])]
    seeds = [data for data in (loop(False), *map(file_of, graphs)) if len(data) < 20_000]
    refused = 0
    with capped():
        for _ in range(4000):
            data = bytearray(chance.choice(seeds))
            for _ in range(chance.choice((1, 1, 2, 6))):
                data[chance.randrange(min(len(data), 900))] = chance.choice((0, 1, 2, 127, 255, chance.randrange(256)))
            try:
                assert 0 < predictor.predict(bytes(data), partial=True).latency_ms < float("inf")
            except LathostError:
                refused += 1
    assert 400 < refused < 3600


def test_shapes_of_real_models_are_those_that_the_runtime_computes(corpus):
    from ai_edge_litert.interpreter import Interpreter

    for path in sorted((corpus / "models/everyday").iterdir()):
        graph, interpreter = read_model(path), Interpreter(str(path))
        interpreter.allocate_tensors()
        interpreter.invoke()
        shapes = {value: tensor.shape for value, tensor in graph.tensors()}
        expected = [tuple(output["shape"]) for output in interpreter.get_output_details()]
        assert [shapes[value] for value in graph.outputs] == expected, path.name


def test_a_signature_picks_its_entry_point(corpus):
    path = corpus / "models/hard/lyra_quantizer_multi_signature.tflite"
    assert "ARG_MIN" in {node.op.type for node in read_model(path, signature="encode").nodes}
    assert "ARG_MIN" not in {node.op.type for node in read_model(path, signature="decode").nodes}
    with pytest.raises(ModelError, match="Its signatures are: decode, encode"):
        read_model(path, signature="other")


def test_one_computed_shape_marks_every_kernel_of_the_model():
    plain = read_model(file_of(small_network()))
    marked = read_model(file_of(with_computed_shapes(small_network())))
    assert [quantities(node.op)["computed_shapes"] for node in plain.nodes] == [False] * 3
    assert [quantities(node.op)["computed_shapes"] for node in marked.nodes] == [True] * 4
