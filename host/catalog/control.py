"""Loops, variables, and operators that make values from nothing."""

from __future__ import annotations

from functools import partial

from host.catalog.draw import Draw
from host.catalog.entry import EACH_WIDTH, FLOAT, Entry
from predictor import Value
from predictor.builder import Network
from predictor.building import operation
from predictor.graph import NO_ID, UNKNOWN, Constant, Node, Operation, Tensor, constant
from predictor.precision import ACTIVATION_SCALES
from predictor.resolve import replanned


def _fill(net: Network, draw: Draw) -> None:
    net.apply("FILL", constant(draw.shape(1e6)), draw.feed(net, ()))


def _zeros(net: Network, draw: Draw) -> None:
    net.apply("ZEROS_LIKE", draw.feed(net, draw.shape(1e6)))


def _one_hot(net: Network, draw: Draw) -> None:
    indices = net.input(1, draw.size(1, 512), dtype="int32")
    on = Tensor((), draw.precision, Constant(low=1, high=1))
    net.apply("ONE_HOT", indices, constant(draw.size(2, 1000)), on, on, axis=draw.choice((-1, -1, 1)))


def _range(net: Network, draw: Draw) -> None:
    """Longer than those that a reader works out itself."""
    net.apply("RANGE", *(constant(each, draw.precision) for each in (0, draw.size(65, 20_000), 1)))


def _random(operator: str, net: Network, draw: Draw) -> None:
    if operator == "MULTINOMIAL":
        net.apply(operator, net.input(draw.size(1, 8), draw.size(2, 50_000)), constant(draw.size(1, 100)))
    else:
        net.apply(operator, constant(draw.shape(3e5)))


def _variable(steps: int, net: Network, draw: Draw) -> None:
    """A variable is named, written and read; the first `steps` of those are done."""
    scale = ACTIVATION_SCALES.get(draw.precision)
    x = net.input(*draw.shape(2e5), dtype=draw.precision, quantization=scale)
    net.add(net.input(1), net.input(1))  # a model needs an output
    handle = net.place(Operation("VAR_HANDLE", (), (Tensor((), "resource"),), {"shared_name": "state"}), ())
    if steps > 1:
        net.nodes.append(Node(operation("ASSIGN_VARIABLE", [handle.tensor, x.tensor]), (handle.id, x.id), ()))
    if steps > 2:
        net.place(Operation("READ_VARIABLE", (handle.tensor,), (x.tensor,), {}), (handle.id,))


def _loop(net: Network, draw: Draw) -> None:
    """A loop that only counts, carrying some tensors round."""
    trips, shapes = draw.size(2, 200), [(1, 4), *(draw.shape(2e4) for _ in range(draw.randint(0, 5)))]

    def state(part: Network) -> list[Value]:
        return [part.input(dtype="int32"), *(part.input(*shape) for shape in shapes)]

    test, body = Network(), Network()
    going_on = test.apply("LESS", state(test)[0], constant(trips))
    counter, *carried = state(body)
    if draw.chance(0.6):  # as an RNN does when it writes each step's output into a list
        size = body.reshape(counter, 1)
        part = Operation(
            "SLICE", (constant(range(200)), constant([0]), size.tensor), (Tensor((UNKNOWN,), "int32"),), {}
        )
        body.place(part, (NO_ID, NO_ID, size.id))
        x = carried[0]
        for _ in range(draw.size(2, 40)):
            x = body.apply(draw.choice(("ADD", "MUL")), x, x) if draw.chance(0.6) else body.activate(x, "tanh")
        carried[0] = x
    going_round = body.graph(body.apply("ADD", counter, constant(1)), *carried)
    values = [net.input(*shape) for shape in shapes]
    op = operation(
        "WHILE",
        [constant(0), *(value.tensor for value in values)],
        trips=trips,
        replanned=replanned(going_round),
        cond=test.graph(going_on),
        body=going_round,
    )
    outputs = (Tensor((), "int32"), *(value.tensor for value in values))
    ids = tuple(range(net.last_id + 1, net.last_id + 1 + len(outputs)))
    net.nodes.append(Node(op.replace(outputs=outputs), (NO_ID, *(value.id for value in values)), ids))


_STATES = ("float32", "int8", "int16")

_MAKERS = {"ZEROS_LIKE": _zeros, "ONE_HOT": _one_hot}
ENTRIES = [
    Entry("FILL", _fill, precisions=EACH_WIDTH, share=0.0001),
    *(Entry(name, sample, ("out",), ("float32", "int64"), 0.0001) for name, sample in _MAKERS.items()),
    Entry("RANGE", _range, ("out",), ("float32", "int32"), 0.0001),
    *(
        Entry(name, partial(_random, name), ("out",), ("int32",), 0.0001)
        for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
    ),
    Entry("MULTINOMIAL", partial(_random, "MULTINOMIAL"), ("in",), FLOAT, 0.0001),
    Entry("ASSIGN_VARIABLE", partial(_variable, 2), ("in",), _STATES, 0.0001, partial(_variable, 1)),
    Entry("READ_VARIABLE", partial(_variable, 3), ("out",), _STATES, 0.0001, partial(_variable, 2)),
    Entry("WHILE", _loop, ("trips out", "trips", "trips parts", "trips replanned"), ("any",), 0.03),
]
