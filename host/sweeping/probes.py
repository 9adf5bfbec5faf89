"""The chains of operators that a sweep tests for fusion."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from host.measuring.jobs import idle_graph
from host.system.plugins import plugged_in
from host.workspace.trials import PROBE, Trial
from predictor.builder import Network, Value, factors, operation, weights
from predictor.graph import Graph, Node, constant, graph_of
from predictor.operators import label
from predictor.precision import convert

Step = Callable[[Network, Value], Value]

# A saving is visible when every operator takes microseconds and none much longer than the rest: so few channels go
# into a convolution, and the tensors stay within a second-level cache.
_CHANNELS = 32
_THIN = 8


def _transpose_conv(net: Network, x: Value) -> Value:
    out = constant((1, 2 * x.shape[1], 2 * x.shape[2], _THIN))
    return net.apply(
        "TRANSPOSE_CONV", out, weights(_THIN, 2, 2, x.channels), x, weights(_THIN), stride=(2, 2), padding="same"
    )


def _activation(name: str) -> Step:
    return lambda net, x: net.activate(x, name)


def _with_tensor(operator: str) -> Step:
    return lambda net, x: net.apply(operator, x, net.input(*x.shape))


STEPS: dict[str, Step] = {
    "conv": lambda net, x: net.conv(x, _CHANNELS),
    "wide conv": lambda net, x: net.conv(x, _THIN, (2, 2), 2, padding="valid"),
    "depthwise": lambda net, x: net.depthwise(x, 3, padding="valid"),
    "dense": lambda net, x: net.dense(x, _CHANNELS),
    "transpose conv": _transpose_conv,
    "max pool": lambda net, x: net.max_pool(x, 2, 1, "valid"),
    "average pool": lambda net, x: net.average_pool(x, 2, 1, "valid"),
    "pad": lambda net, x: net.pad(x, (0, 0), (1, 1), (1, 1), (0, 0)),
    "pad channels": lambda net, x: net.pad(x, (0, 0), (0, 0), (0, 0), (0, 8)),
    "shift": lambda net, x: net.apply("ADD", x, factors(x.channels)),
    "scale": lambda net, x: net.apply("MUL", x, factors(x.channels)),
    "add scalar": lambda net, x: net.apply("ADD", x, factors()),
    "mul scalar": lambda net, x: net.apply("MUL", x, factors()),
    "gate": lambda net, x: net.mul(Value(*net.ports[0][1:]), x),
    "concat": lambda net, x: net.concat([x, net.input(*x.shape)]),
    **{name: _with_tensor(name.upper()) for name in ("add", "mul", "sub")},
    **{name: _activation(name) for name in ("relu", "relu6", "hard_swish", "sigmoid", "tanh", "leaky_relu", "prelu")},
}
_THIN_INPUT = ("conv", "dense", "transpose conv")


@dataclass(frozen=True)
class Probe:
    steps: tuple[str | Step, ...]  # each a name in STEPS, or a step of its own
    keeps: int = 0
    form: str = "chain"
    precisions: tuple[str, ...] = ("float32",)


_EVERY = ("float32", "int8", "uint8")
_CLAMPS = ("relu", "relu6")
_LINEAR = ("conv", "depthwise", "dense")
_OTHER_PRODUCERS = (
    "mul",
    "sub",
    "shift",
    "scale",
    "add scalar",
    "max pool",
    "average pool",
    "transpose conv",
    "concat",
)

# The most common first, since a short sweep may not reach the end.
PROBES = [
    *(Probe(pair, precisions=_EVERY) for pair in itertools.product((*_LINEAR, "add"), _CLAMPS)),
    *(Probe(("pad", after), 1, precisions=_EVERY) for after in ("wide conv", "depthwise", "max pool")),
    *(Probe((producer, "relu"), form="shared") for producer in ("conv", "add")),
    Probe(("pad", "wide conv"), 1, "shared"),
    Probe(("sigmoid", "gate"), form="gated", precisions=_EVERY),
    *(Probe(pair, precisions=_EVERY[1:2]) for pair in (("add scalar", "mul scalar"), ("mul scalar", "add scalar"))),
    *(Probe((producer, "relu6"), form="option", precisions=_EVERY[:2]) for producer in ("conv", "depthwise", "add")),
    *(
        Probe(("conv", after), precisions=_EVERY[:2])
        for after in ("add", "hard_swish", "sigmoid", "prelu", "leaky_relu")
    ),
    *(Probe(pair) for pair in itertools.product(_LINEAR, ("shift", "scale"))),
    *(Probe(pair) for pair in itertools.product(_OTHER_PRODUCERS, _CLAMPS)),
    *(Probe(("depthwise", after)) for after in ("add", "hard_swish", "sigmoid", "prelu", "conv")),
    *(
        Probe(pair)
        for pair in (("dense", "tanh"), ("dense", "sigmoid"), ("scale", "shift"), ("mul scalar", "add scalar"))
    ),
    *(
        Probe(pair, 1)
        for pair in (("pad", "average pool"), ("pad channels", "conv"), ("pad channels", "add"), ("relu", "conv"))
    ),
    *(
        Probe(("conv", *rest))
        for rest in (("add", "relu"), ("shift", "relu"), ("scale", "shift"), ("scale", "shift", "relu"))
    ),
]


def every_probe() -> list[Probe]:
    """A user's own come first, so that even a short sweep reaches them."""
    return [*plugged_in("lathost.probes", Probe, lambda probe: _trial(probe, probe.precisions[0])), *PROBES]


def probe_trials(precisions: Collection[str], probes: Sequence[Probe] | None = None) -> Iterator[Trial]:
    """Each holds four graphs: the chain, all of it but the last step, the last step, and a call that does nothing."""
    for probe in every_probe() if probes is None else probes:
        for precision in probe.precisions:
            if precision in precisions:
                yield _trial(probe, precision)


def _trial(probe: Probe, precision: str) -> Trial:
    net, side = Network(), 32 if precision == "float32" else 48
    x = net.input(1, side, side, _THIN if probe.steps[0] in _THIN_INPUT else _CHANNELS)
    for step in probe.steps:
        x = (STEPS[step] if isinstance(step, str) else step)(net, x)
    nodes = convert(graph_of(*net.nodes), precision).nodes
    together: Graph = graph_of(*nodes)
    head, tail = graph_of(*nodes[:-1]), graph_of(nodes[-1])
    if probe.form == "shared":
        # The second reader is of a kind that nothing absorbs. Apart, it is timed with the step that would remain.
        second = Node(operation("NEG", nodes[0].op.outputs), nodes[0].outputs, (net.last_id + 1,))
        together = graph_of(*nodes, second)
        head, tail = (graph_of(nodes[0], second), tail) if probe.keeps == 0 else (head, graph_of(nodes[1], second))
    elif probe.form == "option":
        first = nodes[0].op
        together = graph_of(
            nodes[0]._replace(op=first.replace(options={**first.options, "activation": probe.steps[1]}))
        )
    source = json.dumps([[label(node.op) for node in nodes], probe.keeps, probe.form])
    return Trial(PROBE, source, (together, head, tail, idle_graph()))
