"""ONNX's arithmetic, movement and reduction operators, as the graph's own. Their tensors keep the file's shapes."""

from __future__ import annotations

from functools import reduce
from math import prod
from typing import Any, Callable, Optional

import numpy as np

from ..building import Value, fixed, ints, made_up, scalar
from ..graph import NO_ID, Tensor, constant
from ..lowering.idioms import OPEN_SHAPES
from ..operators.elementwise import ONNX_BINARY, ONNX_UNARY, broadcast
from ..operators.row import axis_of
from ..variants import FEW_VALUES
from .checked import MAX_KNOWN_VALUES
from .onnx_call import Call, Rule, is_inner
from .onnx_proto import dtype_of, literal

# The graph's operators that are ONNX's under another name. The writer uses these tables too.
UNARY = {
    **{name: name.upper() for name in ("Relu", "Elu", "Tanh", "Exp", "Log", "Sqrt", "Abs", "Neg", "Floor", "Ceil")},
    **{name: name.upper() for name in ("Round", "Sin", "Cos", "Sign", "Erf", "Softplus")},
    **{"Sigmoid": "LOGISTIC", "Not": "LOGICAL_NOT", "HardSigmoid": "HARD_SIGMOID", "HardSwish": "HARD_SWISH"},
    "LeakyRelu": "LEAKY_RELU",
    **{name: name for name in (*ONNX_UNARY, "IsNaN", "IsInf")},
}
BINARY = {
    **{name: name.upper() for name in ("Add", "Sub", "Mul", "Div", "Pow", "PRelu")},
    **{"Max": "MAXIMUM", "Min": "MINIMUM", "Mod": "FLOOR_MOD", "And": "LOGICAL_AND", "Or": "LOGICAL_OR"},
    **{name: name.upper() for name in ("Less", "Greater", "Equal")},
    **{"LessOrEqual": "LESS_EQUAL", "GreaterOrEqual": "GREATER_EQUAL"},
    **{name: name for name in ONNX_BINARY},
}
REDUCTIONS = {
    **{"ReduceMean": "MEAN", "ReduceSum": "SUM", "ReduceProd": "REDUCE_PROD"},
    **{"ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN"},
}


# What a converter puts before and after a sum, for each reduction that TFLite lacks.
_AROUND_A_SUM = {
    **{"ReduceL1": ("ABS", ""), "ReduceL2": ("SQUARE", "SQRT"), "ReduceSumSquare": ("SQUARE", "")},
    **{"ReduceLogSum": ("", "LOG"), "ReduceLogSumExp": ("EXP", "LOG")},
}


def _unary(type: str) -> Callable[..., Value]:
    return lambda call, x: call.draft.apply(type, x)


def _binary(type: str) -> Callable[..., Value]:
    return lambda call, *operands: reduce(lambda x, y: call.draft.apply(type, x, y), operands)


def _power(call: Call, x: Value, y: Value) -> Value:
    """Runtimes multiply for a square or a cube, which is many times quicker."""
    if scalar(y) not in (2, 3):
        return call.draft.apply("POW", x, y)
    square = call.draft.apply("MUL", x, x) if x.id == NO_ID else call.draft.apply("SQUARE", x)
    return square if scalar(y) == 2 else call.draft.apply("MUL", x, square)


def _clip(call: Call, x: Value, low: Optional[Value] = None, high: Optional[Value] = None) -> Value:
    """All constant bounds take the same time, so RELU6 stands for any."""
    if x.tensor.dtype.startswith("float") and not x.tensor.is_known and all(b.id == NO_ID for b in (low, high) if b):
        return call.draft.apply("RELU6", x)
    x = call.draft.apply("MAXIMUM", x, low) if low else x
    return call.draft.apply("MINIMUM", x, high) if high else x


def _cast(call: Call, x: Value, like: Optional[Value] = None) -> Value:
    dtype = like.tensor.dtype if like else dtype_of(call.attributes["to"])
    return x if dtype == x.tensor.dtype else call.draft.apply("CAST", x, dtype=dtype)


def _reshape(call: Call, x: Value, given: Optional[Value] = None) -> Value:
    keeps = not call.get("allowzero")
    shape = [x.shape[i] if size == 0 and keeps else size for i, size in enumerate(call.numbers("shape", given))]
    if -1 in shape:
        shape[shape.index(-1)] = x.tensor.size // max(-prod(shape), 1)
    return call.draft.reshape(x, shape)


def _flatten(call: Call, x: Value) -> Value:
    axis = call.get("axis", 1)
    return call.draft.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _squeeze(call: Call, x: Value, given: Optional[Value] = None) -> Value:
    axes = {axis_of(axis, len(x.shape)) for axis in call.numbers("axes", given)}
    return call.draft.reshape(x, [size for i, size in enumerate(x.shape) if (i not in axes if axes else size != 1)])


