"""Arithmetic, activations and changes of type."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from host.catalog.draw import Draw
from host.catalog.entry import EACH_WIDTH, FLOAT, NO_UINT8, USUAL, WHOLE, Entry
from predictor import Value
from predictor.builder import Network
from predictor.building import factors, operation
from predictor.graph import Constant, Shape, Tensor
from predictor.operators import OPERATORS
from predictor.operators.elementwise import ONNX_ONLY, ONNX_UNARY
from predictor.precision import ACTIVATION_SCALES

_COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
_UP_TO_FOUR = (1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4)  # several kernels take no higher rank


_OPTIONS: dict[str, Callable[[Draw], dict[str, Any]]] = {
    "FAKE_QUANT": lambda _: {"min": -6.0, "max": 6.0, "num_bits": 8},
    "BUCKETIZE": lambda draw: {"boundaries": tuple(sorted(draw.random() for _ in range(draw.size(2, 100))))},
}


def _partner(draw: Draw, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`: the same, a scalar, one for each channel or row, or any other."""
    kind = draw.pick({"same": 42, "scalar": 14, "channels": 28, "rows": 10, "any": 6})
    if kind == "channels":
        return draw.choice((shape[-1:], (1,) * (len(shape) - 1) + shape[-1:]))
    if kind == "any":
        return tuple(draw.choice((1, size)) for size in shape)
    return {"same": shape, "scalar": draw.choice(((), (1,))), "rows": (*shape[:-1], 1)}[kind]


