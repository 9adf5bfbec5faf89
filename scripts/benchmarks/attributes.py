"""Shows which ONNX attributes and spellings change a time, and that lathost prices only those that do not.

Each model is timed in turn with the form that a sweep writes for it. One that the reader takes for that form has to
be within 15% of it; one that it leaves unmeasured may take any time. It needs the onnx package and ONNX Runtime.
"""

from __future__ import annotations

import argparse
import re

import numpy as np
import onnx

from host.backends import backend_of
from host.devices import open_device
from host.measuring.comparing import compare_in_turns
from host.measuring.targets import target_of
from predictor import Graph, Target, read_model
from predictor.lowering import lowering_for
from predictor.operators import family
from predictor.precision import PRECISIONS
from protocol import Job, RuntimeOptions
from scripts.benchmarks.common.tables import Table, percent

TOLERANCE = 0.15
# The constants that a body may name. A tuple is the shape of random weights.
CONSTANTS = {
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 1.5]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "margins": np.int64([0, 0, 2, 2, 0, 0, 2, 2]),
    "sequence": np.int64([2048, 1, 64]),
    "rows": np.int64([2048, 64]),
    **{"last": np.int64(3), "inner": np.int64([3]), "few": np.int64([5]), "unit": np.float32(1), "two": np.float32(2)},
    **{"pointwise": (32, 32, 1, 1), "filters": (32, 32, 3, 3), "bias": (64,), "matrix": (64, 64)},
    **{"gates": (1, 256, 64), "three_gates": (1, 192, 64), "peepholes": (1, 192)},
}
NEAREST = 'Resize <mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">'
LINEAR, POOL = 'Resize <mode = "linear"', "<kernel_shape = [3, 3], strides = [2, 2]"
SEQUENCE = "s = Reshape (x, sequence) y ="
ROWS = "s = Reshape (x, rows) y ="

# The swept form, and then the others. x is an image of 32 channels; p is the same after a convolution.
GROUPS = [
    *(
        (
            f"y = {NEAREST} ({image}, , {scales})",
            f'y = Resize <mode = "nearest"> ({image}, , {scales})',
            f'y = Resize <nearest_mode = "floor"> ({image}, , {scales})',
            f'y = Resize <coordinate_transformation_mode = "asymmetric"> ({image}, , {scales})',
            f'y = Resize <coordinate_transformation_mode = "align_corners"> ({image}, , {scales})',
        )
        for image in "xp"
        for scales in ("twice", "uneven")
    ),
    *(
        (
            f"y = {LINEAR}> ({image}, , twice)",
            f'y = {LINEAR}, coordinate_transformation_mode = "pytorch_half_pixel"> ({image}, , twice)',
            f"y = {LINEAR}, cubic_coeff_a = -0.5> ({image}, , twice)",
            f'y = Resize <mode = "cubic"> ({image}, , twice)',
        )
        for image in "xp"
    ),
    (f"y = {LINEAR}> (x, , half)", f"y = {LINEAR}, antialias = 1> (x, , half)"),
    *(
        group
        for image in "xp"
        for group in (
            (
                f"y = MaxPool {POOL}, pads = [0, 0, 1, 1]> ({image})",
                f"y = MaxPool {POOL}, ceil_mode = 1> ({image})",
                f"y = MaxPool {POOL}, dilations = [2, 2], pads = [1, 1, 2, 2]> ({image})",
                f"y, at = MaxPool {POOL}, ceil_mode = 1> ({image})",
            ),
            (
                f"y = AveragePool {POOL}, pads = [0, 0, 1, 1]> ({image})",
                f"y = AveragePool {POOL}, ceil_mode = 1> ({image})",
                f"y = AveragePool {POOL}, count_include_pad = 1, pads = [0, 0, 1, 1]> ({image})",
                f"y = AveragePool {POOL}, count_include_pad = 1, ceil_mode = 1> ({image})",
            ),
        )
    ),
    (
        "y = ConvTranspose <strides = [2, 2]> (x, filters)",
        "y = ConvTranspose <strides = [2, 2], dilations = [2, 2]> (x, filters)",
    ),
    (
        'y = Pad <mode = "reflect"> (x, margins)',
        'y = Pad <mode = "edge"> (x, margins)',
        'y = Pad <mode = "wrap"> (x, margins)',
    ),
    ("y = DepthToSpace <blocksize = 2> (x)", 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)'),
    (
        "t = Transpose <perm = [0, 3, 2, 1]> (x) s = Softmax (t) y = Transpose <perm = [0, 3, 2, 1]> (s)",
        "y = Softmax <axis = 1> (x)",
    ),
    ("y = CumSum (x, last)", "y = CumSum <reverse = 1> (x, last)", "y = CumSum <exclusive = 1> (x, last)"),
    ("y = ArgMax <axis = 3> (x)", "y = ArgMax <axis = 3, select_last_index = 1> (x)"),
    ("y, at = TopK (x, few)", "y, at = TopK <largest = 0> (x, few)", "y, at = TopK <sorted = 0> (x, few)"),
    ("y = Elu (x)", "y = Selu (x)", "y = Celu (x)"),
    ("s = Softplus (x) t = Tanh (s) y = Mul (x, t)", "y = Mish (x)"),
    ("y = Div (unit, x)", "y = Reciprocal (x)"),
    ("s = Add (x, p) y = Add (s, x)", "y = Sum (x, p, x)"),
    ("s = Abs (x) y = ReduceSum (s, inner)", "y = ReduceL1 (x, inner)"),
    ("s = Pow (x, two) y = ReduceSum (s, inner)", "y = ReduceSumSquare (x, inner)", "y = ReduceL2 (x, inner)"),
    ("y = LRN <size = 5> (x)", "y = LRN <size = 5, beta = 0.5> (x)"),
    (f"{ROWS} Gemm <transB = 1> (s, matrix, bias)", f"{ROWS} Gemm <alpha = 0.5, beta = 2.0> (s, matrix, bias)"),
    (
        f"{SEQUENCE} LSTM <hidden_size = 64> (s, gates, gates)",
        f'{SEQUENCE} LSTM <hidden_size = 64, direction = "reverse"> (s, gates, gates)',
        f"{SEQUENCE} LSTM <hidden_size = 64, clip = 3.0> (s, gates, gates)",
        f'{SEQUENCE} LSTM <hidden_size = 64, activations = ["HardSigmoid", "Relu", "Relu"]> (s, gates, gates)',
        f"{SEQUENCE} LSTM <hidden_size = 64> (s, gates, gates, , , , , peepholes)",
    ),
    (
        f"{SEQUENCE} GRU <hidden_size = 64, linear_before_reset = 1> (s, three_gates, three_gates)",
        f"{SEQUENCE} GRU <hidden_size = 64> (s, three_gates, three_gates)",
    ),
]