def _unsqueeze(call: Call, x: Value, given: Optional[Value] = None) -> Value:
    axes, sizes = call.numbers("axes", given), iter(x.shape)
    rank = len(x.shape) + len(axes)
    added = {axis_of(axis, rank) for axis in axes}
    return call.draft.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def _concat(call: Call, *operands: Value) -> Value:
    parts = [value for value in operands if value.tensor.size] or operands[:1]
    return parts[0] if len(parts) == 1 else call.draft.apply("CONCATENATION", *parts, axis=call.axis(parts[0], 1))


def _split(call: Call, x: Value, given: Optional[Value] = None) -> list[Value]:
    axis = call.axis(x, 0)
    each = -(-x.shape[axis] // call.outputs)
    sizes = call.numbers("split", given) or [min(each, x.shape[axis] - each * i) for i in range(call.outputs)]
    if x.tensor.is_known:
        parts = np.split(x.tensor.values, np.cumsum(sizes)[:-1], axis)
        return [fixed(constant(part, x.tensor.dtype)) for part in parts]
    return call.draft.apply_all("SPLIT_V", x, ints(sizes), ints(axis), num_splits=len(sizes))


def _slice(call: Call, x: Value, *given: Optional[Value]) -> Value:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (call.numbers(name, each) for name, each in zip(names, (*given, *[None] * 4)))
    spans = [range(size) for size in x.shape]
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts)):
        spans[axis] = spans[axis][start:end:step]
    if spans == [range(size) for size in x.shape]:
        return x
    first = ints([span.start for span in spans])
    if all(span.step == 1 for span in spans):
        return call.draft.apply("SLICE", x, first, ints([len(span) for span in spans]))
    stops = [-size - 1 if span.stop < 0 else min(span.stop, size) for span, size in zip(spans, x.shape)]
    return call.draft.apply("STRIDED_SLICE", x, first, ints(stops), ints([span.step for span in spans]))


