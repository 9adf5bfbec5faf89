"""Fusion probes: chains of operators that are timed together and apart."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from host.networks.fixed import idle_graph
from predictor import Graph, Network, Value
from predictor.building import factors, operation, weights
from predictor.graph import NO_ID, Node, Port, constant, graph_of
from predictor.lowering.optimizer import spelled
from predictor.operators import label
from predictor.precision import convert


class ProbeSize(NamedTuple):
    """A saving is visible when no operator of the chain takes much longer than the rest."""

    side: int
    integer_side: int  # integer kernels are quicker, so they get a larger image
    channels: int
    few_channels: int  # what goes into a layer that multiplies each of them by every filter
    copies: int = 1  # side by side in one model, where a fusion saves no more than starting a kernel


class Chain(Network):
    """A probe under construction."""

    start: Value  # what its first step reads

    def __init__(self, size: ProbeSize) -> None:
        super().__init__()
        self.size = size


Step = Callable[[Chain, Value], Value]


@dataclass(frozen=True)
class Probe:
    steps: tuple[str | Step, ...]  # each a name in STEPS, or a step of its own
    keeps: int = 0
    form: str = "chain"
    precisions: tuple[str, ...] = ("float32",)
    spells: str = ""  # the operator that exporters spell with these steps, if the probe is about recognising that


def probes_of(*choices: str, **options: Any) -> list[Probe]:
    """Each argument lists, between commas, what one step may be. There is a probe for every combination."""
    return [Probe(steps, **options) for steps in itertools.product(*(each.split(", ") for each in choices))]


def _transpose_conv(net: Chain, x: Value) -> Value:
    filters = net.size.few_channels
    out = constant((1, 2 * x.shape[1], 2 * x.shape[2], filters))
    kernel = weights(filters, 2, 2, x.channels)
    return net.apply("TRANSPOSE_CONV", out, kernel, x, weights(filters), stride=(2, 2), padding="same")


def _standardized(net: Chain, x: Value) -> Value:
    centred = net.apply("SUB", x, net.mean(x, (-1,), keep_dims=True))
    variance = net.mean(net.apply("SQUARE", centred), (-1,), keep_dims=True)
    return net.apply("DIV", centred, net.apply("SQRT", net.apply("ADD", variance, constant(1e-5, "float32"))))


def _activation(name: str) -> Step:
    return lambda net, x: net.activate(x, name)


def _plain(operator: str) -> Step:
    return lambda net, x: net.apply(operator, x)


def _with_tensor(operator: str) -> Step:
    return lambda net, x: net.apply(operator, x, net.input(*x.shape))


def _with_number(operator: str, number: float) -> Step:
    return lambda net, x: net.apply(operator, x, constant(number, "float32"))


_ACTIVATIONS = ("relu", "relu6", "hard_swish", "sigmoid", "tanh", "leaky_relu", "prelu", "gelu")
STEPS: dict[str, Step] = {
    "conv": lambda net, x: net.conv(x, net.size.channels),
    "wide conv": lambda net, x: net.conv(x, net.size.few_channels, 2, 2, padding="valid"),
    "depthwise": lambda net, x: net.depthwise(x, 3, padding="valid"),
    "padded depthwise": lambda net, x: net.depthwise(x, 3),
    "dense": lambda net, x: net.dense(x, net.size.channels),
    "matmul": lambda net, x: net.matmul(x, net.input(*x.shape[:2], x.channels, 2)),
    "transpose conv": _transpose_conv,
    "max pool": lambda net, x: net.max_pool(x, 2, 1, "valid"),
    "average pool": lambda net, x: net.average_pool(x, 2, 1, "valid"),
    "pad": lambda net, x: net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)),
    "pad channels": lambda net, x: net.pad(x, (0, 0), (0, 0), (0, 0), (0, 8)),
    "batch norm": lambda net, x: net.apply("BATCH_NORM", x, factors(x.channels), axis=len(x.shape) - 1),
    "standardize": _standardized,
    "shift": lambda net, x: net.apply("ADD", x, factors(x.channels)),
    "scale": lambda net, x: net.apply("MUL", x, factors(x.channels)),
    "skip": lambda net, x: net.add(x, net.start),
    "gate": lambda net, x: net.mul(net.start, x),
    "concat": lambda net, x: net.concat([x, net.input(*x.shape)]),
    # These are the numbers in hard-swish and GELU, by which a runtime recognises them.
    "add scalar": _with_number("ADD", 3),
    "div scalar": _with_number("DIV", 6),
    "mul scalar": _with_number("MUL", 0.5),
    "add one": _with_number("ADD", 1),
    "div root": _with_number("DIV", 2**0.5),
    **{name: _with_tensor(name.upper()) for name in ("add", "mul", "sub")},
    **{name: _plain(name.upper()) for name in ("erf", "hard_sigmoid", "swish")},
    **{name: _activation(name) for name in _ACTIVATIONS},
}


def chain_of(probe: Probe, precision: str, size: ProbeSize) -> tuple[str, tuple[Node, ...]]:
    """The rule that the probe tests, as a trial's source, and its nodes."""
    net, first = Chain(size), probe.steps[0]
    side = size.side if precision == "float32" else size.integer_side
    channels = size.few_channels if first in ("conv", "dense", "transpose conv") else size.channels
    if "skip" in probe.steps:  # the sum is only fused if it gets this in the runtime's own layout, as in a network
        x = net.conv(net.input(1, side, side, 1), size.channels)
    elif first in ("dense", "standardize"):
        x = net.input(side * side, channels)
    else:
        x = net.input(1, side, side, channels)
    net.start, leading_up = x, len(net.nodes)
    for step in probe.steps:
        x = (STEPS[step] if isinstance(step, str) else step)(net, x)
    nodes = convert(graph_of(*net.nodes), precision).nodes
    pattern = spelled(probe.spells) if probe.spells else [label(node.op) for node in nodes[leading_up:]]
    return json.dumps([pattern, probe.keeps, probe.form]), nodes


