"""A model file's outline: which operator reads and writes which values, and nothing else.

The readers in `predictor` work out every shape, and so refuse much that a runtime runs. Any file has an outline.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from flatbuffers.number_types import UOffsetTFlags
from flatbuffers.table import Table

from predictor.graph import Graph
from predictor.readers import onnx_proto as proto
from predictor.readers.protobuf import Message
from predictor.readers.tflite_file import read_unresolved


class Step(NamedTuple):
    type: str
    inputs: Sequence[Hashable]  # "" or -1 where an operand is left out
    outputs: Sequence[Hashable]
    bodies: Mapping[str, Callable[[], Outline]]  # of a loop, a branch or a function, read when they are called


class Outline(NamedTuple):
    inputs: Sequence[Hashable]
    steps: Iterable[Step]
    outputs: Sequence[Hashable]


# An outline, and the name of each of its inputs.
Named = tuple[Outline, Mapping[Hashable, str]]


def tflite_outline(data: Any, signature: str | None) -> Named:
    graph, _ = read_unresolved(data, signature)
    return _of_graph(graph), {port.id: port.name for port in graph.inputs}


def _by_its_own_names(outline: Outline) -> Named:
    return outline, {name: str(name) for name in outline.inputs}


def _of_graph(graph: Graph) -> Outline:
    def step(op: Any, inputs: Sequence[int], outputs: Sequence[int]) -> Step:
        bodies = {name: partial(_of_graph, inner) for name, inner in op.options.items() if isinstance(inner, Graph)}
        return Step(op.type, inputs, outputs, bodies)

    return Outline([port.id for port in graph.inputs], (step(*node[:3]) for node in graph.nodes), graph.outputs)


def onnx_outline(data: Any, signature: str | None) -> Named:
    model = Message(data)
    functions = {
        (each.text(proto.FUNCTION_DOMAIN), each.text(proto.FUNCTION_NAME)): each
        for each in model.messages(proto.MODEL_FUNCTION)
    }

    def of_graph(graph: Message) -> Outline:
        inputs, outputs = (
            [info.text(1) for info in graph.messages(n)] for n in (proto.GRAPH_INPUT, proto.GRAPH_OUTPUT)
        )
        return Outline(inputs, map(step, graph.messages(proto.GRAPH_NODE)), outputs)

    def of_function(function: Message) -> Outline:
        steps = map(step, function.messages(proto.FUNCTION_NODE))
        return Outline(function.texts(proto.FUNCTION_INPUT), steps, function.texts(proto.FUNCTION_OUTPUT))

    def step(node: Message) -> Step:
        type = node.text(proto.NODE_TYPE)
        bodies = {
            each.text(proto.ATTRIBUTE_NAME): partial(of_graph, each.message(proto.GRAPH + 1))
            for each in node.messages(proto.NODE_ATTRIBUTE)
            if proto.GRAPH + 1 in each
        }
        if function := functions.get((node.text(proto.NODE_DOMAIN), type)):
            type, bodies = "function", {"body": partial(of_function, function)}
        return Step(type, node.texts(proto.NODE_INPUT), node.texts(proto.NODE_OUTPUT), bodies)

    return _by_its_own_names(of_graph(model.message(proto.MODEL_GRAPH)))


# Field numbers, from ONNX Runtime's ort.fbs. The host need not have the package that holds its generated classes.
_SESSION_MODEL, _MODEL_GRAPH = 1, 7
_GRAPH_NODES, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 2, 5, 6
_NODE_TYPE, _NODE_INPUTS, _NODE_OUTPUTS, _NODE_ATTRIBUTES = 5, 8, 9, 10
_ATTRIBUTE_NAME, _ATTRIBUTE_GRAPH = 0, 7


class _Fields(Table):
    """A flatbuffer table whose fields are read by number."""

    def _offset(self, number: int) -> int:
        return self.Offset(4 + 2 * number)

    def _items(self, number: int) -> range:
        offset = self._offset(number)
        return range(self.Vector(offset), self.Vector(offset) + 4 * self.VectorLen(offset), 4) if offset else range(0)

    def table(self, number: int) -> Any:
        offset = self._offset(number)
        return _Fields(self.Bytes, self.Indirect(self.Pos + offset)) if offset else None

    def tables(self, number: int) -> Iterable[_Fields]:
        return (_Fields(self.Bytes, self.Indirect(at)) for at in self._items(number))

    def text(self, number: int) -> str:
        return self.String(self.Pos + self._offset(number)).decode(errors="replace")

    def texts(self, number: int) -> list[str]:
        return [self.String(at).decode(errors="replace") for at in self._items(number)]


def ort_outline(data: Any, signature: str | None) -> Named:
    def of_graph(graph: _Fields) -> Outline:
        return Outline(graph.texts(_GRAPH_INPUTS), map(step, graph.tables(_GRAPH_NODES)), graph.texts(_GRAPH_OUTPUTS))

    def step(node: _Fields) -> Step:
        attributes = {
            each.text(_ATTRIBUTE_NAME): each.table(_ATTRIBUTE_GRAPH) for each in node.tables(_NODE_ATTRIBUTES)
        }
        bodies = {name: partial(of_graph, graph) for name, graph in attributes.items() if graph}
        return Step(node.text(_NODE_TYPE), node.texts(_NODE_INPUTS), node.texts(_NODE_OUTPUTS), bodies)

    session = _Fields(data, Table(data, 0).Get(UOffsetTFlags, 0))
    return _by_its_own_names(of_graph(session.table(_SESSION_MODEL).table(_MODEL_GRAPH)))
