"""A user's weights never reach the device in a sweep, and the pairing code never reaches a log."""

import os
import subprocess
import sys

import numpy as np
import pytest
from agents import ROOT
from known import known_predictor
from onnx_models import onnx_of
from trained import model_file

from host.measuring.alone import alone
from predictor import Network, Target, read_model
from predictor.graph import Constant, Tensor
from tests.files import lower, write_model

RUN = 12  # this many bytes of random weights do not occur by chance


def sent(graph, model_format):
    pieces = (piece for node in graph.nodes for piece in write_model(alone(node.op), model_format))
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))


def stored_values(graph):
    for tensor in (tensor for node in graph.nodes for tensor in node.op.inputs if tensor and tensor.constant):
        source = tensor.constant.origin.inputs[0] if tensor.constant.origin else tensor
        if source.constant.data is not None and (source.dtype != "int32" or source.quantization):
            yield bytes(source.constant.data)[:RUN]


@pytest.mark.parametrize("precision", ["float32", "float16", "dynamic", "int8"])
def test_no_tflite_weight_is_in_the_kernels_that_are_cut_out(precision):
    net = Network()
    x = net.depthwise(net.conv(net.input(1, 8, 8, 3), 16, 3))
    x = net.apply("MUL", x, Tensor((16,), "float32", Constant(low=0.5, high=1.0)))
    graph = read_model(model_file(net.graph(net.dense(net.mean(x), 16), precision=precision)))
    secrets, leaving = [each for each in stored_values(graph) if len(set(each)) > 2], sent(graph, "tflite")
    assert len(secrets) >= 3 and [each for each in secrets if each in leaving] == []


def test_no_onnx_weight_is_in_them_even_for_an_operator_that_lathost_does_not_know():
    random = np.random.default_rng(0)
    weights = {name: random.random(shape, np.float32) for name, shape in (("w", (8, 3, 3, 3)), ("b", 8), ("c", 6))}
    text = "m (float[1, 3, 8, 8] x) => (float[1, 8, 6, 6] y) { a = Conv (x, w, b) y = Mean (a, c) }"
    leaving = sent(lower(read_model(onnx_of(text, **weights)), Target(model_format="onnx")), "onnx")
    assert [name for name, values in weights.items() if values.tobytes()[:RUN] in leaving] == []


def test_a_sparse_tensor_keeps_only_its_pattern(corpus):
    found = known_predictor().predict(corpus / "models/hard/blazeface_full_range_sparse_f16.tflite", partial=True)
    secrets, leaving = [each for each in stored_values(found.graph) if len(set(each)) > 8], sent(found.graph, "tflite")
    assert len(secrets) > 50 and sum(each in leaving for each in secrets) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_pairing_code_is_shown_on_a_terminal_only(tmp_path, is_terminal):
    command = [sys.executable, "-m", "device_agent", "--state", tmp_path, "--bind", "127.0.0.1", "--port", "0"]
    code = subprocess.check_output([*command, "--show-code"], cwd=ROOT, text=True).strip()
    reading, writing = os.openpty() if is_terminal else os.pipe()
    with subprocess.Popen(command, cwd=ROOT, stdout=writing) as agent, open(reading) as output:
        os.close(writing)
        said = output.readline() + output.readline()
        agent.terminate()
    assert (code in said, "--show-code" in said) == (is_terminal, not is_terminal)
