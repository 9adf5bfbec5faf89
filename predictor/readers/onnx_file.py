"""Reads an ONNX file into a plane-form graph: shapes propagated, constants folded, branches and loops followed."""

from __future__ import annotations

import itertools
from collections import ChainMap
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, MutableMapping, Optional, Sequence

from ..building import Value, fixed, ints, scalar
from ..errors import ModelError
from ..graph import NO_ID, Graph, Shape, Tensor, constant
from ..lowering.quantization import merge_qdq
from ..operators import OPERATORS, quantities
from ..resolve import MAX_NESTING, decided
from ..variants import as_variant
from . import onnx_proto as proto
from .checked import CheckedDraft
from .onnx_call import Call, Rule, as_list
from .onnx_inputs import Given, by_input, fed_ports, values_with_named_shapes
from .onnx_rules import DEFINED_BY_OTHERS, rule_for
from .onnx_unlisted import as_it_is, definition, unlisted
from .onnx_variants import differences
from .protobuf import Damaged, Message
from .request import Request, refuse_signature

Scope = MutableMapping[str, Value]

# From this IR version on, a weight that is also listed as an input may be replaced by the caller.
_OVERRIDABLE_FROM = 4
_SAMPLE_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)


def read(data: Any, request: Request) -> Graph:
    refuse_signature(request)
    try:
        return merge_qdq(_File(Message(data), request).graph())
    except Damaged as error:
        raise ModelError(proto.DAMAGED) from error


def shapes_by_input(data: Any, shapes: Given) -> dict[str, Shape]:
    try:
        return by_input(Message(data).message(proto.MODEL_GRAPH), shapes)
    except Damaged as error:
        raise ModelError(proto.DAMAGED) from error


