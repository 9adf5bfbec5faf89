"""Random stacks of common blocks. Timed whole, they show what kernels cost inside a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from host.catalog.draw import Draw
from host.networks import blocks
from predictor import Value
from predictor.builder import Network
from predictor.building import factors
from predictor.graph import Graph, constant, graph_of
from predictor.precision import convert


@dataclass(frozen=True)
class _Style:
    """The habits that one network keeps to throughout."""

    net: Network
    draw: Draw
    activation: str
    pads: bool  # padding is an operator of its own, as in models that came from PyTorch
    separate: bool  # so is each activation

    def layer(self, x: Value, channels: int | None, kernel: int, stride: int, linear: bool = False) -> Value:
        """A convolution, or without `channels` a depthwise one."""
        net, padding = self.net, "same"
        if self.pads and kernel > 1:
            x, padding = net.pad(x, (0, 0), *[(kernel // 2, kernel // 2)] * 2, (0, 0)), "valid"
        activation = None if linear else self.activation
        carried = None if self.separate else activation
        if channels is None:
            x = net.depthwise(x, kernel, stride, carried, padding=padding)
        else:
            x = net.conv(x, channels, kernel, stride, carried, padding=padding)
        return net.activate(x, activation) if self.separate else x


def _inverted(style: _Style, x: Value, channels: int, stride: int) -> Value:
    draw = style.draw
    hidden = x.channels * draw.choice((1, 2, 3, 4, 6, 6))
    excite = (
        (blocks.eighths(hidden / 6), "relu", draw.choice(("sigmoid", "hard_sigmoid"))) if draw.chance(0.2) else None
    )
    kernel, dilation = draw.pick({3: 6, 5: 3, 7: 0.5}), 2 if stride == 1 and draw.chance(0.08) else 1
    return blocks.inverted_residual(style.net, x, hidden, channels, kernel, stride, style.activation, excite, dilation)


def _separable(style: _Style, x: Value, channels: int, stride: int) -> Value:
    return style.layer(style.layer(x, None, style.draw.pick({3: 5, 5: 1}), stride), channels, 1, 1)


def _separable_residual(style: _Style, x: Value, channels: int, stride: int) -> Value:
    net, channels = style.net, max(channels, x.channels)
    y = style.layer(style.layer(x, None, style.draw.choice((3, 3, 5)), stride, True), channels, 1, 1, True)
    x = net.max_pool(x) if stride > 1 else x
    x = net.pad(x, *[(0, 0)] * 3, (0, channels - x.channels)) if channels > x.channels else x
    return net.activate(net.add(x, y), style.activation)


def _residual(style: _Style, x: Value, channels: int, stride: int) -> Value:
    return blocks.residual(style.net, x, channels, stride, bottleneck=channels > 64 and style.draw.chance(0.6))


def _plain(style: _Style, x: Value, channels: int, stride: int) -> Value:
    if stride > 1 and style.draw.chance(0.5):
        return style.net.max_pool(style.layer(x, channels, 3, 1), style.draw.choice((2, 3)), 2)
    return style.layer(x, channels, style.draw.pick({3: 6, 1: 2, 5: 1}), stride)


def _normalized(style: _Style, x: Value, channels: int, stride: int) -> Value:
    return style.net.activate(style.net.normalize(style.layer(x, channels, 3, stride, True), (1, 2)), "relu")


def _branches(style: _Style, x: Value, channels: int, stride: int) -> Value:
    x = style.layer(x, max(channels // 3, 4), 1, 1)
    return style.net.concat([style.layer(x, max(channels // 2, 4), kernel, stride) for kernel in (1, 3)])


def _shuffle(style: _Style, x: Value, channels: int, stride: int) -> Value:
    net = style.net
    if stride > 1 or x.channels % 2:
        x = net.concat([_separable(style, x, max(channels // 2, 4), stride) for _ in range(2)])
    else:
        kept, changed = net.apply_all("SPLIT", constant(3), x, num_splits=2)
        x = net.concat([kept, _separable(style, style.layer(changed, changed.channels, 1, 1), changed.channels, 1)])
    return net.reshape(net.transpose(net.reshape(x, *x.shape[:3], 2, -1), 0, 1, 2, 4, 3), *x.shape)


_BLOCKS: dict[Callable[[_Style, Value, int, int], Value], float] = {
    _inverted: 6,
    _separable: 3,
    _separable_residual: 2.5,
    _residual: 2.5,
    _plain: 2,
    _branches: 1,
    _shuffle: 1,
    _normalized: 0.7,
}


def _vision(net: Network, draw: Draw) -> None:
    activation = draw.pick({"relu": 5, "relu6": 4, "hard_swish": 1.5, "prelu": 1, "swish": 1, "leaky_relu": 0.7})
    style = _Style(net, draw, activation, draw.chance(0.2), draw.precision.startswith("float") and draw.chance(0.2))
    height = draw.typical(20, 160, 560)
    width = height if draw.chance(0.75) else max(round(height * draw.uniform(0.3, 1.6)), 8)
    channels, growth = draw.rounded(draw.typical(8, 18, 72)), draw.uniform(1.3, 2.1)
    if draw.chance(0.12):  # many weights and little work: a cheap way to see what outgrowing the caches costs
        channels, growth, height, width = draw.rounded(draw.size(64, 256)), 2.0, *[draw.size(24, 100)] * 2
    x = net.input(1, height, width, draw.choice((3, 3, 3, 1)))
    x = style.layer(x, channels, draw.pick({3: 6, 5: 2, 7: 1}), 2 if height > 48 else 1)
    kinds, stages = [draw.pick(_BLOCKS) for _ in range(draw.choice((1, 1, 2)))], []
    for stage in range(draw.randint(2, 6)):
        for block in range(draw.randint(1, 2 if stage == 0 else 4)):
            x = draw.choice(kinds)(style, x, channels, 2 if stage and not block and min(x.shape[1:3]) > 3 else 1)
        stages.append(x)
        channels = min(draw.rounded(round(channels * growth)), 1536)
    head = draw.pick({"classes": 5, "boxes": 2.5, "pixels": 2})
    if head == "classes":
        x = (
            net.mean(x)
            if draw.chance(0.5)
            else net.reshape(net.average_pool(x, (x.shape[1], x.shape[2]), padding="valid"), 1, -1)
        )
        net.activate(net.dense(x, draw.size(2, 1200)), "softmax")
    elif head == "boxes":
        for values in (4, draw.size(1, 30)):
            net.concat([net.reshape(net.conv(each, 3 * values), 1, -1, values) for each in stages[-2:]], 1)
    else:
        for skip in stages[-2::-1][: draw.randint(1, 3)]:
            x = net.resize(style.layer(x, skip.channels, 1, 1), skip.shape[1], skip.shape[2], bilinear=draw.chance(0.6))
            x = _separable(style, net.add(x, skip) if draw.chance(0.5) else net.concat([x, skip]), skip.channels, 1)
        net.conv(x, draw.size(1, 24), activation=draw.choice((None, "sigmoid")))


def _perceptron(net: Network, draw: Draw) -> None:
    width = draw.typical(8, 300, 4096)
    x = net.input(1 if draw.chance(0.8) else draw.size(2, 64), draw.channels(width, 4 * width))
    for _ in range(draw.randint(2, 12)):
        x = net.dense(x, draw.rounded(draw.size(width / 2, width)), draw.pick({"relu": 6, "tanh": 1, "sigmoid": 1}))


def _sequence(net: Network, draw: Draw) -> None:
    channels = draw.channels(48, 256)
    x = net.input(1, 1, draw.size(4, 2000), draw.size(1, 64))
    for _ in range(draw.randint(2, 8)):
        taps = (1, draw.size(3, 24))
        x = (
            net.conv(net.depthwise(x, taps), channels, 1, 1, "relu")
            if draw.chance(0.5)
            else net.conv(x, channels, taps)
        )
        x = net.apply("ADD", net.apply("MUL", x, factors(channels)), factors(channels)) if draw.chance(0.2) else x
    net.dense(net.mean(x), draw.size(1, 40), "sigmoid")


def _attention(net: Network, draw: Draw) -> None:
    heads = draw.randint(1, 8)
    width = heads * draw.choice((16, 24, 32, 48, 64))
    x = net.dense(net.input(1, draw.typical(8, 80, 500), draw.channels()), width)
    activation = draw.choice(("gelu", "gelu", "relu", "swish"))
    for _ in range(draw.randint(1, 4)):
        x = blocks.transformer(net, x, heads, width * draw.randint(1, 4), activation, norm_first=draw.chance(0.5))


def _recurrent(net: Network, draw: Draw) -> None:
    units, features = draw.rounded(draw.typical(8, 80, 400)), draw.channels(32, 400)
    output, cell = net.input(1, units), net.input(1, units)
    for _ in range(draw.size(1, 16)):
        output, cell = blocks.lstm_step(net, net.input(1, features), output, cell)
    net.dense(output, draw.size(1, 300))


_KINDS = {_vision: 68, _perceptron: 14, _sequence: 5, _attention: 8, _recurrent: 5}


def random_stack(draw: Draw, precision: str) -> Graph:
    net, draw.precision = Network(), precision
    draw.pick(_KINDS)(net, draw)
    return convert(graph_of(*net.nodes), precision)
