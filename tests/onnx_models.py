"""Small ONNX models for the tests, in the format's own text syntax."""

from pathlib import Path

import numpy as np
import pytest

from device_agent.values import join
from tests.files import write_model

onnx = pytest.importorskip("onnx")


def model_of(text, opset=17, **weights):
    """Each weight is given as an array, or as a shape to fill with floats."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "own": 1]> {text}')
    for name, given in weights.items():
        values = (
            np.random.default_rng(0).random(given, np.float32) / 4 if isinstance(given, tuple) else np.asarray(given)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def onnx_of(text, opset=17, **weights):
    return model_of(text, opset, **weights).SerializeToString()


def written(graph):
    return join(write_model(graph, "onnx"), Path())


def block():
    """A residual block with a squeeze-and-excite gate and a classifier, as PyTorch exports it without folding."""
    text = """
    block (float[batch, 3, 32, 32] x) => (float[batch, 10] y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem)
        b = BatchNormalization (a, c16, c16, c16, c16)
        c = Relu (b)
        d = Conv <pads = [1, 1, 1, 1], group = 16> (c, filters, c16)
        e = Add (d, three)
        f = Clip (e, zero, six)
        g = Mul (d, f)
        h = Div (g, six)
        i = GlobalAveragePool (h)
        j = Conv (i, mixing, c16)
        k = Sigmoid (j)
        l = Mul (h, k)
        m = Conv (l, mixing, c16)
        n = Add (m, c)
        o = Relu (n)
        p = GlobalAveragePool (o)
        q = Shape (p)
        r = Slice (q, first, second)
        s = Concat <axis = 0> (r, rest)
        t = Reshape (p, s)
        y = Gemm <transB = 1> (t, classes, c10)
    }"""
    numbers = {"three": np.float32(3), "zero": np.float32(0), "six": np.float32(6)}
    indices = {"first": [0], "second": [1], "rest": [-1]}
    shapes = {"stem": (16, 3, 3, 3), "filters": (16, 1, 3, 3), "mixing": (16, 16, 1, 1), "classes": (10, 16)}
    return model_of(text, c16=(16,), c10=(10,), **numbers, **indices, **shapes)


def operators(graph):
    return [node.op.type for node in graph.nodes]
