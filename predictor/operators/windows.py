"""Operators that slide a window over an image: convolutions, pools and resizes."""

from __future__ import annotations

from functools import lru_cache, partial

from ..graph import Operation, Options, Shape
from .row import Kind, Operands, Operator, Quantities, activation, alignment, given_shape, operand, runs_of

ONE = (1, 1)
AFTER_PRODUCT = "after_product"  # an option that `lowering/neighbours.py` gives a depthwise layer


def _slide(image: Shape, window: Shape, options: Options, channels: int) -> list[Shape]:
    batch, height, width, _ = image
    sizes = []
    for size, taps, stride, dilation in zip(
        (height, width), window, options.get("stride", ONE), options.get("dilation", ONE)
    ):
        reach = 1 if options.get("padding", "same") == "same" else (taps - 1) * dilation + 1
        if size < reach:
            raise ValueError(f"its window of {reach} is larger than its input of {size}")
        sizes.append((size - reach) // stride + 1)
    return [(batch, *sizes, channels)]


def _conv_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, weights = inputs[0].shape, inputs[1].shape
    if image[-1] % weights[3]:
        raise ValueError(f"its weights take {weights[3]} channels, not {image[-1]}")
    return _slide(image, weights[1:3], options, weights[0])


def _depthwise_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, weights = inputs[0].shape, inputs[1].shape
    if weights[3] % image[-1]:
        raise ValueError(f"its weights take {weights[3]} channels, not {image[-1]}")
    return _slide(image, weights[1:3], options, weights[3])


def _pool_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return _slide(inputs[0].shape, options["window"], options, inputs[0].shape[-1])


def _resize_shapes(inputs: Operands, options: Options) -> list[Shape]:
    batch, _, _, channels = inputs[0].shape
    height, width = inputs[1].ints
    return [(batch, height, width, channels)]


def _image(op: Operation, source: int = 0) -> Quantities:
    batch, height, width, channels = op.outputs[0].shape
    _, in_height, in_width, _ = op.inputs[source].shape
    return {
        "rows": batch * height * width,
        "lines": batch * height,
        "width": width,
        "in_rows": batch * in_height * in_width,
        "alignment": alignment(channels),
    }


def _window(op: Operation, window: Shape, source: int = 0) -> Quantities:
    stride, dilation = op.options.get("stride", ONE), op.options.get("dilation", ONE)
    quantities = _image(op, source)
    quantities["window"] = window[0] * window[1]
    quantities["window_height"] = window[0]
    quantities["stride"] = stride[0] * stride[1]
    quantities["dilation"] = dilation[0] * dilation[1]
    quantities["activation"] = activation(op)
    return quantities


def _filter(op: Operation, source: int = 0, bias: int = 2) -> Quantities:
    weights = op.inputs[1]
    quantities = _window(op, weights.shape[1:3], source)
    quantities["bias"] = operand(op.inputs, bias) is not None
    # The pixels at both ends of each line whose window reaches into the padding, which some kernels take one by one.
    reach = (weights.shape[2] - 1) * op.options.get("dilation", ONE)[1] * (op.options.get("padding") != "valid")
    quantities["edge_rows"] = quantities["lines"] * min(reach // op.options.get("stride", ONE)[1], quantities["width"])
    quantities["per_channel"] = weights.quantization is not None and weights.quantization.axis is not None
    return quantities


def _conv(op: Operation) -> Quantities:
    filters, _, _, depth = op.inputs[1].shape
    groups = op.inputs[0].shape[3] // depth
    quantities = _filter(op)
    quantities["groups"] = groups
    quantities["filters"] = filters // groups
    quantities["depth"] = depth
    quantities["taps"] = _taps(op, op.inputs[1].shape[1:3])
    quantities["patch"] = depth * quantities["window"]
    quantities["pointwise"] = quantities["window"] == 1 and quantities["stride"] == 1
    return quantities


@lru_cache(maxsize=4096)
def _inside(size: int, out: int, taps: int, stride: int, dilation: int) -> float:
    """How many of a window's taps fall inside the image, on average over one axis."""
    before = max((out - 1) * stride + (taps - 1) * dilation + 1 - size, 0) // 2
    outside = 0
    for tap in range(min(taps, 64)):  # longer windows are rare, and this bounds the time for any file
        offset = tap * dilation - before
        first, last = max(-(offset // stride), 0), min((size - 1 - offset) // stride, out - 1)
        outside += out - max(last - first + 1, 0)
    return taps - outside / max(out, 1)


def _taps(op: Operation, window: Shape) -> float:
    """The window without what falls on padding, which plain loops skip."""
    if op.options.get("padding", "same") == "valid" or window == ONE:
        return window[0] * window[1]
    image, out = op.inputs[0].shape, op.outputs[0].shape
    stride, dilation = op.options.get("stride", ONE), op.options.get("dilation", ONE)
    down = _inside(image[1], out[1], window[0], stride[0], dilation[0])
    return down * _inside(image[2], out[2], window[1], stride[1], dilation[1])


def _depthwise(op: Operation) -> Quantities:
    quantities = _filter(op)
    quantities["depth"] = op.inputs[0].shape[3]
    quantities["multiplier"] = op.outputs[0].shape[3] // op.inputs[0].shape[3]
    quantities["taps"] = _taps(op, op.inputs[1].shape[1:3])
    quantities["after_product"] = AFTER_PRODUCT in op.options
    return quantities


def _transpose_conv(op: Operation) -> Quantities:
    quantities = _filter(op, source=2, bias=3)
    quantities["depth"] = op.inputs[1].shape[3]
    quantities["in_lines"] = op.inputs[2].shape[0] * op.inputs[2].shape[1]
    quantities["in_width"] = op.inputs[2].shape[2]
    quantities["overlap"] = quantities["window"] / quantities["stride"]
    return quantities


def _pool(op: Operation) -> Quantities:
    quantities = _window(op, op.options["window"])
    quantities["taps"] = _taps(op, op.options["window"])
    quantities["whole"] = op.outputs[0].shape[1:3] == ONE
    quantities["line"] = "line" in op.options
    quantities["padded"] = quantities["taps"] < quantities["window"]
    return quantities


def _resize(op: Operation) -> Quantities:
    quantities = _image(op)
    quantities["zoom"] = quantities["rows"] / max(quantities["in_rows"], 1)
    quantities["sampling"] = 1 if op.options.get("half_pixel_centers") else 2 if op.options.get("align_corners") else 0
    return quantities


def _blocks(op: Operation) -> Quantities:
    """Moves between space and batch or depth copy one run of channels at a time."""
    inner = min(op.inputs[0].shape[-1], op.outputs[0].shape[-1]) * op.options.get("block_size", 1)
    return runs_of(op.outputs[0].size, inner)


def _space_to_batch_shapes(inputs: Operands, options: Options) -> list[Shape]:
    batch, *space, channels = inputs[0].shape
    for axis, (block, margins) in enumerate(zip(inputs[1].ints, inputs[2].values.tolist())):
        space[axis] = (space[axis] + sum(margins)) // block
        batch *= block
    return [(batch, *space, channels)]


def _batch_to_space_shapes(inputs: Operands, options: Options) -> list[Shape]:
    batch, *space, channels = inputs[0].shape
    for axis, (block, margins) in enumerate(zip(inputs[1].ints, inputs[2].values.tolist())):
        space[axis] = space[axis] * block - sum(margins)
        batch //= block
    return [(batch, *space, channels)]


def _depth_to_space_shapes(inputs: Operands, options: Options) -> list[Shape]:
    (batch, height, width, channels), block = inputs[0].shape, options["block_size"]
    return [(batch, height * block, width * block, channels // block**2)]


def _space_to_depth_shapes(inputs: Operands, options: Options) -> list[Shape]:
    (batch, height, width, channels), block = inputs[0].shape, options["block_size"]
    return [(batch, height // block, width // block, channels * block**2)]


_on_image = partial(Operator, reads_pixels=True)
_convolution = partial(_on_image, kind=Kind.CONVOLUTION, weights=(1,), bias=2, carries_activation=True)
_POOL = _on_image(_pool_shapes, _pool, kind=Kind.POOL, keeps_scale=True, carries_activation=True)
_RESIZE = _on_image(_resize_shapes, _resize, kind=Kind.RESIZE, keeps_scale=True)

OPERATORS = {
    "CONV_2D": _convolution(_conv_shapes, _conv, mixes_channels=True, weight_axis=0),
    "DEPTHWISE_CONV_2D": _convolution(_depthwise_shapes, _depthwise, weight_axis=3),
    "TRANSPOSE_CONV": _on_image(given_shape(0), _transpose_conv, data=2, weights=(1,), bias=3, weight_axis=0),
    "MAX_POOL_2D": _POOL,
    "AVERAGE_POOL_2D": _POOL,
    "L2_POOL_2D": _on_image(_pool_shapes, _pool, integer_kernels=()),
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE,
    "SPACE_TO_BATCH_ND": _on_image(_space_to_batch_shapes, _blocks, keeps_scale=True, only_moves=True),
    "BATCH_TO_SPACE_ND": _on_image(_batch_to_space_shapes, _blocks, keeps_scale=True, only_moves=True),
    "DEPTH_TO_SPACE": _on_image(_depth_to_space_shapes, _blocks, keeps_scale=True, only_moves=True),
    "SPACE_TO_DEPTH": _on_image(_space_to_depth_shapes, _blocks, keeps_scale=True, only_moves=True),
}
