"""A graph under construction, and the loop that every rewriting pass shares."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, Callable, List, Optional, Sequence

from ..builder import Value, factors
from ..errors import ModelError
from ..graph import NO_ID, Graph, Node, Operation, Port, Shape, Tensor, constant
from ..operators import OPERATORS
from ..resolve import MISFITS

Operands = Sequence[Any]  # Values, or None where left out


def fixed(tensor: Tensor) -> Value:
    return Value(NO_ID, tensor)


def ints(values: Any) -> Value:
    return Value(NO_ID, constant(values))


def made_up(like: Value, *shape: int) -> Value:
    """A constant of `like`'s type whose values do not matter."""
    return Value(NO_ID, factors(*shape)._replace(dtype=like.tensor.dtype, quantization=like.tensor.quantization))


def scalar(value: Optional[Value]) -> Optional[float]:
    """The value of a constant that holds one number."""
    return float(value.tensor.values.item()) if value and value.tensor.is_known and value.tensor.size == 1 else None


class Draft:
    """Nodes that no output depends on are dropped at the end, so a pass replaces a pattern by not reading it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.ports: list[Port] = []
        self.name = ""  # given to the nodes that are placed next
        self.readers: Counter[int] = Counter()  # of each value, once the whole graph has been rewritten
        self._sources: dict[int, tuple[Operation, Operands]] = {}
        self._makers: dict[int, Node] = {}
        self._ids = itertools.count()

    def feed(self, name: str, tensor: Tensor) -> Value:
        self.ports.append(Port(name, next(self._ids), tensor))
        return Value(self.ports[-1].id, tensor)

    def place(self, op: Operation, operands: Operands) -> list[Value]:
        results = [Value(next(self._ids), tensor) for tensor in op.outputs]
        inputs = tuple([value.id if value else NO_ID for value in operands])
        self.nodes.append(Node(op, inputs, tuple([value.id for value in results]), self.name))
        for value in results:
            self._sources[value.id], self._makers[value.id] = (op, operands), self.nodes[-1]
        return results

    def operation(
        self, type: str, *operands: Any, dtype: Optional[str] = None, shapes: Sequence[Shape] = (), **options: Any
    ) -> Operation:
        """Outputs have the data operand's type and the operator table's shapes, unless they are given."""
        inputs = tuple([value and value.tensor for value in operands])
        row = OPERATORS[type]
        data = inputs[row.data]
        scale = None if dtype else data.quantization
        outputs = tuple([Tensor(s, dtype or data.dtype, None, scale) for s in shapes or row.shapes(inputs, options)])
        return Operation(type, inputs, outputs, options)

    def apply_all(self, type: str, *operands: Any, **options: Any) -> list[Value]:
        return self.place(self.operation(type, *operands, **options), operands)

    def apply(self, type: str, *operands: Any, **options: Any) -> Value:
        return self.apply_all(type, *operands, **options)[0]

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.apply("RESHAPE", x, ints(shape))

    def transpose(self, x: Value, order: Sequence[int], **options: Any) -> Value:
        if sorted(order) != list(range(len(x.shape))):
            raise ValueError(f"{tuple(order)} is not an order of {len(x.shape)} axes")
        return x if list(order) == sorted(order) else self.apply("TRANSPOSE", x, ints(order), **options)

    def source(self, value: Optional[Value], *types: str) -> Any:
        """The operation that makes `value`, with its operands; None if there is none, or it is not of `types`."""
        found = value and self._sources.get(value.id)
        return found if found and (not types or found[0].type in types) else None

    def node_of(self, value: Value) -> Node:
        return self._makers[value.id]

    def graph(self, outputs: Sequence[Value], form: str = "pixels", repeated_weight_bytes: int = 0) -> Graph:
        results = tuple(value.id for value in outputs if value.id != NO_ID)
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if not node.outputs or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        return Graph(tuple(kept[::-1]), tuple(self.ports), results, repeated_weight_bytes, form)


Step = Callable[[Draft, Operation, List[Any]], Optional[List[Value]]]


def rewrite(graph: Graph, step: Step, finish: Callable[[Draft, Value], Value] = lambda _, value: value) -> Graph:
    """Copies the graph, but for the nodes whose outputs `step` gives instead. `finish` sees each of its outputs."""
    draft = Draft()
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    readers.update(graph.outputs)
    values = {port.id: draft.feed(port.name, port.tensor) for port in graph.inputs}
    for node in graph.nodes:
        operands = [values[i] if i != NO_ID else t and Value(NO_ID, t) for i, t in zip(node.inputs, node.op.inputs)]
        draft.name = node.name
        try:
            results = step(draft, node.op, operands) or draft.place(node.op, operands)
        except MISFITS as error:
            raise ModelError(f"{node.op.type} {node.name!r} does not fit its operands\n  Export it again.") from error
        for old, new in zip(node.outputs, results):
            values[old] = new
            draft.readers[new.id] += readers[old] - any(value and value.id == new.id for value in operands)
    outputs = [finish(draft, values[value]) for value in graph.outputs]
    return draft.graph(outputs, graph.form, graph.repeated_weight_bytes)


def holds(graph: Graph, *types: str) -> bool:
    return any(node.op.type in types for node in graph.nodes)
