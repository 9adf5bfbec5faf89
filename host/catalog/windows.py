"""Convolutions, pools and resizes."""

from __future__ import annotations

from functools import partial

from host.catalog.draw import Draw
from host.catalog.entry import EACH_WIDTH, FLOAT, WEIGHTED, Entry, variants_of
from host.catalog.forms import STORED_AS_INT4, STORED_AS_INT8
from predictor.builder import Network
from predictor.building import weights
from predictor.graph import Shape, constant

Pair = tuple[int, int]
# The side of a pool's window and its stride, with how common they are.
_POOLS = {(2, 2): 10, (3, 2): 5, (3, 1): 4, (1, 2): 1, (2, 1): 0.5, (5, 1): 1, (9, 1): 0.4, (4, 4): 1, (8, 8): 0.4}


def _window(draw: Draw, image: Shape, square: dict[int, float]) -> Pair:
    _, height, width, _ = image
    side = draw.pick(square)
    if 1 in (height, width) and side > 1:
        taps = draw.choice((side, side, draw.size(2, 32), draw.size(2, 512 // image[3] + 16)))
        return (1, taps) if height == 1 else (taps, 1)
    if side > 1 and draw.chance(0.12):
        return draw.choice(((1, side), (side, 1), (draw.size(1, 12), draw.size(1, 12)), (side, draw.size(2, 40))))
    return side, side


def _placement(draw: Draw, image: Shape, window: Pair, strided: float) -> dict:
    stride = draw.pick({2: 10, 3: 0.3, 4: 0.7, (1, 2): 0.7, (2, 1): 0.7}) if draw.chance(strided) else 1
    dilation = draw.choice((2, 2, 2, 3, 4, 6, 12, 24)) if stride == 1 and window != (1, 1) and draw.chance(0.1) else 1
    fits = all((taps - 1) * dilation < size for taps, size in zip(window, image[1:3]))
    return {"stride": stride, "dilation": dilation, "padding": "valid" if fits and draw.chance(0.3) else "same"}


def _unusual(draw: Draw) -> tuple[Shape, Pair]:
    """An input and a window far from those of image networks: few channels and many taps, as in audio front ends."""
    depth = draw.pick({1: 3, draw.size(1, 8): 1, draw.size(4, 128): 1})
    if draw.chance(0.5):
        taps = draw.size(2, max(1024 // depth, 16))
        image, window = (1, 1, taps + draw.size(1, 60_000 // depth), depth), (1, taps)
        return (image, window) if draw.chance(0.7) else ((1, image[2], 1, depth), (taps, 1))
    window = draw.size(1, 20), draw.size(1, 40)
    return (1, window[0] + draw.size(1, 200), window[1] + draw.size(1, 200), depth), window


def _conv(net: Network, draw: Draw) -> None:
    if draw.chance(0.08):  # weights that outgrow the last cache are fetched again for every few rows
        side, depth, filters = draw.size(4, 16), draw.rounded(draw.size(256, 2048)), draw.rounded(draw.size(256, 1024))
        taps, dilation = draw.pick({(3, 1): 5, (5, 1): 1.5, (7, 1): 1.5, (3, draw.size(2, 24)): 2})
        net.conv(draw.feed(net, (1, side, side, depth)), filters, taps, 1, draw.activation(), dilation=dilation)
        return
    if draw.chance(0.12):  # networks that segment or restore an image do much of their work at its full size
        side, depth, filters = draw.size(128, 400), draw.rounded(draw.size(8, 96)), draw.rounded(draw.size(8, 64))
        net.conv(draw.feed(net, (1, side, side, depth)), filters, 3, draw.choice((1, 1, 2)), draw.activation())
        return
    if draw.chance(0.14):
        image, window = _unusual(draw)
        filters, placement = draw.rounded(draw.size(1, 256)), _placement(draw, image, window, 0.5)
        net.conv(draw.feed(net, image), filters, window, activation=draw.activation(), **placement)
        return
    kind = draw.pick({"pointwise": 48, "spatial": 30, "stem": 13, "squeeze": 4, "grouped": 4, "patches": 1})
    depth, groups = draw.channels(), 1
    filters = draw.rounded(max(round(depth * 6 ** draw.uniform(-1, 1)), 1)) if draw.chance(0.6) else draw.channels()
    if kind in ("stem", "patches"):
        depth, filters = draw.pick({3: 7, 1: 2.5, 2: 0.2, 4: 0.3}), draw.channels(24, 128 if kind == "stem" else 768)
    elif kind == "squeeze" and draw.chance(0.4):  # a classifier
        depth, filters = draw.rounded(draw.size(64, 2048)), draw.rounded(draw.size(500, 5000))
    elif kind == "grouped":
        groups = draw.choice((2, 2, 3, 4, 8, 16, 32))
        depth, filters = (max(count // groups, 2) * groups for count in (depth, filters))
    image = (*draw.image(max(depth, filters // 2))[:3], depth) if kind != "squeeze" else (1, 1, 1, depth)
    if kind == "patches":
        side = draw.choice((4, 8, 14, 16))
        net.conv(draw.feed(net, (1, side * draw.size(2, 16), side * draw.size(2, 16), depth)), filters, side, side)
        return
    sides: dict[str, dict[int, float]] = {
        "stem": {3: 6, 5: 2, 7: 1.5, 9: 0.5, 4: 0.3},
        "spatial": {3: 15, 5: 2, 2: 1, 7: 0.5, 9: 0.5},
        "grouped": {1: 1, 3: 2},
    }
    window = _window(draw, image, sides.get(kind, {1: 1}))
    placement = _placement(draw, image, window, {"stem": 0.7, "pointwise": 0.05, "squeeze": 0}.get(kind, 0.25))
    net.conv(draw.feed(net, image), filters, window, activation=draw.activation(), groups=groups, **placement)


def _depthwise(net: Network, draw: Draw) -> None:
    multiplier = draw.choice((2, 2, 2, 3, 4, 8, 16)) if draw.chance(0.12) else 1
    image = draw.image(draw.pick({1: 4, 3: 2, draw.channels(): 4}) if multiplier > 1 else draw.channels(80))
    window = _window(draw, image, {3: 55, 5: 22, 7: 12, 9: 3, 2: 2, 1: 2, 11: 1})
    if draw.chance(0.08):
        image, window = _unusual(draw)
        multiplier = draw.choice((1, 2, 4, 8, 16, 32)) if image[3] < 4 else 1
    placement = _placement(draw, image, window, 0.3)
    net.depthwise(draw.feed(net, image), window, activation=draw.activation(), multiplier=multiplier, **placement)


def _transpose_conv(net: Network, draw: Draw) -> None:
    batch, height, width, depth = image = draw.image(high=1e6)
    filters = draw.choice((draw.channels(24, 512), max(depth // 2, 1), depth))
    side, step = draw.pick({(2, 2): 4, (3, 2): 4, (4, 2): 4, (3, 1): 1, (5, 2): 1, (4, 4): 0.5, (8, 4): 0.5})
    window, stride = ((1, side), (1, step)) if height == 1 else ((side, side), (step, step))
    out = constant((batch, height * stride[0], width * stride[1], filters))
    kernel = weights(filters, *window, depth, fan_in=depth * side)
    bias = [weights(filters)] if draw.chance(0.7) else []
    net.apply("TRANSPOSE_CONV", out, kernel, draw.feed(net, image), *bias, stride=stride, padding="same")


def _pool(whole: float, operator: str, net: Network, draw: Draw) -> None:
    image = draw.image()
    if draw.chance(whole):
        window, stride, padding = image[1:3], draw.choice(((1, 1), (2, 2), image[1:3])), "valid"
    else:
        side, step = draw.pick(_POOLS)
        window, stride = ((min(n, image[1]), min(n, image[2])) for n in (side, step))
        padding = draw.choice(("same", "valid"))
    net.apply(operator, draw.feed(net, image), window=window, stride=stride, padding=padding)


def _resize(operator: str, net: Network, draw: Draw) -> None:
    batch, height, width, channels = draw.image()
    zoom = draw.pick({2.0: 10, 4.0: 2, 8.0: 2, 16.0: 1, 1.0: 0.7, 0.5: 1, draw.uniform(0.3, 5): 2, 1e6: 1.5})
    source = [max(round(side / zoom), 1) for side in (height, width)]
    sampling = draw.choice(({}, {"align_corners": True}, {"half_pixel_centers": True}))
    size = [side * int(zoom) for side in source] if zoom in (2, 4) else (height, width)
    net.apply(operator, draw.feed(net, (batch, *source, channels)), constant(size), **sampling)


def _space_and_batch(operator: str, net: Network, draw: Draw) -> None:
    block, (_, height, width, channels) = draw.choice((2, 2, 3, 4, 6)), draw.image(high=2e6)
    height, width = -(-height // block), -(-width // block)
    shape, margin = (block * block, height, width, channels), 0
    if operator == "SPACE_TO_BATCH_ND":
        shape, margin = (1, height * block, width * block, channels), block * draw.chance(0.7)
    net.apply(operator, draw.feed(net, shape), constant((block, block)), constant(((margin, margin),) * 2))


def _space_and_depth(operator: str, net: Network, draw: Draw) -> None:
    block, channels = draw.choice((2, 2, 2, 3, 4)), draw.channels(12, 256)
    batch, height, width, deep = draw.image(channels * block * block, 3e6)
    shape = (
        (batch, height, width, deep)
        if operator == "DEPTH_TO_SPACE"
        else (batch, height * block, width * block, channels)
    )
    net.apply(operator, draw.feed(net, shape), block_size=block)


_CONV_TERMS = (
    "rows:R filters:C depth:K window groups",
    "rows filters:C patch:K groups",
    "rows filters:C depth taps groups",
    "rows:R filters:C groups",
    "rows filters:C window groups",
    "rows patch groups",
    "rows window groups",
    "rows window_height",
    "rows groups",
    "in_rows",
    "filters:C depth:K window groups",
    "lines",
    "groups",
    *(f"{pixels} filters:{lanes} patch groups" for pixels in ("edge_rows", "lines") for lanes in (8, 16, 32, 64)),
    *(f"lines width:{pixels} filters:{lanes} patch groups" for pixels, lanes in ((3, 8), (3, 32), (6, 16), (6, 64))),
    "out activation",
)
_DEPTHWISE_TERMS = (
    "rows channels:C window:W",
    "rows channels:C window:32",
    "rows channels:C taps",
    "rows channels:C",
    "rows window:W",
    "rows taps",
    "rows depth taps",
    "rows depth multiplier:C window",
    "rows depth multiplier:C",
    "rows",
    "lines",
    "lines window",
    "lines channels window",
    "edge_rows channels:16 window",
    "edge_rows channels:8 window",
    "edge_rows channels:16 taps",
    "edge_rows channels:8 taps",
    "lines channels:8",
    "out activation",
    "in_rows",
)
_TRANSPOSE_CONV_TERMS = (
    "in_rows channels:C depth:K window",
    "in_lines in_width:R channels:C depth window",
    "rows channels:C depth window",
    "in_rows channels:C window",
    "in_rows window",
    "rows channels:C",
    "lines",
)
_POOL_TERMS = (
    "rows channels:C window:W",
    "rows channels:C taps",
    "rows channels:C",
    "rows taps",
    "rows window",
    "rows window_height",
    "in_rows",
    "rows",
)
_RESIZE_TERMS = ("rows channels:C", "rows", "lines", "in_rows channels:C", "in_rows")
COPY_TERMS = ("runs inner:C", "runs")

_FILTERS = (*WEIGHTED, *variants_of("float32", STORED_AS_INT8))
ENTRIES = [
    Entry("CONV_2D", _conv, _CONV_TERMS, (*_FILTERS, "float32-int4", *variants_of("float32", STORED_AS_INT4)), 0.44),
    Entry("DEPTHWISE_CONV_2D", _depthwise, _DEPTHWISE_TERMS, _FILTERS, 0.13),
    Entry("TRANSPOSE_CONV", _transpose_conv, _TRANSPOSE_CONV_TERMS, _FILTERS, 0.01),
    Entry("MAX_POOL_2D", partial(_pool, 0.08, "MAX_POOL_2D"), _POOL_TERMS, share=0.01),
    Entry("AVERAGE_POOL_2D", partial(_pool, 0.6, "AVERAGE_POOL_2D"), _POOL_TERMS, share=0.01),
    Entry("L2_POOL_2D", partial(_pool, 0.1, "L2_POOL_2D"), _POOL_TERMS, FLOAT, 0.0001),
    *(
        Entry(name, partial(_resize, name), _RESIZE_TERMS, share=0.01)
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    ),
    *(
        Entry(name, partial(_space_and_batch, name), COPY_TERMS, EACH_WIDTH)
        for name in ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
    ),
    *(
        Entry(name, partial(_space_and_depth, name), COPY_TERMS, ("float32", "int8", "int64"))
        for name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
    ),
]
