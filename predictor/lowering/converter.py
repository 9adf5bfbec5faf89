"""Lowers a graph from another framework as a converter to TFLite would."""

from __future__ import annotations

from typing import Any, Callable, Optional

from ..building import Value, fixed, ints, made_up, weights
from ..errors import ModelError
from ..graph import Graph, Operation, Tensor
from ..operators import OPERATORS
from ..operators.planar import GATES
from ..operators.row import Kind
from ..resolve import MAX_STEPS, TOO_MANY_STEPS
from .draft import Draft, rewrite
from .folding import LINEAR_LAYERS, again, fold, with_bias
from .idioms import recognise
from .transposes import as_pixels
from .types import retyped

_NODES_PER_GRU_STEP = 14
_CLAMPED = {name for name, row in OPERATORS.items() if row.carries_activation}


def for_tflite(graph: Graph) -> Graph:
    if any(_rule_of(node.op) for node in graph.nodes):
        graph = rewrite(graph, _by_rule)
    graph = retyped(graph, {"float16": "float32", "float64": "float32", "int64": "int32"})
    graph = fold(recognise(graph, ("HARD_SWISH", "GELU", "LAYER_NORM")), LINEAR_LAYERS, _CLAMPED)
    graph = fold(rewrite(graph, _spell_out), (), _CLAMPED)
    return as_pixels(graph) if graph.form == "planes" else graph


def _rule_of(op: Operation) -> Any:
    return (op.native or {}).get("rule")


def _by_rule(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """What is a variant to an ONNX runtime becomes ordinary operators, where TFLite has any that do its job."""
    rule = _rule_of(op)
    return rule(draft, operands) if rule else None


def _spell_out(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    spelling = _SPELLINGS.get(op.type)
    return spelling(draft, op, operands) if spelling else None


def _along(x: Value, axis: int) -> Value:
    return made_up(x, x.shape[axis], *(1,) * (len(x.shape) - axis - 1))


def _batch_norm(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    factor = _along(operands[0], op.options["axis"])
    return [draft.apply("ADD", draft.apply("MUL", operands[0], factor), factor)]


def _norm(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    x, first = operands[0], op.options.get("axis", 2)
    factor_shape = _along(x, 1).shape if op.type == "INSTANCE_NORM" else x.shape[first:]
    return [draft.spell_norm(x, range(first, len(x.shape)), factor_shape)]


def _softplus(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    return [draft.apply("LOG", draft.apply("ADD", draft.apply("EXP", operands[0]), made_up(operands[0])))]


def _root_mean_square(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    x = draft.apply("ADD", *operands[:2]) if op.type.startswith("Skip") else operands[0]
    mean = draft.apply("MEAN", draft.apply("MUL", x, x), ints([-1]), keep_dims=True)
    scaled = draft.apply("MUL", x, draft.apply("RSQRT", draft.apply("ADD", mean, made_up(x))))
    return [draft.apply("MUL", scaled, made_up(x, x.channels))]


def _skip_norm(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    return [draft.spell_norm(draft.apply("ADD", *operands[:2]), [-1], operands[0].shape[-1:])]


def _window(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    """Padding that is not TFLite's own becomes an operator, and a convolution gets the bias that XNNPACK needs."""
    options = dict(op.options)
    if options.pop("whole", False) and op.type == "AVERAGE_POOL_2D":
        return [draft.apply("MEAN", operands[0], ints((1, 2)), keep_dims=True)]
    pads = options.pop("pads", None)
    if pads:
        top, left, bottom, right = pads
        operands[0] = draft.apply("PAD", operands[0], ints(((0, 0), (top, bottom), (left, right), (0, 0))))
        options["padding"] = "valid"
    operands = operands if OPERATORS[op.type].bias is None else with_bias(op, operands)
    return again(draft, op.replace(options=options), operands)


def _lstm(draft: Draft, x: Value, units: int) -> Value:
    state = fixed(Tensor((x.shape[1], units), is_state=True))
    matrices = [fixed(weights(units, size, fan_in=size)) for size in (x.channels, units) for _ in range(4)]
    operands = (x, *matrices, *[None] * 3, *[fixed(weights(units))] * 4, None, None, state, state, *[None] * 4)
    return draft.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, activation="tanh", time_major=True)


def _gru(draft: Draft, x: Value, units: int) -> Value:
    """TFLite has no such operator, so its steps are unrolled."""

    def gates(source: Value) -> list[Value]:
        matrix, bias = fixed(weights(3 * units, source.channels)), fixed(weights(3 * units))
        return draft.apply_all("SPLIT", ints(1), draft.apply("FULLY_CONNECTED", source, matrix, bias), num_splits=3)

    if len(draft.nodes) + _NODES_PER_GRU_STEP * x.shape[0] > MAX_STEPS:
        raise ModelError(TOO_MANY_STEPS)
    steps = draft.apply_all("UNPACK", x, axis=0, num=x.shape[0])
    state, outputs = made_up(x, x.shape[1], units), []
    for step in steps:
        fresh, kept = gates(step), gates(state)
        update, reset = (draft.apply("LOGISTIC", draft.apply("ADD", a, b)) for a, b in zip(fresh[:2], kept))
        candidate = draft.apply("TANH", draft.apply("ADD", fresh[2], draft.apply("MUL", reset, kept[2])))
        state = draft.apply("ADD", candidate, draft.apply("MUL", update, draft.apply("SUB", state, candidate)))
        outputs.append(state)
    return draft.apply("PACK", *outputs, axis=0, values_count=len(outputs))


def _recurrent(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    steps, directions, batch, units = shape = op.outputs[0].shape
    layer = _lstm if op.type == "LSTM" else _gru
    runs = [draft.reshape(layer(draft, operands[0], units), (steps, 1, batch, units)) for _ in range(directions)]
    every = draft.apply("CONCATENATION", *runs, axis=1) if directions > 1 else runs[0]
    last = every if steps == 1 else draft.apply("SLICE", every, ints((steps - 1, 0, 0, 0)), ints((1, *shape[1:])))
    return [every, *[draft.reshape(last, shape[1:])] * (len(op.outputs) - 1)]


_SPELLINGS: dict[str, Callable[[Draft, Operation, list[Any]], list[Value]]] = {
    "BATCH_NORM": _batch_norm,
    "INSTANCE_NORM": _norm,
    "LAYER_NORM": _norm,
    "HARD_SIGMOID": lambda draft, _, operands: [draft.spell_hard_sigmoid(operands[0])],
    "SOFTPLUS": _softplus,
    "SkipLayerNormalization": _skip_norm,
    **dict.fromkeys(("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), _root_mean_square),
    "Celu": lambda draft, _, operands: [draft.apply("ELU", operands[0])],
    "IsNaN": lambda draft, _, operands: [draft.apply("NOT_EQUAL", operands[0], operands[0])],
    "SWISH": lambda draft, _, operands: [draft.spell_swish(operands[0])],
    **{name: _window for name, row in OPERATORS.items() if row.kind in (Kind.CONVOLUTION, Kind.POOL)},
    "TRANSPOSE_CONV": _window,
    **dict.fromkeys(GATES, _recurrent),
}
