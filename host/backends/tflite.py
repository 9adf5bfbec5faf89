"""LiteRT, tflite-runtime, and any other runtime that loads .tflite files."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from host.backends.record import Backend
from host.catalog import PRECISION_SHARES, Family, entries
from host.catalog.draw import Draw
from host.networks.probes import ProbeSize, probes_of
from host.networks.stacks import random_stack
from host.writers import tflite_file
from predictor import Graph, Network, Target
from predictor.graph import NO_ID, Node, Operation, graph_of
from predictor.operators import is_onnx_only, precision, row_of
from predictor.operators.windows import AFTER_PRODUCT
from predictor.precision import convert
from protocol import Array, Fill

_MAIN = ("float32", "int8")
_EVERY = (*_MAIN, "uint8")
_CLAMPS = "relu, relu6"
_LINEAR = "conv, depthwise, dense"
PROBES = [
    *probes_of(f"{_LINEAR}, add", _CLAMPS, precisions=_EVERY),
    *probes_of("pad", "wide conv, depthwise, max pool", keeps=1, precisions=_EVERY),
    *probes_of("conv, add", "relu", form="shared"),
    *probes_of("pad", "wide conv", keeps=1, form="shared"),
    *probes_of("sigmoid", "gate", form="gated", precisions=_EVERY),
    *probes_of("add scalar", "mul scalar", precisions=("int8",)),
    *probes_of("mul scalar", "add scalar", precisions=_MAIN),
    *probes_of("conv, depthwise, add", "relu6", form="option", precisions=_MAIN),
    *probes_of("conv", "add, hard_swish, sigmoid, prelu, leaky_relu", precisions=_MAIN),
    *probes_of(_LINEAR, "shift, scale"),
    *probes_of("mul, sub, shift, scale, add scalar, max pool, average pool, transpose conv, concat", _CLAMPS),
    *probes_of("depthwise", "add, hard_swish, sigmoid, prelu, leaky_relu, conv"),
    *probes_of("dense", "add, tanh, sigmoid"),
    *probes_of("scale", "shift"),
    *probes_of("pad", "average pool", keeps=1),
    *probes_of("pad channels", "conv, add", keeps=1),
    *probes_of("relu", "conv", keeps=1),
    *probes_of("conv", "add, shift", "relu"),
    *probes_of("conv", "scale", "shift"),
    *probes_of("conv", "scale", "shift", "relu"),
]
# Every operator takes microseconds, and the tensors stay within a second-level cache.
_PROBE_SIZE = ProbeSize(side=32, integer_side=48, channels=32, few_channels=8)
_NETWORK_SHARES = {**PRECISION_SHARES, "float16": 0.04}
_AFTER_PRODUCT_SHARE = 0.5  # of the dynamic-range depthwise kernels
_PRODUCT_DEPTH = 16


class TfliteFamily(Family):
    def sample(self, draw: Draw) -> tuple[Graph, ...]:
        graphs = super().sample(draw)
        if self.name == "DEPTHWISE_CONV_2D/dynamic" and draw.chance(_AFTER_PRODUCT_SHARE):
            return _after_a_product(graphs[0].nodes[-1].op)
        return graphs


def _after_a_product(op: Operation) -> tuple[Graph, Graph]:
    """The two graphs whose difference in time is that of this layer, after a dynamic-range 1x1 convolution."""
    net, (*space, channels) = Network(), op.inputs[0].shape
    made = net.conv(net.input(*space, _PRODUCT_DEPTH), channels)
    before = convert(net.graph(made), "dynamic", frozenset({"CONV_2D"}))
    (read,) = before.outputs
    layer = Node(op, (read, *[NO_ID] * (len(op.inputs) - 1)), (read + 1,))
    return graph_of(*before.nodes, layer), before


def _in_place(alone: Graph) -> tuple[Graph, ...]:
    op = alone.nodes[0].op
    return _after_a_product(op) if AFTER_PRODUCT in op.options else (alone,)


def tflite_backend(target: Target) -> Backend:
    return Backend(
        target=target,
        write=tflite_file.write,
        families=_families,
        network_shares=lambda precisions: {name: _NETWORK_SHARES[name] for name in precisions},
        network=random_stack,
        probes=PROBES,
        probe_size=_PROBE_SIZE,
        in_place=_in_place,
        inputs=_inputs,
        may_mind_computed_shapes=True,
    )


def _families(precisions: Collection[str]) -> list[Family]:
    """Models that only have narrower weights compute in float32."""
    wanted = {*precisions, *(["float32"] if {"float16", "dynamic", "int4"} & {*precisions} else [])}
    own = (entry for entry in entries().values() if not is_onnx_only(entry.operator))
    every = (TfliteFamily(entry, name) for entry in own for name in entry.precisions)
    return [family for family in every if not family.types or wanted.intersection(family.types)]


def _inputs(graph: Graph) -> dict[str, Array]:
    """The agent's own floats are positive, but its quantised values span their whole type."""
    inputs, first = {}, graph.nodes[0].op
    if len(graph.nodes) == 1 and precision(first) == "dynamic":  # a plain kernel's clamp branches on each value's sign
        return {name: Array(t.dtype, t.shape, Fill(t.size, t.dtype, -1, 1)) for name, _, t in graph.inputs}
    for name, _, tensor in graph.inputs if row_of(first).needs_positive else ():
        if tensor.quantization:
            top = int(np.iinfo(tensor.dtype).max)
            values = Fill(tensor.size, tensor.dtype, min(tensor.quantization.zero_point + 1, top), top)
            inputs[name] = Array(tensor.dtype, tensor.shape, values)
    return inputs