def _binary(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(ranks=_UP_TO_FOUR)
    x, other = draw.feed(net, shape), _partner(draw, shape)
    y: Value | Tensor
    if x.tensor.dtype in (*WHOLE, "uint32"):  # never zero, for the sake of divisions
        y = Tensor(other, x.tensor.dtype, Constant(low=1, high=9))
    elif x.tensor.dtype == "float32" and draw.chance(0.1 if other == shape else 0.5):
        y = factors(*other)
    else:
        y = draw.feed(net, other)
    if operator in ("ADD", "SUB") and draw.precision in ("int8", "uint8") and draw.chance(0.06):
        tiny = ACTIVATION_SCALES[draw.precision]._replace(scale=0.05 / 2 ** draw.uniform(5, 18))
        net.apply(operator, x, net.input(*other, dtype=draw.precision, quantization=tiny))
        return
    if operator == "ATAN2":  # it does not broadcast
        y = draw.feed(net, shape)
    operands = (y, x) if x.tensor.dtype not in WHOLE and draw.chance(0.15) else (x, y)
    is_clamped = OPERATORS[operator].carries_activation and x.tensor.dtype not in WHOLE
    options = {"activation": draw.activation()} if is_clamped else {}
    net.apply(operator, *operands, **options)


def _prelu(net: Network, draw: Draw) -> None:
    x = draw.feed(net, draw.shape(ranks=(2, 4, 4, 4, 4, 4)))
    if draw.precision == "float32" and draw.chance(0.2):  # one slope for all values, or one for each
        net.apply("PRELU", x, factors(*draw.choice(((1,), x.shape))))
    else:
        net.activate(x, "prelu")


def _select(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(2e6, _UP_TO_FOUR)
    shapes = [shape] * 3 if operator == "SELECT" else [_partner(draw, shape), _partner(draw, shape), shape]
    if operator != "SELECT" and draw.chance(0.6):  # a mask replaces scores by a number, or chooses between two
        mask = draw.choice((shape, shape, (*[1] * len(shape[:-2]), *shape[-2:])))
        shapes = draw.choice(([mask, (), shape], [mask, (), shape], [mask, shape, ()], [shape, (), ()]))
    net.apply(operator, net.input(*shapes[0], dtype="bool"), draw.feed(net, shapes[1]), draw.feed(net, shapes[2]))


def _add_many(net: Network, draw: Draw) -> None:
    shape = draw.shape(2e6)
    net.apply("ADD_N", *(draw.feed(net, shape) for _ in range(draw.randint(2, 6))))


def _unary(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(ranks=_UP_TO_FOUR)
    if operator == "GELU":
        net.apply(operator, draw.feed(net, shape), approximate=draw.chance(0.3))
    elif operator in _OPTIONS:
        net.apply(operator, draw.feed(net, shape), **_OPTIONS[operator](draw))
    elif operator in ONNX_ONLY:
        net.apply(operator, draw.feed(net, shape))
    else:
        net.activate(draw.feed(net, shape), operator)


def _weights_shape(draw: Draw) -> Shape:
    filters, depth = (draw.channels(200, 1536) for _ in range(2))
    return draw.choice(((depth, filters), (depth, filters), (filters, 1, 1, depth), (filters, 3, 3, depth // 4 + 1)))


def _conversion(operator: str, net: Network, draw: Draw) -> None:
    source, dtype = draw.precision.split(">")
    shape = _weights_shape(draw) if draw.variant else draw.shape(ranks=_UP_TO_FOUR)
    x = net.input(*shape, dtype=source) if operator == "CAST" else draw.feed(net, shape)
    scale = None if operator == "CAST" else ACTIVATION_SCALES.get(dtype)
    if scale and source == dtype:
        scale = scale._replace(
            scale=scale.scale * 2 ** (draw.uniform(-12, 12) if draw.chance(0.4) else draw.uniform(-1, 1))
        )
    net.place(operation(operator, [x.tensor]).replace(outputs=(Tensor(shape, dtype, None, scale),)), (x.id,))


_BINARY_TERMS = ("runs inner:C", "runs", "smaller", "out rank", "out activation")
_MORE_TERMS = {"BUCKETIZE": ("out passes",), "DEQUANTIZE": ("out:C", "runs")}
_BINARY = {
    "ADD": ((*USUAL, *WHOLE), 0.035),
    "MUL": ((*USUAL, *WHOLE), 0.035),
    "SUB": ((*USUAL, *WHOLE), 0.004),
    "DIV": ((*NO_UINT8, "int32"), 0.002),
    "SQUARED_DIFFERENCE": (("float32", "int8"), 0.008),
    "MAXIMUM": ((*USUAL, "int32"), 0.002),
    "MINIMUM": (("float32", "int8"), 0.001),
    "POW": (("float32", "int32"), 0.001),
    **dict.fromkeys(("FLOOR_DIV", "FLOOR_MOD"), (("float32", "int32"), 0.0001)),
    **dict.fromkeys(_COMPARISONS, (FLOAT, 0.0001)),
    "EQUAL": ((*NO_UINT8, *WHOLE), 0.0003),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "Xor"), (("bool",), 0.0001)),
    **dict.fromkeys(("BITWISE_XOR", "RIGHT_SHIFT", "BitwiseAnd"), (("int32",), 0.0001)),
    "BitShift": (("uint32",), 0.0001),
    "ATAN2": (FLOAT, 0.0001),
}
_UNARY = {
    "LOGISTIC": (USUAL, 0.012),
    "HARD_SWISH": (("float32", "int8", "uint8"), 0.006),
    **dict.fromkeys(("RELU", "TANH", "LEAKY_RELU"), (USUAL, 0.002)),
    "RELU6": (USUAL, 0.0005),
    "GELU": (USUAL, 0.015),
    **dict.fromkeys(("EXP", "ABS", "RSQRT", "SQRT"), (NO_UINT8, 0.0005)),
    **dict.fromkeys(("ELU", "LOG", "RELU_N1_TO_1", "RELU_0_TO_1"), (("float32", "int8"), 0.0003)),
    **dict.fromkeys(("SQUARE", "SIN", "COS", "SIGN", "FLOOR", "CEIL", "ROUND"), (FLOAT, 0.0002)),
    "NEG": (("float32", "int32"), 0.0002),
    "LOGICAL_NOT": (("bool",), 0.0001),
    **dict.fromkeys(_OPTIONS, (FLOAT, 0.0001)),
    **dict.fromkeys(("REAL", "IMAG", "COMPLEX_ABS"), (("complex64",), 0.0001)),
    # TFLite has none of these, in any precision.
    **dict.fromkeys(("HARD_SIGMOID", "SWISH"), ((), 0.006)),
    **dict.fromkeys(("ERF", "SOFTPLUS"), ((), 0.0005)),
    **dict.fromkeys((name for name in (*ONNX_UNARY, "IsInf") if name != "BitwiseNot"), (FLOAT, 0.00003)),
    "IsNaN": (FLOAT, 0.002),
}
_CONVERSIONS = {
    "QUANTIZE": (
        "float32>int8 float32>uint8 float32>int16 int8>int8 uint8>uint8 "
        "int8>uint8 uint8>int8 int16>int16 int16>int8 int8>int16",
        0.004,
    ),
    "DEQUANTIZE": ("int8>float32 uint8>float32 int16>float32", 0.003),
    "CAST": (
        "bool>float32 int32>float32 int64>float32 uint8>float32 float32>float32 float32>int32 "
        "float32>uint8 float32>bool bool>int32 int64>int32 int32>int64 int32>bool float32>float16 float16>float32",
        0.0001,
    ),
}

ENTRIES = [
    *(Entry(name, partial(_binary, name), _BINARY_TERMS, *row) for name, row in _BINARY.items()),
    *(Entry(name, partial(_unary, name), _MORE_TERMS.get(name, ("out:C",)), *row) for name, row in _UNARY.items()),
    *(
        Entry(name, partial(_conversion, name), _MORE_TERMS.get(name, ("out:C",)), tuple(p.split()), s)
        for name, (p, s) in _CONVERSIONS.items()
    ),
    Entry("SELECT", partial(_select, "SELECT"), _BINARY_TERMS, EACH_WIDTH),
    Entry("SELECT_V2", partial(_select, "SELECT_V2"), _BINARY_TERMS, EACH_WIDTH, 0.006),
    Entry("PRELU", _prelu, _BINARY_TERMS, ("float32", "int8", "uint8"), 0.006),
    Entry("ADD_N", _add_many, ("out parts",), FLOAT, 0.0001),
]
