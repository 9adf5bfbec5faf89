"""The runtimes are the judges of the shapes that lathost works out."""

from pathlib import Path

import numpy as np
import pytest
from onnx_models import onnx
from test_catalog import small_samples

from device_agent.values import join
from host.catalog.draw import Draw
from predictor import Network, Predictor, read_model
from predictor.graph import Node, Operation, graph_of
from tests.files import families, write_model

pytest.importorskip("onnxruntime")

from scripts.benchmarks.helpers import node_shapes, node_tests

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.random(shape, np.float32) / 8


def whole(*shape, dtype=np.int32):
    return np.ones(shape, dtype)


TOKENS, CACHE, SCALE = floats(1, 40, 64), floats(1, 2, 9, 16), np.float32(0.01)
WEIGHTS, EMBEDDINGS = whole(64, 192, dtype=np.int8), (floats(50, 64), floats(50, 64), floats(2, 64))
# ONNX Runtime's own operators, which the standard has no tests for: operands, the number of outputs, and attributes.
CONTRIBUTED = {
    "Attention": ((TOKENS, floats(64, 192), floats(192), None, floats(2, 1, 4, 9, 16)), 2, {"num_heads": 4}),
    "MultiHeadAttention": ((TOKENS, TOKENS, TOKENS, None, None, None, *[floats(1, 4, 9, 16)] * 2), 3, {"num_heads": 4}),
    "GroupQueryAttention": (
        (floats(1, 1, 128), None, None, CACHE, CACHE, np.int32([9]), np.int32(10), floats(64, 8), floats(64, 8)),
        3,
        {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1},
    ),
    "QAttention": ((whole(1, 40, 64, dtype=np.uint8), WEIGHTS, floats(192), SCALE, SCALE), 1, {"num_heads": 4}),
    "RotaryEmbedding": ((TOKENS, whole(1, 40, dtype=np.int64), floats(64, 8), floats(64, 8)), 1, {}),
    "SkipLayerNormalization": ((TOKENS, TOKENS, floats(64), floats(64), floats(64)), 1, {}),
    "SkipSimplifiedLayerNormalization": ((TOKENS, TOKENS, floats(64)), 1, {}),
    "EmbedLayerNormalization": ((whole(1, 40), whole(1, 40), *EMBEDDINGS, floats(64), floats(64)), 2, {}),
    "BiasGelu": ((TOKENS, floats(64)), 1, {}),
    "FastGelu": ((TOKENS,), 1, {}),
    "FusedMatMul": ((TOKENS, floats(1, 30, 64)), 1, {"transB": 1, "alpha": 0.5}),
    "DynamicQuantizeMatMul": ((TOKENS, WEIGHTS, SCALE), 1, {}),
    "MatMulNBits": ((TOKENS, whole(48, 2, 16, dtype=np.uint8), floats(48, 2)), 1, {"K": 64, "N": 48, "block_size": 32}),
}


def contributed_case(operator):
    operands, count, attributes = CONTRIBUTED[operator]
    names = ["" if each is None else f"x{index}" for index, each in enumerate(operands)]
    inputs = {name: np.asarray(each) for name, each in zip(names, operands) if name}
    node = onnx.helper.make_node(operator, names, [f"y{i}" for i in range(count)], domain="com.microsoft", **attributes)
    types = {name: onnx.helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in inputs.items()}
    declared = [onnx.helper.make_tensor_value_info(name, types[name], each.shape) for name, each in inputs.items()]
    graph = onnx.helper.make_graph([node], "m", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    return node_tests.Case(operator, onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), inputs)


@pytest.mark.parametrize("operator", CONTRIBUTED)
def test_onnx_runtimes_own_operators_are_read_with_its_shapes_and_priced(swept_onnx, operator):
    case = contributed_case(operator)
    assert node_shapes.verdict(case, node_tests.results_of(case.model, case.inputs)) == (node_shapes.AGREES, "")
    model = node_tests.with_constants(case, {"x0"}).SerializeToString()
    assert Predictor.load(swept_onnx / "predictor.json").predict(model).latency_ms > 0


def test_no_node_test_of_the_onnx_standard_is_read_with_other_shapes_and_few_are_refused():
    verdicts = {case.name: node_shapes.verdict(case, results) for case, results in node_tests.runnable_cases()}
    assert {name: detail for name, (found, detail) in verdicts.items() if found == node_shapes.DIFFERS} == {}
    assert sum(found == node_shapes.AGREES for found, _ in verdicts.values()) > 0.9 * len(verdicts) > 900


def test_litert_gives_each_builtin_the_shapes_that_its_row_does():
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    draw, by_operator = Draw(5), {each.entry.operator: each for each in reversed(families())}
    for operator in sorted(by_operator.keys() - {"WHERE", "UNIQUE", "WHILE"}):  # their sizes go by their values
        (graph, *_), *_ = small_samples(by_operator[operator], draw, 1)
        model = interpreter(model_content=join(write_model(graph, "tflite"), Path()))
        model.allocate_tensors()
        for port in model.get_input_details():
            model.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]) + (port["dtype"] == np.float32))
        model.invoke()
        tensors = dict(graph.tensors())
        theirs = [tuple(port["shape"]) for port in model.get_output_details()]
        assert theirs == [tensors[value].shape for value in graph.outputs], operator


def test_a_composite_is_read_as_the_operators_that_define_it():
    inner = Network()
    body = inner.graph(inner.normalize(inner.input(1, 8, 16)))
    options = {"name": "odml.layer_norm", "decomposition": body, "composite_attributes": (0, 0, 1, 0, 0, 36, 1)}
    native = {"code": 206, "table": "StableHLOCompositeOptions"}
    tensors = (body.inputs[0].tensor,)
    composite = graph_of(Node(Operation("STABLEHLO_COMPOSITE", tensors, tensors, options, native), (0,), (1,)))
    read = read_model(join(write_model(composite, "tflite"), Path()))
    assert [repr(node.op) for node in read.nodes] == [repr(node.op) for node in body.nodes]
