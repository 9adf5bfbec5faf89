"""Random stacks of common blocks. Timed whole, they show what kernels cost inside a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from host.catalog.draw import Draw
from host.networks import blocks
from host.networks.exports import Exporter
from predictor import Value
from predictor.builder import Network
from predictor.building import factors, weights
from predictor.graph import Graph, graph_of
from predictor.precision import convert

Quantize = Callable[[Graph, str], Graph]


@dataclass(frozen=True)
class _Style:
    """The habits that one network keeps to throughout."""

    exporter: Exporter
    activation: str
    pads: bool  # a strided layer's padding is an operator of its own, as in models that came from PyTorch
    separate: bool  # so is each activation

    @property
    def net(self) -> Network:
        return self.exporter.net

    @property
    def draw(self) -> Draw:
        return self.exporter.draw

    def layer(self, x: Value, channels: int | None, kernel: int, stride: int, linear: bool = False) -> Value:
        """A convolution, or without `channels` a depthwise one."""
        net, padding = self.net, "same"
        if self.pads and kernel > 1 and stride > 1:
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
        kept, changed = style.exporter.parts(x, 2)
        x = net.concat([kept, _separable(style, style.layer(changed, changed.channels, 1, 1), changed.channels, 1)])
    return net.reshape(net.transpose(net.reshape(x, *x.shape[:3], 2, -1), 0, 1, 2, 4, 3), *x.shape)


def _cross_stage(style: _Style, x: Value, channels: int, stride: int) -> Value:
    """Half of the channels go through residual blocks, and all that was made is joined, as in today's detectors."""
    half = max(channels // 2, 4)
    parts = style.exporter.parts(
        style.layer(style.layer(x, channels, 3, stride) if stride > 1 else x, 2 * half, 1, 1), 2
    )
    for _ in range(style.draw.randint(1, 2)):
        parts.append(style.net.add(parts[-1], style.layer(style.layer(parts[-1], half, 3, 1), half, 3, 1)))
    return style.layer(style.net.concat(parts), channels, 1, 1)


def _mixer(style: _Style, x: Value, channels: int, stride: int) -> Value:
    """A wide depthwise window and then a perceptron on each pixel, as in the networks that follow transformers."""
    net, exporter, draw = style.net, style.exporter, style.draw
    x = x if stride == 1 and x.channels == channels else net.conv(x, channels, stride, stride)
    y, hidden = net.depthwise(x, draw.choice((3, 7, 7))), channels * draw.randint(2, 4)
    if style.separate:
        y = net.conv(net.conv(y, hidden, activation="gelu"), channels)
    else:
        y = exporter.feed_forward(exporter.layer_norm(y), hidden, "gelu")
    return net.add(x, net.apply("MUL", y, factors(channels)))


def _hybrid(style: _Style, x: Value, channels: int, stride: int) -> Value:
    """Attention, once the image is small enough for it."""
    x = _inverted(style, x, blocks.eighths(channels), stride)
    return style.exporter.on_pixels(x, style.draw.choice((1, 2, 4))) if x.shape[1] * x.shape[2] <= 400 else x


_BLOCKS: dict[Callable[[_Style, Value, int, int], Value], float] = {
    _inverted: 6,
    _separable: 3,
    _separable_residual: 2.5,
    _residual: 2.5,
    _plain: 2,
    _branches: 1,
    _shuffle: 1,
    _normalized: 0.7,
    _cross_stage: 3,
    _mixer: 3.5,
    _hybrid: 2,
}


def _vision(exporter: Exporter) -> None:
    net, draw = exporter.net, exporter.draw
    activation = draw.pick({"relu": 5, "relu6": 3, "hard_swish": 1.5, "prelu": 1, "swish": 3, "leaky_relu": 0.7})
    pads = not exporter.for_onnx and draw.chance(0.5)
    style = _Style(exporter, activation, pads, draw.precision.startswith("float") and draw.chance(0.3))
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
    head = draw.pick({"classes": 5, "boxes": 1.5, "bins": 1, "pixels": 2})
    if head == "classes":
        x = (
            net.mean(x)
            if draw.chance(0.5)
            else net.reshape(net.average_pool(x, (x.shape[1], x.shape[2]), padding="valid"), 1, -1)
        )
        net.activate(net.dense(x, draw.size(2, 1200)), "softmax")
    elif head == "bins":
        exporter.box_head(stages[-2:], draw.size(1, 80))
    elif head == "boxes":
        for values in (4, draw.size(1, 30)):
            net.concat([net.reshape(net.conv(each, 3 * values), 1, -1, values) for each in stages[-2:]], 1)
    else:
        for skip in stages[-2::-1][: draw.randint(1, 3)]:
            x = net.resize(style.layer(x, skip.channels, 1, 1), skip.shape[1], skip.shape[2], bilinear=draw.chance(0.6))
            x = _separable(style, net.add(x, skip) if draw.chance(0.5) else net.concat([x, skip]), skip.channels, 1)
        net.conv(x, draw.size(1, 24), activation=draw.choice((None, "sigmoid")))


def _perceptron(exporter: Exporter) -> None:
    net, draw = exporter.net, exporter.draw
    width = draw.typical(8, 300, 4096)
    x = net.input(1 if draw.chance(0.8) else draw.size(2, 64), draw.channels(width, 4 * width))
    for _ in range(draw.randint(2, 12)):
        x = net.dense(x, draw.rounded(draw.size(width / 2, width)), draw.pick({"relu": 6, "tanh": 1, "sigmoid": 1}))


def _sequence(exporter: Exporter) -> None:
    net, draw = exporter.net, exporter.draw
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


def _attention(exporter: Exporter) -> None:
    """On the patches of an image, or on the embeddings of a text."""
    net, draw = exporter.net, exporter.draw
    heads, is_of_text = draw.randint(2, 12), draw.chance(0.5)
    width = heads * draw.choice((16, 32, 32, 48, 64, 64))
    if is_of_text:
        x = net.apply("GATHER", weights(500, width), net.input(1, draw.typical(8, 100, 1200), dtype="int32"))
    else:
        side = 8 * draw.typical(4, 14, 36)
        x = net.reshape(net.conv(net.input(1, side, side, 3), width, 8, 8), 1, -1, width)
    exporter.transformer(net.apply("ADD", x, weights(*x.shape)), heads, draw.randint(1, 5), is_of_text)


def _recurrent(exporter: Exporter) -> None:
    net, draw = exporter.net, exporter.draw
    units, features = draw.rounded(draw.typical(8, 80, 400)), draw.channels(32, 400)
    output, cell = net.input(1, units), net.input(1, units)
    for _ in range(draw.size(1, 16)):
        output, cell = blocks.lstm_step(net, net.input(1, features), output, cell)
    net.dense(output, draw.size(1, 300))


_KINDS = {_vision: 62, _perceptron: 9, _sequence: 4, _attention: 21, _recurrent: 4}


def random_stack(draw: Draw, precision: str, for_onnx: bool = False, quantize: Quantize = convert) -> Graph:
    net, draw.precision = Network(), precision
    draw.pick(_KINDS)(Exporter(net, draw, for_onnx))
    return quantize(graph_of(*net.nodes), precision)
