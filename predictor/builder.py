"""Describes a network in a few lines, with no framework and no weights."""

from __future__ import annotations

from functools import lru_cache, wraps
from math import prod
from typing import Any, Callable, Optional, Sequence, Tuple, TypeVar, Union, cast

import numpy as np

from .building import GraphBuilder, Value, factors, operation, weights
from .errors import ModelError
from .graph import (
    ITEM_BYTES,
    NO_ID,
    Graph,
    Node,
    Operation,
    Quantization,
    Tensor,
    constant,
    format_shape,
)
from .operators import OPERATORS
from .precision import convert
from .resolve import MAX_ELEMENTS, MISFITS

Pair = Union[int, Tuple[int, int]]
Padding = Union[str, Pair]  # "same", "valid", or pixels on each side as in PyTorch
Layer = TypeVar("Layer", bound=Callable[..., Any])

# Activations that a converter merges into the layer before; any other is an operator of its own.
CARRIED_ACTIVATIONS = (None, "relu", "relu6")
_ACTIVATION_OPTIONS: dict[str, dict[str, Any]] = {"LEAKY_RELU": {"alpha": 0.1}, "SOFTMAX": {"beta": 1.0}}

# A search meets the same layers again and again, so each is made once. This holds about 20 MB at most.
_remember = lru_cache(maxsize=1 << 14)
_new = tuple.__new__  # a named tuple's own constructor is a third of a layer's whole time
# Candidates share these tuples of IDs, which spares the garbage collector two objects in three.
_alone = _remember(lambda value: (value,))
_with_weights = _remember(lambda value: (value, NO_ID, NO_ID))


def _checked_operation(type: str, inputs: Sequence[Optional[Tensor]], **options: Any) -> Operation:
    if type not in OPERATORS:
        raise ModelError(f"there is no operator named {type}\n  Operators go by TFLite's names, such as CONV_2D.")
    try:
        op = operation(type, inputs, **options)
        for shape in (tensor.shape for tensor in op.outputs if tensor.shape):
            if min(shape) < 1 or prod(shape) > MAX_ELEMENTS or isinstance(sum(shape), float):
                raise ValueError(f"its output would be {shape}")
    except MISFITS as error:
        operands = ", ".join(format_shape(tensor.shape) for tensor in inputs if tensor is not None)
        raise ModelError(f"{type} does not fit its operands ({operands}): {error}") from error
    return op


def _layer(method: Layer) -> Layer:
    """Arguments of the wrong kind fail somewhere inside; checking each beforehand would slow every search."""

    @wraps(method)
    def checked(*args: Any, **named: Any) -> Any:
        try:
            return method(*args, **named)
        except MISFITS as error:
            next_step = "Layers take Values of the same Network, and sizes are whole numbers or tuples of them."
            raise ModelError(f"{method.__name__} cannot take these arguments: {error}\n  {next_step}") from error

    return cast(Layer, checked)


def _count(value: Any, what: str) -> int:
    """A search's arithmetic often gives 48.0 or a numpy integer."""
    if not 1 <= value <= MAX_ELEMENTS or value != int(value):
        raise ModelError(f"{what} must be a whole number of at least 1, not {value}")
    return int(value)


def _pair(value: Pair) -> tuple[int, int]:
    down, across = value if isinstance(value, tuple) else (value, value)
    return _count(down, "a kernel, stride or dilation"), _count(across, "a kernel, stride or dilation")


def _padding(name: str) -> str:
    if str(name).lower() not in ("same", "valid"):
        raise ModelError(f"there is no padding named {name}\n  It is same, valid, or a number of pixels.")
    return name.lower()


