"""The chains that a sweep of an ONNX runtime tests for fusion.

Every graph of a probe has the same changes of layout at its edges, so that they cancel out of the saving.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from host.measuring.jobs import idle_graph
from host.sweeping.probes import Probe
from host.workspace.trials import PROBE, Trial
from predictor import Target
from predictor.builder import Network, Value, factors, operation
from predictor.graph import NO_ID, Graph, Node, constant, graph_of
from predictor.lowering.runtimes import spelled
from predictor.operators import label
from predictor.precision import convert

_CHANNELS = 16  # whole blocks on any processor


class Scale(NamedTuple):
    side: int
    copies: int


# ONNX Runtime runs some fused activations as a second pass inside one kernel, which saves only the kernel's launch.
# That shows on many small copies. A runtime that compiles each kernel is too slow to load those, and saves the pass.
_LAUNCHES, _PASSES = Scale(3, 12), Scale(56, 1)

# Each takes the value before it, and the chain's first input.
Step = Callable[[Network, Value, Value], Value]


def _by(operator: str, number: float) -> Step:
    return lambda net, x, _: net.apply(operator, x, constant(number, "float32"))


def _plain(operator: str) -> Step:
    return lambda net, x, _: net.apply(operator, x)


def _activation(name: str) -> Step:
    return lambda net, x, _: net.activate(x, name)


def _mean(net: Network, x: Value) -> Value:
    return net.mean(x, (-1,), keep_dims=True)


def _standardized(net: Network, x: Value, _: Value) -> Value:
    centred = net.apply("SUB", x, _mean(net, x))
    variance = net.apply("ADD", _mean(net, net.apply("SQUARE", centred)), constant(1e-5, "float32"))
    return net.apply("DIV", centred, net.apply("SQRT", variance))


STEPS: dict[str, Step] = {
    "conv": lambda net, x, _: net.conv(x, _CHANNELS),
    "depthwise": lambda net, x, _: net.depthwise(x, 3),
    "valid conv": lambda net, x, _: net.conv(x, _CHANNELS, 2, 2, padding="valid"),
    "valid depthwise": lambda net, x, _: net.depthwise(x, 3, padding="valid"),
    "dense": lambda net, x, _: net.dense(x, _CHANNELS),
    "max pool": lambda net, x, _: net.max_pool(x, 2, 1, "valid"),
    "average pool": lambda net, x, _: net.average_pool(x, 2, 1, "valid"),
    "pad": lambda net, x, _: net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)),
    "batch norm": lambda net, x, _: net.apply("BATCH_NORM", x, factors(x.channels), axis=len(x.shape) - 1),
    "shift": lambda net, x, _: net.apply("ADD", x, factors(x.channels)),
    "scale": lambda net, x, _: net.apply("MUL", x, factors(x.channels)),
    "skip": lambda net, x, first: net.add(x, first),
    "gate": lambda net, x, first: net.mul(first, x),
    "add": lambda net, x, _: net.add(x, net.input(*x.shape)),
    "mul": lambda net, x, _: net.mul(x, net.input(*x.shape)),
    "sub": lambda net, x, _: net.apply("SUB", x, net.input(*x.shape)),
    "concat": lambda net, x, _: net.concat([x, net.input(*x.shape)]),
    "standardize": _standardized,
    "add scalar": _by("ADD", 3),
    "mul scalar": _by("MUL", 0.5),
    "div scalar": _by("DIV", 6),
    "add one": _by("ADD", 1),
    "div root": _by("DIV", 2**0.5),
    **{name: _plain(name.upper()) for name in ("erf", "hard_sigmoid", "swish")},
    **{
        name: _activation(name)
        for name in ("relu", "relu6", "hard_swish", "sigmoid", "tanh", "leaky_relu", "prelu", "gelu")
    },
}
# Operators as exporters spell them.
_SPELLINGS = {
    ("add scalar", "relu6", "gate", "div scalar"): "HARD_SWISH",
    ("sigmoid", "gate"): "SWISH",
    ("div root", "erf", "add one", "gate", "mul scalar"): "GELU",
    ("standardize", "scale", "shift"): "LAYER_NORM",
}
_CONVOLUTIONS = ("conv", "depthwise")
_CLAMPS = ("relu", "relu6")
_BOTH = ("float32", "int8")

# Those that decide most first, since a short sweep may not reach the end.
PROBES = [
    Probe(("conv", "skip"), precisions=_BOTH),
    Probe(("conv", "skip", "relu")),
    *(Probe(steps) for steps in _SPELLINGS),
    *(Probe(pair) for pair in itertools.product(_CONVOLUTIONS, ("hard_swish", "sigmoid", "hard_sigmoid", "swish"))),
    *(Probe(pair) for pair in itertools.product(_CONVOLUTIONS, ("leaky_relu", "prelu", "relu", "batch norm"))),
    *(Probe(("dense", after)) for after in ("relu", "sigmoid", "tanh", "gelu", "add")),
    *(Probe(pair) for pair in itertools.product(("add", "mul", "batch norm"), ("relu",))),
    *(Probe(("conv", after)) for after in ("relu6", "tanh", "gelu", "shift", "scale")),
    Probe(("depthwise", "skip")),
    *(Probe(("conv", "batch norm", *rest)) for rest in (("relu",), ("skip",), ("skip", "relu"))),
    *(Probe(("pad", after), 1) for after in ("valid conv", "valid depthwise")),
    *(Probe(pair) for pair in (("scale", "shift"), ("mul scalar", "add scalar"), ("mul", "add"), ("shift", "relu"))),
    *(Probe(pair) for pair in (("add scalar", "relu6"), ("sub", "mul scalar"), ("add", "sigmoid"), ("mul", "tanh"))),
    *(Probe(pair) for pair in itertools.product(("max pool", "average pool", "concat"), ("relu",))),
    *(Probe(("depthwise", after)) for after in ("relu6", "shift", "scale")),
    *(Probe(("dense", after)) for after in ("relu6", "leaky_relu", "swish")),
    *(Probe(("conv", "skip", after)) for after in ("relu6", "sigmoid")),
]


def onnx_probe_trials(target: Target, precisions: Collection[str]) -> Iterator[Trial]:
    """Each holds the chain, all of it but the last step, the last step, none of it, and a call that does nothing."""
    scale = _LAUNCHES if target.runtime == "onnxruntime" else _PASSES
    for probe in PROBES:
        for precision in probe.precisions:
            if precision in precisions:
                source, nodes, _ = chain_of(probe, precision, scale.side)
                parts = [_copies(part, scale.copies) for part in (nodes, nodes[:-1], nodes[-1:])]
                rest = [_copies(ended((), nodes[-1]), scale.copies, False)] if scale.copies > 1 else []
                yield Trial(PROBE, source, (*parts, *rest, idle_graph()))


def chain_of(probe: Probe, precision: str, side: int = _LAUNCHES.side) -> tuple[str, tuple[Node, ...], int]:
    """The rule that it tests, its nodes, and how many of them only lead up to the chain."""
    net = Network()
    on_rows = probe.steps[0] in ("dense", "standardize")
    first = net.input(side * side, _CHANNELS) if on_rows else net.input(1, side, side, _CHANNELS)
    # A sum is only fused if its other operand is in the runtime's own layout, as it is inside a network.
    first = net.conv(net.input(1, side, side, 1), _CHANNELS) if "skip" in probe.steps else first
    x, before = first, len(net.nodes)
    steps = tuple(map(str, probe.steps))  # all are names here
    for step in steps:
        x = STEPS[step](net, x, first)
    nodes = convert(graph_of(*net.nodes), precision).nodes
    pattern = spelled(_SPELLINGS[steps]) if steps in _SPELLINGS else [label(n.op) for n in nodes[before:]]
    return json.dumps([pattern, probe.keeps, probe.form]), nodes, before


def ended(nodes: Sequence[Node], last: Node) -> tuple[Node, ...]:
    """With an operator after `last` that nothing absorbs."""
    end = Node(operation("SIN", last.op.outputs), last.outputs, (last.outputs[0] + 1,))
    return (*nodes, end)


def _copies(nodes: Sequence[Node], count: int, with_end: bool = True) -> Graph:
    if count > 1 and with_end:
        nodes = ended(nodes, nodes[-1])
    span = max(value for node in nodes for value in (*node.inputs, *node.outputs)) + 1

    def shifted(values: tuple[int, ...], copy: int) -> tuple[int, ...]:
        return tuple(value if value == NO_ID else value + copy * span for value in values)

    return graph_of(*(Node(n.op, shifted(n.inputs, i), shifted(n.outputs, i)) for i in range(count) for n in nodes))
