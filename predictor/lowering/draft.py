"""A graph that remembers what made each value, and the loop that every rewriting pass shares."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, List, Optional, Sequence

from ..building import GraphBuilder, Operands, Value, ints
from ..errors import ModelError
from ..graph import NO_ID, Graph, Node, Operation
from ..resolve import MISFITS


class Draft(GraphBuilder):
    """Nodes that no output depends on are dropped at the end, so a pass replaces a pattern by not reading it."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: Counter[int] = Counter()  # of each value, once the whole graph has been rewritten
        self._sources: dict[int, tuple[Operation, Operands]] = {}
        self._makers: dict[int, Node] = {}

    def append(self, op: Operation, operands: Operands) -> list[Value]:
        results = super().append(op, operands)
        for value in results:
            self._sources[value.id], self._makers[value.id] = (op, operands), self.nodes[-1]
        return results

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
    readers = graph.readers()
    values = {port.id: draft.feed(port.name, port.tensor) for port in graph.inputs}
    for node in graph.nodes:
        operands = [values[i] if i != NO_ID else t and Value(NO_ID, t) for i, t in zip(node.inputs, node.op.inputs)]
        draft.name = node.name
        try:
            results = step(draft, node.op, operands) or draft.append(node.op, operands)
        except MISFITS as error:
            raise ModelError(f"{node.op.type} {node.name!r} does not fit its operands\n  Export it again.") from error
        for old, new in zip(node.outputs, results):
            values[old] = new
            draft.readers[new.id] += len(readers[old]) - any(value and value.id == new.id for value in operands)
    outputs = [finish(draft, values[value]) for value in graph.outputs]
    return draft.graph(outputs, graph.form, graph.repeated_weight_bytes)


def holds(graph: Graph, *types: str) -> bool:
    return any(node.op.type in types for node in graph.nodes)
