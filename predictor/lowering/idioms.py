"""Recognises activations and norms that exporters spell as several operators."""

from __future__ import annotations

from functools import partial
from typing import Any, Collection, Optional

from ..building import Value, made_up, scalar
from ..graph import NO_ID, Graph, Operation
from .draft import Draft, holds, rewrite

# A pattern is X, a number, ANY constant, or an operator with patterns for its operands. ADD and MUL match both ways.
X, ANY = "x", "any"


def _sixth(pattern: tuple) -> list[tuple]:
    return [("MUL", pattern, 1 / 6), ("DIV", pattern, 6.0)]


_RAMP = ("RELU6", ("ADD", X, 3.0))
_GATES = [
    *(("ADD", ("ERF", scaled), 1.0) for scaled in (("DIV", X, 2**0.5), ("MUL", X, 0.5**0.5))),
    *(
        ("ADD", ("TANH", ("MUL", ("ADD", X, ("MUL", cube, 0.044715)), 0.79788)), 1.0)
        for cube in (("MUL", X, ("SQUARE", X)), ("MUL", X, ("MUL", X, X)))
    ),
]
_CENTRED = ("SUB", X, ("MEAN", X, ANY))
_NORMS = [
    ("DIV", _CENTRED, ("SQRT", ("ADD", ("MEAN", square, ANY), ANY)))
    for square in (("SQUARE", _CENTRED), ("MUL", _CENTRED, _CENTRED))
]
_ROOT_MEAN_SQUARE = ("MUL", ("DIV", X, ("SQRT", ("ADD", ("MEAN", ("SQUARE", X), ANY), ANY))), ANY)
# The option of a sum whose shape a runtime only learns as it runs, since the model's inputs leave it open.
OPEN_SHAPES = "open_shapes"
IDIOMS = {
    "HARD_SWISH": [
        *(("MUL", X, gate) for gate in (*_sixth(_RAMP), ("HARD_SIGMOID", X))),
        *_sixth(("MUL", X, _RAMP)),
    ],
    "SWISH": [("MUL", X, ("LOGISTIC", X))],
    "GELU": [
        product
        for gate in _GATES
        for product in (
            ("MUL", ("MUL", X, gate), 0.5),
            ("MUL", ("MUL", X, 0.5), gate),
            ("MUL", X, ("MUL", gate, 0.5)),
        )
    ],
    "LAYER_NORM": [("ADD", ("MUL", norm, ANY), ANY) for norm in _NORMS],
}


def recognise(graph: Graph, names: Collection[str]) -> Graph:
    """Replaces the spellings of the named operators."""
    if not names or not holds(graph, "MUL"):
        return graph
    patterns: dict[str, list[tuple[str, tuple]]] = {}
    for name in names:
        for pattern in IDIOMS[name]:
            patterns.setdefault(pattern[0], []).append((name, pattern))
    return rewrite(graph, partial(_replace, patterns))


def _replace(patterns: dict[str, list], draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    is_quantized = any(tensor.quantization for tensor in op.outputs)  # the runtimes have these kernels in float only
    for name, pattern in () if is_quantized else patterns.get(op.type, ()):
        seen = _match_node(draft, pattern, op, operands, ())
        x: Any = seen and next(each for each in seen if isinstance(each, Value))
        if not seen or x.shape != op.outputs[0].shape:
            continue
        if name != "LAYER_NORM":
            options = {"approximate": "'TANH'" in repr(pattern)} if name == "GELU" else {}
            return [draft.apply(name, x, **options)]
        means = [each for each in seen if isinstance(each, Operation) and each.type == "MEAN"]
        if all(mean.outputs[0].shape == (*x.shape[:-1], 1) for mean in means):
            return [draft.apply(name, x, made_up(x, x.channels), made_up(x, x.channels), axis=len(x.shape) - 1)]
    return None


def _match(draft: Draft, pattern: Any, value: Value, seen: tuple) -> Optional[tuple]:
    """`seen` with the operations matched here and the value of X, or None."""
    if pattern == X:
        return (*seen, value) if all(value.id == each.id for each in seen if isinstance(each, Value)) else None
    if pattern == ANY:
        return seen if value.id == NO_ID else None
    if isinstance(pattern, float):
        return seen if abs((scalar(value) or 0) / pattern - 1) < 0.005 else None
    source = draft.source(value, pattern[0])
    return source and _match_node(draft, pattern, source[0], source[1], seen)


def _match_node(draft: Draft, pattern: tuple, op: Operation, operands: Any, seen: tuple) -> Optional[tuple]:
    if op.options.get("activation"):
        return None
    for order in (operands, operands[::-1]) if op.type in ("ADD", "MUL") else (operands,):
        found: Optional[tuple] = (*seen, op)
        for part, value in zip(pattern[1:], order):
            found = found and _match(draft, part, value, found)
        if found:
            return found
    return None


def as_one_kernel(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """Joins operators that a sweep times together as a file spells them, which is right whether or not they fuse."""
    if op.outputs and op.outputs[0].dtype != "float32":
        return None
    if op.type == "LAYER_NORM":
        return _with_its_sum(draft, op, operands)
    if op.type == "BATCH_MATMUL":
        return _with_its_transpose(draft, op, operands)
    if op.type == "MUL" and (seen := _match_node(draft, _ROOT_MEAN_SQUARE, op, operands, ())):
        x = next(each for each in seen if isinstance(each, Value))
        mean = next(each for each in seen if isinstance(each, Operation) and each.type == "MEAN")
        if mean.outputs[0].shape == (*x.shape[:-1], 1):
            return [draft.apply("SimplifiedLayerNormalization", x, made_up(x, x.channels))]
    return None


def _only_read_here(draft: Draft, value: Value, type: str) -> Any:
    return draft.source(value, type) if draft.readers[value.id] == 1 else None


def _with_its_sum(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """A runtime joins them only where it knows, before it runs, that both terms are sequences of one shape."""
    x, source = operands[0], _only_read_here(draft, operands[0], "ADD")
    if not source or len(x.shape) != 3 or op.options["axis"] != 2 or OPEN_SHAPES in source[0].options:
        return None
    terms = sorted(source[1], key=lambda term: term.id == NO_ID)
    if terms[0].shape != x.shape or terms[1].shape[-2:] != x.shape[1:]:
        return None
    return [draft.apply("SkipLayerNormalization", *terms, *[made_up(x, x.channels)] * 2)]


def _with_its_transpose(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    source, rank = _only_read_here(draft, operands[1], "TRANSPOSE"), len(operands[1].shape)
    if not source or op.options.get("adj_y") or source[0].inputs[1].ints != [*range(rank - 2), rank - 1, rank - 2]:
        return None
    return [draft.apply(op.type, operands[0], source[1][0], **{**op.options, "adj_y": True})]
