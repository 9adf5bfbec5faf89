"""Turns a graph as read from a file into what runs: shapes propagated, constants folded, loops unrolled."""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Optional, Sequence

import numpy as np

from .building import GraphBuilder, Value, fixed
from .errors import ModelError
from .graph import NO_ID, UNKNOWN, Constant, Graph, Node, Operation, Port, Shape, Tensor, constant, format_shape
from .operators import OPERATORS, label, quantities

# Shape arithmetic works on a few numbers. Anything larger is computed by the runtime on every run.
MAX_FOLDED_VALUES = 64
# Limits far above any model that fits a small device, so that a damaged file is refused quickly.
MAX_STEPS = 300_000
MAX_NESTING = 16
MAX_ELEMENTS = 2**40
MAX_RANK = 16  # the runtimes' own kernels stop at 8
TOO_MANY_STEPS = f"it runs more operators than the limit of {MAX_STEPS:,}, loops unrolled"

# On a constant, the runtime runs these once, as it loads the model.
_AT_LOADING = ("DEQUANTIZE", "DENSIFY")
_SHAPED_BY_OPERANDS = ("SLICE", "STRIDED_SLICE", "RESHAPE", "PAD", "TILE")
# What the table's rules raise on operands that do not fit together.
MISFITS = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError)


def resolve(graph: Graph, shapes: Optional[Mapping[str, Sequence[int]]] = None) -> Graph:
    """`shapes` sets inputs by name. An unknown batch is 1; any other unknown dimension is an error."""
    flat = _Flattener()
    fed = fed_inputs(graph.inputs, shapes or {})
    outputs = flat.run(graph, [flat.feed(port.name, tensor) for port, tensor in fed], 0)
    results = tuple(value.id for value in outputs if value.id != NO_ID)
    return Graph(tuple(flat.nodes), tuple(flat.ports), results, flat.repeated)


