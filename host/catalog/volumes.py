"""Windows in three dimensions, ONNX's windows that have no fast kernel, and its samplers of images."""

from __future__ import annotations

from functools import partial
from typing import Any

from host.catalog.draw import Draw, indices
from host.catalog.entry import FLOAT, Entry, variants_of
from predictor.builder import Network
from predictor.building import operation, weights
from predictor.graph import Constant, Shape, Tensor, constant


def _video(draw: Draw) -> tuple[Shape, Shape, int, int]:
    """The sides of a video or a scan, a window, and the channels that go in and come out."""
    side, taps = draw.size(4, 64), draw.choice((3, 3, 3, 5, 2))
    window = draw.pick({(taps,) * 3: 5, (1, taps, taps): 2, (taps, 1, 1): 2, (1, 1, 1): 3})
    return (draw.size(2, 24), side, side), window, draw.channels(32, 256), draw.channels(32, 256)


def _volume(operator: str, net: Network, draw: Draw) -> None:
    (space, window, depth, filters), step = _video(draw), draw.choice((1, 1, 2))
    x, options = net.input(1, *space, depth), {"stride_d": step, "stride": (step, step), "padding": "same"}
    if operator == "CONV_3D":
        net.apply(operator, x, weights(*window, depth, filters), weights(filters), **options)
    else:
        out = constant((1, *(size * step for size in space), filters))
        net.apply(operator, out, weights(*window, filters, depth), x, **options)