def model_of(body: str) -> bytes:
    first = "p = Conv (x, pointwise)" if re.search(r"\bp\b", body) else ""
    second = ", int64[?, ?, ?, ?] at" if ", at" in body else ""
    kind = "int64" if "ArgMax" in body else "float"
    text = f"m (float[1, 32, 64, 64] x) => ({kind}[] y{second}) {{ {first} {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {text}')
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    read = {name for node in model.graph.node for name in node.input}
    for name in read & CONSTANTS.keys():
        given = CONSTANTS[name]
        values = np.random.default_rng(0).random(given, np.float32) / 8 if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model.SerializeToString()


def is_priced(graph: Graph, target: Target) -> bool:
    """Whether a sweep times all of its kernels' families, in either layout."""
    swept = {each.name.replace("PLANAR_", "") for each in backend_of(target).families(PRECISIONS)}
    kernels = lowering_for(target, ())(graph).nodes
    return all(family(node.op).replace("PLANAR_", "") in swept for node in kernels)


def spellings(_: argparse.Namespace) -> Table:
    details = Table(("Spelling", "lathost", "Change"), labels=2)
    priced, unmeasured = {}, {}
    with open_device() as device:
        options = device.resolve(RuntimeOptions("onnxruntime"))
        target = target_of(device, options)
        for usual, *others in GROUPS:
            details.add(usual, "swept")
            for body in others:
                jobs = (Job(0, (model_of(each),), warmup_runs=2) for each in (usual, body))
                change = compare_in_turns(device, options, *jobs).share
                changes = priced if is_priced(read_model(model_of(body)), target) else unmeasured
                changes[body] = change
                details.add(f"  {body}", "priced" if body in priced else "unmeasured", f"{change:+.0%}")
    details.show("Each spelling, below the form that a sweep writes")

    table = Table(("Spellings", "Count", "Against the swept form", "Target"), measured_on=[target])
    largest = max(map(abs, priced.values()))
    table.add("Priced as the swept form", len(priced), f"within {percent(largest)}", f"within {percent(TOLERANCE)}")
    table.add("Left unmeasured", len(unmeasured), f"up to {1 + max(unmeasured.values()):.0f} times as long")
    for body, change in priced.items():
        table.require(abs(change) <= TOLERANCE, f"`{body}` within {TOLERANCE:.0%} of the swept form")
    return table


PARTS = {"spellings": spellings}