@_remember
def _conv(x: Tensor, channels: int, kernel: Pair, groups: Optional[int], bias: bool, *how: Any) -> Operation:
    """No `groups` means a depthwise convolution."""
    (height, width), (stride, dilation, padding, activation) = _pair(kernel), how
    if len(x.shape) != 4:
        raise ModelError(f"a convolution takes (batch, height, width, channels), not {format_shape(x.shape)}")
    channels, groups = _count(channels, "the number of channels"), None if groups is None else _count(groups, "groups")
    padding = _padding(padding)
    if groups and (x.shape[-1] % groups or channels % groups):
        raise ModelError(f"{groups} groups do not divide {x.shape[-1]} input and {channels} output channels")
    depth = x.shape[-1] // groups if groups else 1
    shape = (channels, height, width, depth) if groups else (1, height, width, channels)
    inputs = (x, weights(*shape, fan_in=height * width * depth), weights(channels) if bias else None)
    options = {"stride": _pair(stride), "dilation": _pair(dilation), "padding": padding, "activation": activation}
    if groups:
        return _checked_operation("CONV_2D", inputs, **options)
    return _checked_operation("DEPTHWISE_CONV_2D", inputs, depth_multiplier=channels // x.shape[-1], **options)


@_remember
def _dense(x: Tensor, units: int, bias: bool, activation: Optional[str]) -> Operation:
    units = _count(units, "the number of units")
    inputs = (x, weights(units, x.shape[-1], fan_in=x.shape[-1]), weights(units) if bias else None)
    return _checked_operation("FULLY_CONNECTED", inputs, activation=activation, keep_num_dims=len(x.shape) > 2)


@_remember
def _add(x: Tensor, y: Tensor, activation: Optional[str]) -> Operation:
    return _checked_operation("ADD", (x, y), activation=activation)


@_remember
def _plain(type: str, tensors: tuple[Tensor, ...], ints: Any = None, **options: Any) -> Operation:
    if ints is not None and np.any(np.floor(ints) != ints):
        raise ModelError(f"{type} takes whole numbers, not {ints}")
    return _checked_operation(type, tensors if ints is None else (*tensors, constant(ints)), **options)


class Network(GraphBuilder):
    """Layers take and return Values. Images are (batch, height, width, channels).

    An `activation` is relu, relu6, swish, sigmoid, hard_sigmoid, prelu, or a one-input operator such as hard_swish.
    """

    apply_all = _layer(GraphBuilder.apply_all)

    def _operation(self, type: str, inputs: Sequence[Any], **options: Any) -> Operation:
        return _checked_operation(type, inputs, **options)

    @_layer
    def input(self, *shape: int, dtype: str = "float32", quantization: Optional[Quantization] = None) -> Value:
        shape = tuple([_count(size, "an input's dimension") for size in shape])
        if dtype not in ITEM_BYTES:
            raise ModelError(f"there is no type named {dtype}\n  The types are: {', '.join(ITEM_BYTES)}.")
        return self.feed(f"input{len(self.ports)}", Tensor(shape, dtype, None, quantization))

    @_layer
    def graph(self, *outputs: Value, precision: str = "float32") -> Graph:
        return convert(Graph(tuple(self.nodes), tuple(self.ports), tuple(value.id for value in outputs)), precision)

    def place(self, op: Operation, inputs: tuple[int, ...], activation: Optional[str] = None) -> Value:
        """Appends an operation with one output, and `activation` after it unless the operation carries it."""
        self.last_id = output = self.last_id + 1
        self.nodes.append(_new(Node, (op, inputs, _alone(output), "")))
        value = _new(Value, (output, op.outputs[0]))
        if activation is None or activation in CARRIED_ACTIVATIONS:
            return value
        if activation.lower() in CARRIED_ACTIVATIONS:  # or it would become an operator of its own, unnoticed
            raise ModelError(f"the activation {activation} is spelled {activation.lower()}")
        return self.activate(value, activation)

    @_layer
    def conv(
        self,
        x: Value,
        channels: int,
        kernel: Pair = 1,
        stride: Pair = 1,
        activation: Optional[str] = None,
        *,
        dilation: Pair = 1,
        groups: int = 1,
        padding: Padding = "same",
        bias: bool = True,
    ) -> Value:
        if not isinstance(padding, str):
            x, padding = self._with_margins(x, padding, kernel, stride, dilation)
        carried = activation if activation in CARRIED_ACTIVATIONS else None
        op = _conv(x.tensor, channels, kernel, groups, bias, stride, dilation, padding, carried)
        return self.place(op, _with_weights(x.id), activation)

    @_layer
    def depthwise(
        self,
        x: Value,
        kernel: Pair = 3,
        stride: Pair = 1,
        activation: Optional[str] = None,
        *,
        dilation: Pair = 1,
        multiplier: int = 1,
        padding: Padding = "same",
    ) -> Value:
        if not isinstance(padding, str):
            x, padding = self._with_margins(x, padding, kernel, stride, dilation)
        carried = activation if activation in CARRIED_ACTIVATIONS else None
        op = _conv(x.tensor, x.tensor.shape[-1] * multiplier, kernel, None, True, stride, dilation, padding, carried)
        return self.place(op, _with_weights(x.id), activation)

    @_layer
    def dense(self, x: Value, units: int, activation: Optional[str] = None, *, bias: bool = True) -> Value:
        """Acts on the last axis."""
        op = _dense(x.tensor, units, bias, activation if activation in CARRIED_ACTIVATIONS else None)
        return self.place(op, (x.id, NO_ID, NO_ID), activation)

    @_layer
    def add(self, x: Value, y: Value, activation: Optional[str] = None) -> Value:
        op = _add(x.tensor, y.tensor, activation if activation in CARRIED_ACTIVATIONS else None)
        return self.place(op, (x.id, y.id), activation)

    @_layer
    def mul(self, x: Value, y: Value) -> Value:
        return self.place(_plain("MUL", (x.tensor, y.tensor)), (x.id, y.id))

    @_layer
    def matmul(self, x: Value, y: Value, transpose_y: bool = False) -> Value:
        return self.place(_plain("BATCH_MATMUL", (x.tensor, y.tensor), adj_y=transpose_y), (x.id, y.id))

    @_layer
    def activate(self, x: Value, activation: Optional[str]) -> Value:
        if activation is None:
            return x
        if activation == "swish":
            return self.spell_swish(x)
        if activation == "hard_sigmoid":
            return self.spell_hard_sigmoid(x)
        if activation == "prelu":
            return self.apply("PRELU", x, factors(*(1,) * (len(x.shape) - 2), x.channels))
        type = "LOGISTIC" if activation == "sigmoid" else activation.upper()
        return self.place(_plain(type, (x.tensor,), **_ACTIVATION_OPTIONS.get(type, {})), (x.id,))

    @_layer
    def max_pool(self, x: Value, window: Pair = 2, stride: Optional[Pair] = None, padding: Padding = "same") -> Value:
        return self._pool("MAX_POOL_2D", x, window, stride, padding)

    @_layer
    def average_pool(
        self, x: Value, window: Pair = 2, stride: Optional[Pair] = None, padding: Padding = "same"
    ) -> Value:
        return self._pool("AVERAGE_POOL_2D", x, window, stride, padding)

    def _pool(self, type: str, x: Value, window: Pair, stride: Optional[Pair], padding: Padding) -> Value:
        stride = window if stride is None else stride
        if not isinstance(padding, str):
            x, padding = self._with_margins(x, padding, window, stride, 1)
        op = _plain(type, (x.tensor,), window=_pair(window), stride=_pair(stride), padding=_padding(padding))
        return self.place(op, (x.id,))

    def _with_margins(self, x: Value, pixels: Pair, window: Pair, stride: Pair, dilation: Pair) -> tuple[Value, str]:
        """As converters do it: margins that "same" or "valid" does not give become a PAD before the layer."""
        down, across = pixels if isinstance(pixels, tuple) else (pixels, pixels)
        if min(down, across) < 0:
            raise ModelError(f"padding cannot be {pixels}\n  It is same, valid, or a number of pixels.")
        if not down and not across:
            return x, "valid"
        overhang = tuple((taps - 1) * gap for taps, gap in zip(_pair(window), _pair(dilation)))
        if _pair(stride) == (1, 1) and overhang == (2 * down, 2 * across):
            return x, "same"
        return self.pad(x, (0, 0), (down, down), (across, across), (0, 0)), "valid"

    @_layer
    def mean(self, x: Value, axes: Sequence[int] = (1, 2), keep_dims: bool = False) -> Value:
        """By default, a global average pool."""
        return self.place(_plain("MEAN", (x.tensor,), tuple(axes), keep_dims=keep_dims), (x.id, NO_ID))

    @_layer
    def pad(self, x: Value, *margins: tuple[int, int]) -> Value:
        """Zeros before and after, one pair for each axis."""
        return self.place(_plain("PAD", (x.tensor,), margins), (x.id, NO_ID))

    @_layer
    def reshape(self, x: Value, *shape: int) -> Value:
        return self.place(_plain("RESHAPE", (x.tensor,), shape), (x.id, NO_ID))

    @_layer
    def transpose(self, x: Value, *order: int) -> Value:
        return self.place(_plain("TRANSPOSE", (x.tensor,), order), (x.id, NO_ID))

    @_layer
    def resize(self, x: Value, height: int, width: int, bilinear: bool = True) -> Value:
        type = "RESIZE_BILINEAR" if bilinear else "RESIZE_NEAREST_NEIGHBOR"
        return self.place(_plain(type, (x.tensor,), (height, width), half_pixel_centers=True), (x.id, NO_ID))

    @_layer
    def concat(self, values: Sequence[Value], axis: int = -1) -> Value:
        op = _plain("CONCATENATION", tuple(value.tensor for value in values), axis=axis)
        return self.place(op, tuple(value.id for value in values))

    @_layer
    def normalize(self, x: Value, axes: Sequence[int] = (-1,)) -> Value:
        """Layer norm, or instance norm with axes (1, 2), spelled out as converters emit it."""
        return self.spell_norm(x, axes, (x.channels,))
