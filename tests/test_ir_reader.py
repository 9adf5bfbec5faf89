import json
import random
from math import prod

import pytest
from caps import capped

from predictor import ModelError, Predictor, Target, read_model
from predictor.operators import quantities


def node(type, shape, *inbounds, **options):
    attr = {"type": type, "output_shape": [shape], "attr": options}
    return {"attr": attr, "inbounds": list(inbounds)} if inbounds else {"attr": attr}


def sample():
    """With the format's habits: no order, weights that are not in it, a batch of -1 and wrong shapes."""
    image = [1, 8, 8, 16]
    return {
        "fc": node("MatMul", [-1, 10], "flat"),
        "input": node("Placeholder", [-1, 16, 16, 3]),
        "conv": node("Conv2D", image, "input", "conv/weights", strides=[2, 2], padding="SAME", kernel_shape=[3, 3]),
        "norm": node("FusedBatchNorm", image, "conv", "norm/variance"),
        "three": node("Const", [], constant=[3.0]),
        "shifted": node("Add", image, "norm", "three"),
        "ramp": node("Relu6", image, "shifted"),
        "sixth": node("Const", [], constant=[0.16667]),
        "gate": node("Mul", image, "ramp", "sixth"),
        "swish": node("Mul", image, "norm", "gate"),
        "filter": node("DepthwiseConv2dNative", image, "swish", padding="SAME", weight_shape=[5, 5, 16, 1]),
        "bias": node("BiasAdd", image, "filter"),
        "relu": node("Relu", [1, 16], "bias"),
        "mean": node("Mean", [1, 16], "relu", reduction_indices=[1, 2]),
        "flat": node("Reshape", [-1, 16], "mean"),
    }


def described(graph):
    return [(op.type, op.options.get("activation"), op.outputs[0].shape) for op, *_ in graph.nodes]


def test_a_graph_is_lowered_as_the_converter_would():
    assert described(read_model(json.dumps(sample()).encode())) == [
        ("CONV_2D", None, (1, 8, 8, 16)),
        ("HARD_SWISH", None, (1, 8, 8, 16)),
        ("DEPTHWISE_CONV_2D", "relu", (1, 8, 8, 16)),
        ("MEAN", None, (1, 16)),
        ("RESHAPE", None, (1, 16)),
        ("FULLY_CONNECTED", None, (1, 10)),
    ]


def test_a_shape_changes_every_layer():
    graph = read_model(json.dumps(sample()).encode(), {"": (2, 32, 20, 3)})
    assert (described(graph)[2][2], described(graph)[-1][2]) == ((2, 16, 10, 16), (2, 10))


def test_edges_that_only_their_source_lists_are_followed():
    nodes = sample()
    del nodes["mean"]["inbounds"]
    nodes["relu"]["outbounds"] = ["mean"]
    assert described(read_model(json.dumps(nodes).encode())) == described(read_model(json.dumps(sample()).encode()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(encoding):
    text = "\r\n" + json.dumps(sample(), indent=2).replace("\n", "\r\n")
    assert described(read_model(text.encode(encoding))) == described(read_model(json.dumps(sample()).encode()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"relu": node("Erfc", [1], "bias")}, "no rule for the operator Erfc"),
        ({"conv": node("Relu", [1], "fc")}, "cycle"),
        ({"input": node("Const", [1])}, "no input"),
        ({"version": 1}, "not a graph in nn-Meter's IR"),
    ],
)
def test_a_wrong_graph_names_its_cause(change, message):
    with pytest.raises(ModelError, match=message):
        read_model(json.dumps({**sample(), **change}).encode())


def test_the_published_samples_keep_every_weight_and_lose_every_norm(corpus):
    for name, kernels in (("alexnet_1356", 13), ("mobilenetv3small_0", 107)):
        path = corpus / "data" / "nnmeter-ir" / f"{name}.json"
        listed = [each["attr"]["attr"].get("weight_shape") for each in json.loads(path.read_text()).values()]
        graph = read_model(path)
        filters = [node.op.inputs[1].size for node in graph.nodes if node.op.type.endswith("CONV_2D")]
        assert sorted(filters) == sorted(prod(shape) for shape in listed if shape)
        assert len(graph.nodes) == kernels
        assert quantities(graph.nodes[-1].op)["out"] == 1000


def test_odd_values_give_only_model_errors_within_bounded_time_and_memory():
    chance, refused = random.Random(0), 0
    odd = [
        None,
        0,
        -1,
        3,
        2**70,
        1e400,
        1.5,
        "",
        "conv",
        "Split",
        "Pad",
        "Concat",
        [],
        [0],
        [[]],
        [[0, 0]],
        [2**40] * 4,
        {},
    ]

    def damage(value):
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value[key], dict | list) and value[key] and chance.random() < 0.85:
            damage(value[key])
        else:
            value[key] = chance.choice(odd)

    with capped(seconds=60):
        for _ in range(1200):
            nodes = json.loads(json.dumps(sample()))
            damage(nodes)
            try:
                Predictor(Target(), {}).predict(json.dumps(nodes).encode(), partial=True)
            except ModelError:
                refused += 1
        with pytest.raises(ModelError):
            read_model(b'{"a":' * 100_000)
    assert 300 < refused < 1200