def _pad(call: Call, x: Value, given: Optional[Value] = None, value: Any = None, axes: Optional[Value] = None) -> Value:
    pads, margins = call.numbers("pads", given), [(0, 0)] * len(x.shape)
    for axis, *pair in zip(axes.tensor.ints if axes else range(len(x.shape)), pads, pads[len(pads) // 2 :]):
        margins[axis] = pair[0], pair[1]
    if not any(pads):
        return x
    if call.get("mode", "constant") != "constant":
        return call.draft.apply("MIRROR_PAD", x, ints(margins))
    if scalar(value) or call.get("value"):
        return call.draft.apply("PADV2", x, ints(margins), made_up(x))
    return call.draft.apply("PAD", x, ints(margins))


def _expand(call: Call, x: Value, given: Value) -> Value:
    shape = broadcast(x.shape, tuple(given.tensor.ints))
    if x.tensor.is_known and prod(shape) <= MAX_KNOWN_VALUES:
        return fixed(constant(np.broadcast_to(x.tensor.values, shape), x.tensor.dtype))
    if prod(shape) == x.tensor.size:
        return call.draft.reshape(x, shape)
    return call.draft.apply(
        "BROADCAST_TO", call.draft.reshape(x, (*[1] * (len(shape) - len(x.shape)), *x.shape)), ints(shape)
    )


def _filled(call: Call, shape: Value) -> Value:
    value = call.get("value") or constant([0], "float32")
    return call.draft.apply("FILL", shape, fixed(value._replace(shape=())))


def _reduce(call: Call, x: Value, given: Optional[Value] = None) -> Value:
    axes = call.numbers("axes", given)
    if not axes and call.get("noop_with_empty_axes"):
        return x
    type = REDUCTIONS.get(call.type, "SUM")
    return call.draft.apply(type, x, ints(axes or range(len(x.shape))), keep_dims=bool(call.get("keepdims", 1)))


def _own_reduction(call: Call, x: Value, given: Optional[Value] = None) -> Any:
    axes = call.numbers("axes", given) or ([] if call.get("noop_with_empty_axes") else list(range(len(x.shape))))
    call = call._replace(attributes={**call.attributes, "axes": axes})
    return call.keep(x, spelled=_as_sum) if axes and x.tensor.size > FEW_VALUES else _as_sum(call, x)


def _as_sum(call: Call, x: Value) -> Value:
    before, after = _AROUND_A_SUM[call.type]
    total = _reduce(call, call.draft.apply(before, x) if before else x)
    return call.draft.apply(after, total) if after else total


def _mean(call: Call, *operands: Value) -> Value:
    return call.draft.apply("MUL", _binary("ADD")(call, *operands), made_up(operands[0]))


def _gather_slices(call: Call, x: Value, indices: Value) -> Value:
    return call.draft.apply("GATHER_ND", x, indices, batch_dims=call.get("batch_dims", 0))


def _named_type(call: Call) -> Optional[str]:
    return call.get("dtype") and dtype_of(call.get("dtype"))


def _one_hot(call: Call, indices: Value, depth: Value, values: Value) -> Value:
    on = made_up(values)
    return call.draft.apply("ONE_HOT", indices, ints(depth.tensor.ints[0]), on, on, axis=call.get("axis", -1))


def _position(call: Call, x: Value) -> Value:
    type, axis = "ARG_MAX" if call.type == "ArgMax" else "ARG_MIN", call.axis(x, 0)
    shape = (*x.shape[:axis], *([1] if call.get("keepdims", 1) else []), *x.shape[axis + 1 :])
    options = {
        "output_type": 2,
        "select_last_index": call.get("select_last_index", 0) if x.tensor.size > FEW_VALUES else 0,
    }
    return call.draft.reshape(call.draft.apply(type, x, ints(axis), dtype="int64", **options), shape)


def softmax(call: Call, x: Value) -> Any:
    """Before opset 13 it acts on all axes from one on."""
    draft = call.draft
    if call.get("opset", call.opset) < 13:
        axis = call.axis(x, 1 if len(x.shape) > 1 else 0)
        rows = draft.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
        return draft.reshape(_along_last(call, rows), x.shape)
    axis = call.axis(x, -1)
    if is_inner(x.shape, [axis]) and x.tensor.size > FEW_VALUES:
        return call.keep(x, type=call.type.replace("QLinear", ""), spelled=_between_transposes, axis=axis)[0]
    return _between_transposes(call, x)


def _along_last(call: Call, x: Value) -> Value:
    return call.draft.apply("LOG_SOFTMAX", x) if call.type == "LogSoftmax" else call.draft.apply("SOFTMAX", x, beta=1.0)


def _between_transposes(call: Call, x: Value) -> Value:
    order = _swapped_with_last(x, call.axis(x, -1))
    return call.draft.transpose(_along_last(call, call.draft.transpose(x, order)), order)


def _swapped_with_last(x: Value, axis: int) -> list[int]:
    order = list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    return order


def _top(call: Call, x: Value, count: Optional[Value] = None) -> list[Value]:
    order = _swapped_with_last(x, call.axis(x, -1))
    x, kept = call.draft.transpose(x, order), ints(count.tensor.ints[0] if count else call.get("k"))
    shape = (*x.shape[:-1], kept.tensor.ints[0])
    found = call.draft.apply_all("TOPK_V2", x, kept, shapes=[shape] * 2)
    return [call.draft.transpose(value, order) for value in (found[0], Value(found[1].id, Tensor(shape, "int64")))]


OPERATORS: dict[str, Rule] = {
    **{name: _unary(type) for name, type in UNARY.items()},
    **{name: _binary(type) for name, type in BINARY.items()},
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Selu": _unary("ELU"),
    **dict.fromkeys(("Swish", "QuickGelu"), _unary("SWISH")),
    **dict.fromkeys(("Identity", "Dropout"), lambda call, x, *_: x),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("Softmax", "LogSoftmax"), softmax),
    "Constant": lambda call: fixed(literal(next(iter(call.attributes.values())))),
    "ConstantOfShape": _filled,
    "Shape": lambda call, x: fixed(constant(x.shape[call.get("start") : call.get("end")], "int64")),
    "Size": lambda call, x: fixed(constant(x.tensor.size, "int64")),
    "Range": lambda call, *operands: call.draft.apply("RANGE", *operands),
    "Add": lambda call, x, y: call.draft.apply("ADD", x, y, **({OPEN_SHAPES: True} if call.has_open_shapes else {})),
    "Sum": _binary("ADD"),
    "Pow": _power,
    "Reciprocal": lambda call, x: call.draft.apply("DIV", fixed(constant(1, x.tensor.dtype)), x),
    "Gelu": lambda call, x: call.draft.apply("GELU", x, approximate=call.get("approximate") == "tanh"),
    "Mish": lambda call, x: call.draft.apply("MUL", x, call.draft.apply("TANH", call.draft.apply("SOFTPLUS", x))),
    "Clip": _clip,
    "Where": lambda call, *operands: call.draft.apply("SELECT_V2", *operands),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda call, x: call.draft.transpose(x, call.get("perm") or range(len(x.shape))[::-1]),
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": lambda call, x, indices: call.draft.apply("GATHER", x, indices, axis=call.axis(x, 0)),
    "Expand": _expand,
    "Tile": lambda call, x, times: call.draft.apply("TILE", x, times),
    "CumSum": lambda call, x, axis: call.draft.apply("CUMSUM", x, ints(axis.tensor.ints[0])),
    **dict.fromkeys(_AROUND_A_SUM, _own_reduction),
    "Mean": _mean,
    "GatherND": _gather_slices,
    "OneHot": _one_hot,
    "EyeLike": lambda call, x: call.keep(x, outputs=[Tensor(x.shape, _named_type(call) or x.tensor.dtype)]),
    "BitCast": lambda call, x: call.keep(x, outputs=[Tensor(x.shape, dtype_of(call.attributes["to"]))]),
    "TopK": _top,
}
