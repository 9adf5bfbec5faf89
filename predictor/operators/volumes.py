"""Windows in any number of dimensions, and the other operators that sample an image at places that they work out.

ONNX's own keep the file's layout, with the channels second.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import NamedTuple

from ..graph import Operation, Options, Shape
from .row import Operands, Operator, Quantities, given_shape, operand

WINDOW = "auto_pad kernel_shape pads strides dilations"
_CHANNEL_BLOCK = 16  # the widest that a processor has


class Placement(NamedTuple):
    """Of a window along each axis, from an ONNX node's attributes."""

    sizes: list[int]  # of the output
    pads: list[int]  # before each axis, and then after each
    same_pads: list[int]  # what the padding named "same" would be


def _steps(attributes: Options, rank: int) -> tuple[list[int], list[int], list[int]]:
    """The strides, the dilations and the margins."""
    strides, dilations = (list(attributes.get(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = list(attributes.get("pads") or [0] * 2 * rank)
    if min(*strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("its window, stride, dilation or padding is too small")
    return strides, dilations, pads


def placement(space: Shape, window: Shape, attributes: Options) -> Placement:
    rank = len(space)
    (strides, dilations, pads), sizes, same = _steps(attributes, rank), [], [0] * 2 * rank
    for axis, size in enumerate(space):
        reach, step = (window[axis] - 1) * dilations[axis] + 1, strides[axis]
        total = max((-(-size // step) - 1) * step + reach - size, 0)
        same[axis::rank] = total // 2, total - total // 2
        if str(attributes.get("auto_pad")).startswith("SAME"):
            pads[axis::rank] = same[axis::rank]
        room = size + sum(pads[axis::rank]) - reach
        if attributes.get("ceil_mode") and room % step and (room // step + 1) * step < size + pads[axis]:
            pads[axis + rank] += -room % step
            room += -room % step
        if room < 0:
            raise ValueError(f"its window of {reach} is larger than its input of {size}")
        sizes.append(room // step + 1)
    return Placement(sizes, pads, same)


def spread_sizes(space: Shape, window: Shape, attributes: Options) -> list[int]:
    """The sizes that a transposed convolution gives."""
    rank = len(space)
    (strides, dilations, pads), more = _steps(attributes, rank), attributes.get("output_padding") or [0] * rank
    if attributes.get("output_shape"):
        return list(attributes["output_shape"][-rank:])
    if str(attributes.get("auto_pad")).startswith("SAME"):
        return [size * step for size, step in zip(space, strides)]
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilations)]
    return [(space[i] - 1) * strides[i] + reaches[i] + more[i] - sum(pads[i::rank]) for i in range(rank)]


def _conv_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, weights = inputs[0].shape, inputs[1].shape
    return [(image[0], weights[0], *placement(image[2:], weights[2:], options).sizes)]


def _transpose_conv_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, weights = inputs[0].shape, inputs[1].shape
    return [(image[0], weights[1] * options.get("group", 1), *spread_sizes(image[2:], weights[2:], options))]


def _pool_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image = inputs[0].shape
    return [(*image[:2], *placement(image[2:], options["kernel_shape"], options).sizes)]


def _unpool_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, given = inputs[0].shape, operand(inputs, 2)
    return [tuple(given.ints) if given else (*image[:2], *spread_sizes(image[2:], options["kernel_shape"], options))]


def _filters(rows: int, filters: int, depth: int, window: Shape, groups: int = 1) -> Quantities:
    """`rows` are the places where the window stands, and the channels are those of one group."""
    taps = prod(window)
    return {"rows": rows, "filters": filters, "depth": depth, "window": taps, "groups": groups, "pointwise": taps == 1}


def _conv(op: Operation) -> Quantities:
    (filters, depth, *window), groups = op.inputs[1].shape, op.options.get("group", 1)
    return _filters(op.outputs[0].size // filters, filters // groups, depth, tuple(window), groups)


def _transpose_conv(op: Operation) -> Quantities:
    (depth, filters, *window), groups = op.inputs[1].shape, op.options.get("group", 1)
    return _filters(op.inputs[0].size // depth, filters, depth // groups, tuple(window), groups)


def _pool(op: Operation) -> Quantities:
    """ONNX Runtime has three kernels: for channels in blocks, for plain planes, and a loop that can do anything."""
    window, has_one_result = op.options["kernel_shape"], len(op.outputs) == 1
    fits_blocks = len(window) == 2 and op.inputs[0].shape[1] % _CHANNEL_BLOCK == 0
    counts_padding = op.options.get("ceil_mode") and op.options.get("count_include_pad")
    blocked = fits_blocks and has_one_result and not counts_padding
    planar = not blocked and has_one_result and not counts_padding and prod(op.options.get("dilations", ())) == 1
    looped = not blocked and not planar
    return {"window": prod(window), "results": len(op.outputs), "blocked": blocked, "planar": planar, "looped": looped}


def _volume_shapes(inputs: Operands, options: Options) -> list[Shape]:
    image, weights = inputs[0].shape, inputs[1].shape
    attributes = {
        "strides": (options["stride_d"], *options["stride"]),
        "dilations": (options.get("dilation_d_factor", 1), *options.get("dilation", (1, 1))),
        "auto_pad": options["padding"].upper(),
    }
    return [(image[0], *placement(image[1:4], weights[:3], attributes).sizes, weights[4])]


def _volume(op: Operation) -> Quantities:
    *window, depth, filters = op.inputs[1].shape
    return _filters(op.outputs[0].size // filters, filters, depth, tuple(window))


def _transposed_volume(op: Operation) -> Quantities:
    *window, filters, depth = op.inputs[1].shape
    return _filters(op.inputs[2].size // depth, filters, depth, tuple(window))


def _resize(op: Operation) -> Quantities:
    old, new = op.inputs[0].shape, op.outputs[0].shape
    resized = [before != after for before, after in zip(old, new)]
    return {
        "axes": sum(resized),
        "along_last": resized[-1],
        "lines": prod(new[:-1]),
        "source_lines": prod(map(min, old[:-1], new[:-1])),  # lines that are enlarged share what was worked out
    }


def _grid_shapes(inputs: Operands, options: Options) -> list[Shape]:
    batch, _, *space = inputs[1].ints
    return [(batch, *space, len(space))]


def _region_shapes(inputs: Operands, options: Options) -> list[Shape]:
    sizes = options.get("pooled_shape") or (options.get("output_height", 1), options.get("output_width", 1))
    return [(inputs[1].shape[0], inputs[0].shape[1], *sizes)]


def _regions(op: Operation) -> Quantities:
    """Where the file leaves the samples in a bin to the region's size, each region is taken to need 2 by 2."""
    regions, _, height, width = op.outputs[0].shape
    return {"bins": regions * height * width, "window": (op.options.get("sampling_ratio") or 2) ** 2}


def _columns(op: Operation) -> Quantities:
    places = placement(op.outputs[0].shape[2:], tuple(op.inputs[2].ints), op.options).sizes
    return {"lines": op.inputs[0].size / places[-1]}


def _columns_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [(inputs[0].shape[0], inputs[0].shape[1] // prod(inputs[2].ints), *inputs[1].ints)]


_plain = partial(Operator, integer_kernels=())
_POOLING = f"{WINDOW} ceil_mode"
_RESIZING = "coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value nearest_mode"
_REGIONS = "coordinate_transformation_mode output_height output_width pooled_shape sampling_ratio spatial_scale"

OPERATORS = {
    "CONV_3D": _plain(_volume_shapes, _volume),
    "CONV_3D_TRANSPOSE": _plain(given_shape(0), _transposed_volume, data=2),
    # ONNX's own. The reader keeps a convolution, a pool or a resize so only where no operator of TFLite's does its job.
    "Conv": _plain(_conv_shapes, _conv, attributes=f"{WINDOW} group"),
    "ConvInteger": _plain(_conv_shapes, _conv, result_type="int32", attributes=f"{WINDOW} group"),
    "DeformConv": _plain(_conv_shapes, _conv, attributes=f"{WINDOW} group offset_group"),
    "ConvTranspose": _plain(
        _transpose_conv_shapes, _transpose_conv, attributes=f"{WINDOW} group output_padding output_shape"
    ),
    "MaxPool": _plain(_pool_shapes, _pool, attributes=f"{_POOLING} storage_order"),
    "AveragePool": _plain(_pool_shapes, _pool, attributes=f"{_POOLING} count_include_pad"),
    "LpPool": _plain(_pool_shapes, _pool, attributes=f"{_POOLING} p"),
    "MaxUnpool": _plain(_unpool_shapes, attributes=WINDOW),
    "Resize": _plain(given_shape(3), _resize, attributes=_RESIZING, modes={"mode": "nearest", "antialias": 0}),
    "GridSample": _plain(
        lambda inputs, _: [inputs[0].shape[:2] + inputs[1].shape[1:-1]],
        attributes="align_corners padding_mode",
        modes={"mode": "linear"},
    ),
    "AffineGrid": _plain(_grid_shapes, attributes="align_corners"),
    "RoiAlign": _plain(_region_shapes, _regions, attributes=f"{_REGIONS} mode"),
    "MaxRoiPool": _plain(_region_shapes, _regions, attributes=_REGIONS),
    "Col2Im": _plain(_columns_shapes, _columns, attributes=WINDOW),
}