class _File:
    def __init__(self, model: Message, request: Request) -> None:
        self.model, self.request, self.draft = model, request, CheckedDraft()
        self.main = model.message(proto.MODEL_GRAPH)
        self.opsets = {entry.text(1): entry.integer(2) for entry in model.messages(proto.MODEL_OPSET)}
        self.functions = {
            (each.text(proto.FUNCTION_DOMAIN), each.text(proto.FUNCTION_NAME)): each
            for each in model.messages(proto.MODEL_FUNCTION)
        }
        self.overridable: set[str] = set()
        self.repeated_weight_bytes = 0
        self.with_named_shapes = values_with_named_shapes(self.main)
        self.annotations: Optional[dict[str, Optional[Tensor]]] = None
        if proto.GRAPH_OUTPUT not in self.main or not self.opsets:
            raise Damaged

    def graph(self) -> Graph:
        scope = self._weights(self.main)
        if self.model.integer(proto.MODEL_IR_VERSION) >= _OVERRIDABLE_FROM:
            self.overridable = {info.text(1) for info in self.main.messages(proto.GRAPH_INPUT)} & scope.keys()
        for name, tensor in fed_ports(self.main, self.request.shapes or {}).items():
            scope[name] = self.draft.feed(name, tensor)
        return self.draft.graph(self._run(self.main, scope, {}, 0), "planes", self.repeated_weight_bytes)

    def _weights(self, graph: Message) -> dict[str, Value]:
        self.draft.count_steps(1 + len(graph.views(proto.GRAPH_INITIALIZER)))
        listed = graph.messages(proto.GRAPH_INITIALIZER)
        return {each.text(proto.TENSOR_NAME): fixed(proto.stored(each, self.request.folder)) for each in listed}

    def _run(self, graph: Message, scope: Scope, given: Mapping[str, Any], depth: int) -> list[Value]:
        self._nodes(graph.messages(proto.GRAPH_NODE), scope, given, depth)
        return _look_up(scope, [info.text(1) for info in graph.messages(proto.GRAPH_OUTPUT)], optional=False)

    def _nodes(self, nodes: Iterable[Message], scope: Scope, given: Mapping[str, Any], depth: int) -> None:
        """`given` are the attributes of the function that the nodes belong to."""
        if depth > MAX_NESTING:
            raise ModelError(f"its loops, branches and functions nest deeper than the limit of {MAX_NESTING}")
        for node in nodes:
            type, inputs = node.text(proto.NODE_TYPE), node.texts(proto.NODE_INPUT)
            outputs = node.texts(proto.NODE_OUTPUT)
            self.draft.count_steps(1 + len(inputs) + len(outputs))
            attributes = {}
            for each in node.messages(proto.NODE_ATTRIBUTE):
                reference = each.text(proto.ATTRIBUTE_REFERENCE)
                value = given.get(reference) if reference else proto.attribute(each, self.request.folder)
                self.draft.count_steps(1 + (len(value) // 8 if isinstance(value, list) else 0))
                if value is not None:
                    attributes[each.text(proto.ATTRIBUTE_NAME)] = value
            overridable = not self.overridable.isdisjoint(inputs)
            while outputs and not outputs[-1]:
                outputs.pop()
            call = Call(self.draft, type, attributes, len(outputs), self.opsets.get("", 1), overridable)
            with self.draft.following(type, (node.text(proto.NODE_NAME) or "".join(outputs[:1]))[:500]):
                made = self._node(node, call, _look_up(scope, inputs), scope, given, depth)
                if len(made) < len(outputs):  # a mask, statistics or positions, which only training reads
                    scope.update(dict.fromkeys(outputs, made[0]))
                scope.update(zip(outputs, made))

    def _node(self, node: Message, call: Call, operands: list, scope: Scope, given: Mapping, depth: int) -> Any:
        domain = node.text(proto.NODE_DOMAIN)
        function = self.functions.get((domain, call.type))
        if function is None and not domain and call.type in DEFINED_BY_OTHERS:
            function = definition(call, node, operands)
        if function is not None:
            inner = dict.fromkeys(function.texts(proto.FUNCTION_INPUT))
            inner.update(zip(list(inner), operands))
            self._nodes(function.messages(proto.FUNCTION_NODE), inner, call.attributes, depth + 1)  # type: ignore[arg-type]
            return _look_up(inner, function.texts(proto.FUNCTION_OUTPUT)[: call.outputs], optional=False)  # type: ignore[arg-type]
        if call.type == "If":
            taken = "then" if decided(operands[0].tensor, f"which branch {self.draft.name!r} takes") else "else"
            return self._body(call.attributes[f"{taken}_branch"], (), scope, given, depth)
        if call.type == "Loop":
            return self._loop(call.attributes["body"], operands, scope, given, depth)
        if call.type == "Scan" and call.opset > 8:
            return self._scan(call, operands, scope, given, depth)
        if call.type == "Equal":
            operands = [self._setting(value, other) for value, other in (operands, operands[::-1])]
        if call.type == "Add" and self._is_left_open(node):
            call = call._replace(has_open_shapes=True)
        opset = self.opsets.get(domain, 1)
        if rule := rule_for(domain, call.type):
            return self._by_rule(rule, node, call, operands, opset)
        if self.annotations is None:
            infos = (*self.main.messages(proto.GRAPH_VALUE_INFO), *self.main.messages(proto.GRAPH_OUTPUT))
            self.annotations = {} if self.request.shapes else {info.text(1): proto.declared(info) for info in infos}
        return unlisted(call, node, operands, self.annotations, opset)

    def _is_left_open(self, node: Message) -> bool:
        """Whether the inputs have open dimensions, and the exporter has not named those of the node's result."""
        if self.with_named_shapes is None:
            return False
        return node.texts(proto.NODE_OUTPUT)[0] not in self.with_named_shapes

    def _by_rule(self, rule: Rule, node: Message, call: Call, operands: list, opset: int) -> list[Value]:
        """A variant stays as it is, and carries its rule along for a converter to use."""
        results = _follow_rule(rule, call, self.draft, operands)
        is_kernel = any(value.id != NO_ID and value not in operands for value in results)
        if not is_kernel or not (found := differences(call, operands, results)):
            return results
        outputs = [value.tensor._replace(constant=None) for value in results[: call.outputs]]
        op = as_variant(as_it_is(call, node, operands, outputs, opset), found)
        native = {**(op.native or {}), "rule": partial(_follow_rule, rule, call)}
        return self.draft.append(op.replace(native=native), operands)

    def _setting(self, value: Value, other: Value) -> Value:
        """An input that is one whole number is taken to be the first audio sample rate that it is compared with."""
        tensor = value.tensor
        if tensor.size == 1 and tensor.dtype in ("int32", "int64") and scalar(other) in _SAMPLE_RATES:
            for index, port in enumerate(self.draft.ports):
                if port.id == value.id:
                    tensor = tensor._replace(constant=port.tensor.constant or other.tensor.constant)
                    self.draft.ports[index] = port._replace(tensor=tensor)
                    return fixed(tensor)
        return value

    def _body(self, graph: Message, arguments: Sequence, scope: Scope, given: Mapping, depth: int) -> list[Value]:
        inner = self._weights(graph)
        inner.update(zip((info.text(1) for info in graph.messages(proto.GRAPH_INPUT)), arguments))
        return self._run(graph, ChainMap(inner, scope), given, depth + 1)

    def _loop(self, body: Message, operands: list, scope: Scope, given: Mapping, depth: int) -> list[Value]:
        most, going_on, *state = operands
        question = f"how often loop {self.draft.name!r} goes round"
        rounds: list[list[Value]] = []  # what each adds to the outputs that are collected
        going_on = going_on or fixed(constant(True, "bool"))
        if most:
            decided(most.tensor, question)
        while (not most or len(rounds) < most.tensor.ints[0]) and decided(going_on.tensor, question):
            counter = fixed(constant(len(rounds), "int64"))
            with self._trip(is_first=not rounds):
                going_on, *results = self._body(body, (counter, going_on, *state), scope, given, depth)
            state = results[: len(state)]
            rounds.append(results[len(state) :])
        return [*state, *(self._stacked(each, 0) for each in zip(*rounds))]

    def _scan(self, call: Call, operands: list, scope: Scope, given: Mapping, depth: int) -> list[Value]:
        """A loop over the slices of its last operands."""
        count = call.attributes["num_scan_inputs"]
        state, scanned = operands[:-count], list(zip(operands[-count:], call.get("scan_input_axes") or [0] * count))
        rounds: list[list[Value]] = []
        for step in range(scanned[0][0].shape[scanned[0][1]]):
            slices = [self.draft.apply("GATHER", x, ints(step), axis=axis) for x, axis in scanned]
            with self._trip(is_first=not rounds):
                results = self._body(call.attributes["body"], (*state, *slices), scope, given, depth)
            state = results[: len(state)]
            rounds.append(results[len(state) :])
        axes = call.get("scan_output_axes") or itertools.repeat(0)
        return [*state, *map(self._stacked, zip(*rounds), axes)]

    @contextmanager
    def _trip(self, is_first: bool) -> Iterator[None]:
        """Notes that a later trip round a loop has the same weights as the first."""
        first, repeated = len(self.draft.nodes), self.repeated_weight_bytes
        yield
        if not is_first:
            again = sum(int(quantities(node.op)["weight_bytes"]) for node in self.draft.nodes[first:])
            self.repeated_weight_bytes = repeated + again

    def _stacked(self, parts: Sequence[Value], axis: int) -> Value:
        (shape,) = OPERATORS["EXPAND_DIMS"].shapes((parts[0].tensor, constant(axis)), {})
        return self.draft.apply("CONCATENATION", *(self.draft.reshape(each, shape) for each in parts), axis=axis)


def _follow_rule(rule: Rule, call: Call, draft: Any, operands: list) -> list[Value]:
    return as_list(rule(call._replace(draft=draft), *operands))


def _look_up(scope: Scope, names: Sequence[str], optional: bool = True) -> list[Any]:
    try:
        found = [scope[name] if name else None for name in names]
    except KeyError as error:
        raise ModelError(f"it reads {str(error)[:200]}, which nothing before it makes\n  Export it again.") from error
    if not optional and None in found:
        raise Damaged
    return found