def probe_graphs(probe: Probe, precision: str, size: ProbeSize) -> tuple[str, tuple[Graph, ...]]:
    """The rule, and its graphs: the chain, all but its last step, that step, none of it, and an idle call.

    They all have the same changes of layout at their edges, which so cancel out of the saving.
    """
    source, together = chain_of(probe, precision, size)
    head, tail = together[:-1], together[-1:]
    if probe.form == "shared":  # apart, the second reader is timed with the step that would remain
        second = reader_of(together[0], together[-1].outputs[0] + 1, "NEG")
        together = (*together, second)
        head, tail = ((*head, second), tail) if probe.keeps == 0 else (head, (*tail, second))
    elif probe.form == "option":
        op = head[0].op
        together = (head[0]._replace(op=op.replace(options={**op.options, "activation": probe.steps[1]})),)
    if size.copies == 1:  # then the idle call also stands for none of the chain
        return source, (graph_of(*together), graph_of(*head), graph_of(*tail), idle_graph())
    ended = [(*part, reader_of(part[-1], part[-1].outputs[0] + 1)) for part in (together, head, tail)]
    parts = (graph_of(*part) for part in (*ended, ended[0][-1:]))
    return source, (*(side_by_side([part] * size.copies) for part in parts), idle_graph())


def reader_of(node: Node, output: int, operator: str = "SIN") -> Node:
    """An operator that nothing absorbs, on the node's result."""
    return Node(operation(operator, node.op.outputs), node.outputs, (output,))


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One model that runs them all. Each keeps inputs of its own, so that no compiler merges or drops any."""
    nodes: list[Node] = []
    ports: list[Port] = []
    outputs: list[int] = []
    first = 0
    for graph in graphs:
        ids = {value: first + index for index, (value, _) in enumerate(graph.tensors())} | {NO_ID: NO_ID}
        nodes += [Node(op, tuple(ids[i] for i in ins), tuple(ids[i] for i in outs)) for op, ins, outs, _ in graph.nodes]
        ports += [Port(f"input{ids[port.id]}", ids[port.id], port.tensor) for port in graph.inputs]
        outputs += [ids[value] for value in graph.outputs]
        first = max(ids.values()) + 1
    return Graph(tuple(nodes), tuple(ports), tuple(outputs))