def fed_inputs(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> list[tuple[Port, Tensor]]:
    """The name "" stands for a model's only input."""
    names = [port.name for port in ports]
    if len(names) == 1 and "" in shapes:
        shapes = {names[0]: shapes[""]}
    for name in shapes:
        if name not in names:
            listed = ", ".join(f"{port.name} ({format_shape(port.tensor.shape)})" for port in ports)
            cause = f"it has no input named {name}" if name else "it has several inputs, so the shape needs a name"
            raise ModelError(f"{cause}\n  Its inputs are: {listed}")
    fed = []
    for port in ports:
        declared = port.tensor.shape
        if is_setting(declared, port.tensor.dtype) and len(shapes.get(port.name, ())) == 1:
            fed.append((port, constant(shapes[port.name][0], port.tensor.dtype)._replace(shape=declared)))
            continue
        shape = tuple(shapes.get(port.name, (1, *declared[1:]) if declared[:1] == (UNKNOWN,) else declared))
        if len(shape) != len(declared):
            raise ModelError(f"input {port.name} is {format_shape(declared)}, which {format_shape(shape)} does not fit")
        fed.append((port, port.tensor._replace(shape=shape)))
    if unknown := {port.name: tensor.shape for port, tensor in fed if min(tensor.shape, default=0) < 0}:
        raise unknown_dimensions(unknown)
    return fed


def is_setting(shape: Shape, dtype: str) -> bool:
    """A whole number or a flag has no shape to give, so one size stands for its value."""
    return (not shape and dtype in ("int32", "int64")) or (shape in ((), (1,)) and dtype == "bool")


def unknown_dimensions(inputs: Mapping[str, Shape], names: Sequence[str] = ()) -> ModelError:
    """The error that lists all at once: the inputs that need a whole shape, and the dimensions that have names."""
    listed = [*names, *(f"input {name} ({format_shape(shape)})" for name, shape in inputs.items())]
    examples = {
        **dict.fromkeys(names, (128,)),
        **{name: tuple(224 if size < 0 else size for size in shape) for name, shape in inputs.items()},
    }
    options = (f"--shape {shlex.quote(f'{name}={format_shape(shape)}')}" for name, shape in examples.items())
    return ModelError(f"it has unknown dimensions: {', '.join(listed)}\n  Give them, for example: {' '.join(options)}")


class _Flattener(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.steps = 0
        self.repeated = 0

    def run(self, graph: Graph, arguments: Sequence[Value], depth: int) -> list[Value]:
        if depth > MAX_NESTING:
            raise ModelError(f"its loops and branches nest deeper than the limit of {MAX_NESTING}")
        values = {port.id: argument for port, argument in zip(graph.inputs, arguments)}
        self._count_step()
        for node in graph.nodes:
            self._count_step()
            try:
                operands = [Value(i, t) if i == NO_ID else values[i] for i, t in zip(node.inputs, node.op.inputs)]
                values.update(zip(node.outputs, self._step(node, operands, depth)))
            except MISFITS as error:
                raise cannot_follow(node.op.type, node.name, error) from error
        return [values.get(output, fixed(Tensor(()))) for output in graph.outputs]

    def _count_step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise ModelError(TOO_MANY_STEPS)

    def _step(self, node: Node, operands: list[Value], depth: int) -> list[Value]:
        if node.op.type == "WHILE":
            return self._loop(node, operands, depth)
        if node.op.type == "STABLEHLO_COMPOSITE":
            return self.run(node.op.options["decomposition"], operands, depth + 1)
        if node.op.type == "IF":
            taken = "then" if decided(operands[0][1], f"which branch {node.name!r} takes") else "else"
            return self.run(node.op.options[taken], operands[1:], depth + 1)
        op = reshaped(node.op, tuple(tensor for _, tensor in operands))
        folded = _fold(op)
        if folded is not None:
            return list(map(fixed, folded))
        return self._emit(op, operands, node.name)

    def _emit(self, op: Operation, operands: list[Value], name: str) -> list[Value]:
        require_possible(op)
        require_priceable(op)
        self.name = name
        return self.append(op, operands)

    def _loop(self, node: Node, state: list[Value], depth: int) -> list[Value]:
        options, trips = node.op.options, 0
        while decided(self.run(options["cond"], state, depth + 1)[0][1], f"how often loop {node.name!r} goes round"):
            first, repeated = len(self.nodes), self.repeated
            state = self.run(options["body"], state, depth + 1)
            if trips:
                self.repeated = repeated + sum(int(quantities(n.op)["weight_bytes"]) for n in self.nodes[first:])
            trips += 1
        carried = [value for value in state if value.id != NO_ID]
        if not carried:
            return state
        tensors = tuple(value.tensor for value in carried)
        loop = Operation("WHILE", tensors, tensors, {"trips": trips, "replanned": replanned(options["body"])})
        after = iter(self._emit(loop, carried, node.name))
        return [value if value.id == NO_ID else next(after) for value in state]


def is_possible(tensor: Tensor) -> bool:
    shape = tensor.shape
    return len(shape) <= MAX_RANK and all(0 <= size <= MAX_ELEMENTS for size in shape) and tensor.size <= MAX_ELEMENTS


def require_possible(op: Operation) -> None:
    if not all(is_possible(tensor) for tensor in (*op.inputs, *op.outputs) if tensor):
        raise ValueError("one of its tensors has an impossible size")


def require_priceable(op: Operation) -> None:
    """Raises one of MISFITS now, while the node can still be named, for what would fail in a prediction."""
    label(op)
    if min(quantities(op).values()) < 0:
        raise ValueError("one of its options is negative")


def cannot_follow(type: str, name: str, error: Exception) -> ModelError:
    reason = error if isinstance(error, ValueError) else "its operands are not what the operator takes"
    return ModelError(f"{type[:80]} {name!r} cannot be followed: {reason}", may_still_run=True)


def decided(condition: Tensor, question: str) -> bool:
    if not condition.is_known:
        raise ModelError(
            f"{question} depends on the input's values, so its time cannot be known beforehand\n"
            "  Measure it on real input: lathost bench MODEL --input FILE.npz",
            may_still_run=True,
        )
    return bool(condition.values.all())


def replanned(body: Graph) -> int:
    """How many of a loop's operators the runtime prepares anew on each trip: all, if any shape is computed in it."""
    computed_shapes = (
        value != NO_ID for node in body.nodes if node.op.type in _SHAPED_BY_OPERANDS for value in node.inputs[1:]
    )
    return len(body.nodes) if any(computed_shapes) else 0


def with_computed_shapes(graph: Graph) -> Graph:
    """Marks every operator as part of a model that computes a shape. Some runtimes give up their delegate for that."""
    marked = (n._replace(op=n.op.replace(options={**n.op.options, "computed_shapes": True})) for n in graph.nodes)
    return graph._replace(nodes=tuple(marked))


def reshaped(op: Operation, inputs: tuple[Any, ...]) -> Operation:
    """The operation on other operands. Raises one of MISFITS if they do not fit."""
    as_declared = all(a is None or a.shape == b.shape for a, b in zip(inputs, op.inputs)) and not any(
        UNKNOWN in tensor.shape for tensor in op.outputs
    )
    shapes: Sequence[Shape] = [tensor.shape for tensor in op.outputs]
    if op.type in OPERATORS:
        try:
            shapes = OPERATORS[op.type].shapes(inputs, op.options)
        except MISFITS:
            if not as_declared:  # otherwise the converter knew more than we do, such as a slice's fixed size
                raise
    elif not as_declared:
        raise ValueError("lathost has no rule for the shape of its output, and the file does not fix it")
    if len(shapes) != len(op.outputs):
        raise ValueError(f"it has {len(op.outputs)} outputs where {len(shapes)} are expected")
    outputs = tuple(t if t.shape == shape else t._replace(shape=shape) for t, shape in zip(op.outputs, shapes))
    return Operation(op.type, inputs, outputs, op.options, op.native)


def _fold(op: Operation) -> Optional[list[Tensor]]:
    if op.type in _AT_LOADING and op.inputs[0].constant is not None:
        return [op.outputs[0]._replace(constant=Constant(origin=op))]
    fold = OPERATORS[op.type].fold if op.type in OPERATORS else None
    if fold is None or sum(tensor.size for tensor in op.outputs) > MAX_FOLDED_VALUES:
        return None
    if op.type not in ("SHAPE", "RANK") and not all(t.is_known and t.quantization is None for t in op.inputs):
        return None
    with np.errstate(all="ignore"):
        result = fold(op)
        parts = result if op.type == "UNPACK" else [result]
        return [constant(np.reshape(part, out.shape), out.dtype) for part, out in zip(parts, op.outputs)]