def _window_options(draw: Draw, window: Shape, strided: float = 0.3, padded: bool = True) -> dict[str, Any]:
    strides = [2 if draw.chance(strided) else 1] * len(window)
    pads = [taps // 2 for taps in window] if padded else [0] * len(window)
    return {"kernel_shape": window, "strides": strides, "pads": pads * 2}


def _conv(operator: str, net: Network, draw: Draw) -> None:
    space, window, depth, filters = _video(draw)
    if operator == "ConvInteger" or (operator == "ConvTranspose" and draw.chance(0.6)):
        space, window = space[1:], window[1:]
    in_groups = draw.chance(0.25) or (operator == "ConvTranspose" and len(window) == 2)
    groups, depth, filters = (depth, 1, 1) if in_groups else (1, depth, draw.choice((filters, draw.size(1, 32))))
    x = net.input(1, depth * groups, *space, dtype="uint8" if operator == "ConvInteger" else "float32")
    shape = (depth * groups, filters) if operator == "ConvTranspose" else (filters * groups, depth)
    kernel = weights(*shape, *window)
    kernel = Tensor(kernel.shape, "uint8", Constant(low=1, high=100)) if operator == "ConvInteger" else kernel
    net.apply(operator, x, kernel, group=groups, **_window_options(draw, window))


def _deformed(net: Network, draw: Draw) -> None:
    batch, side, depth = draw.choice((1, 1, draw.size(2, 64))), draw.size(2, 80), draw.size(1, 256)
    operands = (
        net.input(batch, depth, side, side),
        weights(draw.size(1, 256), depth, 3, 3),
        net.input(batch, 18, side, side),
    )
    net.apply("DeformConv", *operands, **_window_options(draw, (3, 3), strided=0))


def _pool(operator: str, net: Network, draw: Draw) -> None:
    """Of a volume, or of an image in one of the ways that have no fast kernel."""
    space, _, channels, _ = _video(draw)
    rank, step = draw.choice((2, 3)), draw.choice((1, 16))
    x = net.input(1, channels + -channels % step, *(size + 8 for size in space[-rank:]))
    options = _window_options(draw, (draw.choice((2, 2, 3, 3, 5)),) * rank, 0.5, padded=draw.chance(0.5))
    if draw.chance(0.4):
        options["dilations"] = [2] * rank
    if operator == "AveragePool" and draw.chance(0.5 if rank == 3 or "dilations" in options else 1):
        options.update(ceil_mode=1, count_include_pad=1)
    op = operation(operator, [x.tensor], **options)
    if operator == "MaxPool" and draw.chance(0.2 if rank == 3 or "dilations" in options else 1):
        op = op.replace(outputs=(*op.outputs, Tensor(op.outputs[0].shape, "int64")))
    net.append(op, [x])


def _unpool(net: Network, draw: Draw) -> None:
    x = net.input(*draw.planes(3e5))
    net.apply("MaxUnpool", x, indices(x.shape, 4 * x.tensor.size, "int64"), kernel_shape=(2, 2), strides=(2, 2))


def _resize(net: Network, draw: Draw) -> None:
    modes, shape = draw.modes(), draw.planes(5e5)
    zoom = draw.choice((0.25, 0.5, 0.5, 0.8) if "antialias" in modes else (2, 2, 2, 4, 0.5, draw.uniform(0.5, 3)))
    zoom = draw.uniform(0.5, 2) if modes.get("mode") == "cubic" and draw.chance(0.5) else zoom
    kind = "planes" if modes.get("mode") == "cubic" else draw.pick({"planes": 6, "line": 1, "volume": 1, "pixels": 1})
    if kind == "line":
        shape = (*shape[:2], shape[2] * shape[3])
    elif kind == "volume":
        shape = (1, shape[1] // 4 + 1, 4, *shape[2:])
    elif kind == "pixels":
        shape = (shape[0], *shape[2:], shape[1])
    resized = range(1, 3) if kind == "pixels" else range(2, len(shape))
    sizes = [max(round(size * zoom), 1) if axis in resized else size for axis, size in enumerate(shape)]
    sampling = draw.choice(("half_pixel", "pytorch_half_pixel")) if not modes else "pytorch_half_pixel"
    operands = net.input(*shape), None, None, constant(sizes, "int64")
    net.apply("Resize", *operands, coordinate_transformation_mode=sampling, **modes)


def _grid_sample(net: Network, draw: Draw) -> None:
    batch, _, height, width = shape = draw.planes(3e5)
    grid = net.input(batch, draw.size(max(height / 4, 1), height), draw.size(max(width / 4, 1), width), 2)
    net.apply("GridSample", net.input(*shape), grid, **{"mode": "linear", **draw.modes()})


def _affine_grid(net: Network, draw: Draw) -> None:
    shape = draw.planes(3e5, 3)
    net.apply("AffineGrid", net.input(shape[0], 2, 3), constant(shape, "int64"))


def _regions(operator: str, net: Network, draw: Draw) -> None:
    side, count, bins = draw.size(16, 100), draw.size(1, 300), draw.choice((7, 7, 14, draw.size(2, 14)))
    image = net.input(1, draw.channels(128, 256), side, side)
    if operator == "MaxRoiPool":
        corners = constant([[0, 1, 1, side // 2, side // 2]] * count, "float32")
        net.apply(operator, image, corners, pooled_shape=(bins, bins))
    else:
        options = {"output_height": bins, "output_width": bins, "sampling_ratio": draw.choice((1, 2, 2, 3))}
        net.apply(
            operator, image, net.input(count, 4), indices((count,), 1, "int64"), spatial_scale=float(side), **options
        )


def _columns(net: Network, draw: Draw) -> None:
    (height, width), side = (draw.size(1, 5) for _ in range(2)), draw.size(5, 100)
    columns = net.input(1, draw.size(1, 1e5 / side**2 + 1) * height * width, (side - height + 1) * (side - width + 1))
    net.apply("Col2Im", columns, constant([side, side], "int64"), constant([height, width], "int64"))


_FILTER_TERMS = (
    "rows filters:C depth window groups",
    "rows depth window groups",
    "rows filters window groups",
    "rows window groups",
    "filters depth window groups",
    "groups",
)
_POOL_TERMS = tuple(
    f"{work} {kernel}" for kernel in ("blocked", "planar", "looped") for work in ("in", "out", "out window")
)
_RESIZES = ("mode=linear", "mode=cubic", "antialias=1, mode=linear", "antialias=1, mode=cubic")
_rare = partial(Entry, precisions=FLOAT, share=0.0002)
ENTRIES = [
    *(_rare(name, partial(_volume, name), _FILTER_TERMS, share=0.002) for name in ("CONV_3D", "CONV_3D_TRANSPOSE")),
    *(_rare(name, partial(_conv, name), _FILTER_TERMS, share=0.002) for name in ("Conv", "ConvTranspose")),
    _rare("ConvInteger", partial(_conv, "ConvInteger"), _FILTER_TERMS, precisions=("uint8",)),
    _rare("DeformConv", _deformed, _FILTER_TERMS),
    *(_rare(name, partial(_pool, name), _POOL_TERMS, share=0.002) for name in ("MaxPool", "AveragePool", "LpPool")),
    _rare("MaxUnpool", _unpool),
    _rare(
        "Resize",
        _resize,
        ("out", "lines", "out axes", "source_lines channels"),
        precisions=(*FLOAT, *variants_of("float32", *_RESIZES)),
        share=0.003,
    ),
    _rare("GridSample", _grid_sample, precisions=(*FLOAT, *variants_of("float32", "mode=nearest", "mode=cubic"))),
    _rare("AffineGrid", _affine_grid),
    *(_rare(name, partial(_regions, name), ("out window", "bins window")) for name in ("RoiAlign", "MaxRoiPool")),
    _rare("Col2Im", _columns, ("in", "lines")),
]
