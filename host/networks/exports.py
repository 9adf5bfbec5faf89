"""Blocks as today's exporters spell them. PyTorch's for ONNX and that for LiteRT spell some of them differently."""

from __future__ import annotations

from dataclasses import dataclass

from host.catalog.draw import Draw
from predictor import Value
from predictor.builder import Network
from predictor.building import factors, weights
from predictor.graph import constant
from predictor.operators.movement import with_size


@dataclass(frozen=True)
class Exporter:
    net: Network
    draw: Draw
    for_onnx: bool

    def dense(self, x: Value, units: int, bias: bool = True) -> Value:
        """ONNX adds the bias of a layer on tokens in a node of its own."""
        if self.for_onnx and bias and len(x.shape) > 2:
            return self.net.apply("ADD", self.net.dense(x, units, bias=False), weights(units))
        return self.net.dense(x, units, bias=bias)

    def layer_norm(self, x: Value) -> Value:
        net, scale = self.net, factors(x.channels)
        if self.for_onnx:
            return net.apply("LAYER_NORM", x, scale, scale, axis=len(x.shape) - 1)
        mean = net.mean(x, (-1,))
        variance = net.mean(net.apply("SQUARED_DIFFERENCE", x, self._for_each_row(mean)), (-1,))
        inverse = net.apply("RSQRT", net.apply("ADD", variance, factors()))
        shift = net.apply("SUB", factors(), net.mul(mean, inverse))
        normal = net.add(net.mul(x, self._for_each_row(inverse)), self._for_each_row(shift))
        return net.apply("ADD", net.apply("MUL", normal, scale), scale)

    def _for_each_row(self, x: Value) -> Value:
        return self.net.reshape(x, *x.shape, 1)

    def root_mean_square_norm(self, x: Value) -> Value:
        net = self.net
        squares = net.apply("SQUARE", x) if self.for_onnx else net.mul(x, x)
        inverse = net.apply("RSQRT", net.apply("ADD", net.mean(squares, (-1,), keep_dims=True), factors()))
        return net.apply("MUL", net.mul(x, inverse), factors(x.channels))

    def parts(self, x: Value, count: int, axis: int = -1) -> list[Value]:
        """`torch.chunk`, which becomes one slice for each part in LiteRT."""
        sizes = with_size(x.shape, axis, x.shape[axis] // count)
        if self.for_onnx:
            return self.net.apply_all(
                "SPLIT_V", x, constant([sizes[axis]] * count), constant(axis % len(sizes)), num_splits=count
            )
        starts = (with_size((0,) * len(sizes), axis, part * sizes[axis]) for part in range(count))
        return [self.net.apply("SLICE", x, constant(start), constant(sizes)) for start in starts]

    def _projections(self, x: Value, heads: int, is_packed: bool) -> list[Value]:
        """The query, the key and the value, each as (batch, heads, tokens, size)."""
        net, (batch, tokens, width) = self.net, x.shape
        if is_packed:
            packed = net.reshape(self.dense(x, 3 * width), batch, tokens, 3, heads, -1)
            return [
                net.reshape(each, *each.shape[1:]) for each in self.parts(net.transpose(packed, 2, 0, 3, 1, 4), 3, 0)
            ]
        return [
            net.transpose(net.reshape(self.dense(x, width), batch, tokens, heads, -1), 0, 2, 1, 3) for _ in range(3)
        ]

    def _rotated(self, x: Value) -> Value:
        net, angles = self.net, factors(1, 1, *x.shape[2:])
        first, second = self.parts(x, 2)
        negated = net.apply("NEG", second) if self.for_onnx else net.apply("MUL", second, factors())
        return net.add(net.apply("MUL", x, angles), net.apply("MUL", net.concat([negated, first]), angles))

    def _product(self, x: Value, y: Value) -> Value:
        """LiteRT's converter multiplies stacks of matrices only."""
        net = self.net
        if self.for_onnx:
            return net.matmul(x, y)
        product = net.matmul(net.reshape(x, -1, *x.shape[2:]), net.reshape(y, -1, *y.shape[2:]))
        return net.reshape(product, *x.shape[:3], -1)

    def attention(self, x: Value, heads: int, is_packed: bool, is_masked: bool = False, rotates: bool = False) -> Value:
        """`scaled_dot_product_attention` scales the query and the key, and in ONNX it guards a masked softmax."""
        net, tokens = self.net, x.shape[1]
        query, key, value = self._projections(x, heads, is_packed)
        if rotates:
            query, key = self._rotated(query), self._rotated(key)
        query, key = (net.apply("MUL", each, factors()) for each in (query, net.transpose(key, 0, 1, 3, 2)))
        scores = self._product(query, key)
        shares = net.activate(
            net.apply("ADD", scores, factors(1, 1, tokens, tokens)) if is_masked else scores, "softmax"
        )
        if is_masked and self.for_onnx:
            shares = net.apply("SELECT_V2", net.apply("IsNaN", shares), factors(), shares)
        return self.dense(net.reshape(net.transpose(self._product(shares, value), 0, 2, 1, 3), *x.shape), x.channels)

    def feed_forward(self, x: Value, hidden: int, activation: str) -> Value:
        """With swish it is gated, as in decoders."""
        inner = self.net.activate(self.dense(x, hidden), activation)
        return self.dense(self.net.mul(inner, self.dense(x, hidden)) if activation == "swish" else inner, x.channels)

    def transformer(self, x: Value, heads: int, layers: int, is_of_text: bool) -> Value:
        net, draw = self.net, self.draw
        is_decoder = is_of_text and draw.chance(0.4)
        norm = self.root_mean_square_norm if is_decoder else self.layer_norm
        activation = "swish" if is_decoder else draw.pick({"gelu": 5, "relu": 1})
        hidden, norm_first = x.channels * draw.choice((2, 3, 4, 4)), is_decoder or not is_of_text
        is_packed = not is_of_text and draw.chance(0.7)
        steps = (
            lambda y: self.attention(y, heads, is_packed, is_of_text, is_decoder),
            lambda y: self.feed_forward(y, hidden, activation),
        )
        for step in steps * layers:
            x = net.add(x, step(norm(x))) if norm_first else norm(net.add(x, step(x)))
        return x

    def on_pixels(self, image: Value, heads: int) -> Value:
        """A transformer whose tokens are an image's pixels."""
        batch, height, width, channels = image.shape
        tokens = self.transformer(self.net.reshape(image, batch, height * width, channels), heads, 1, is_of_text=False)
        return self.net.reshape(tokens, *image.shape)

    def box_head(self, images: list[Value], classes: int) -> Value:
        """Each side of a box is the mean of a distribution over 16 bins."""
        net = self.net

        def flattened(channels: int) -> Value:
            maps = (net.conv(net.conv(image, max(channels, 32), 3, 1, "swish"), channels) for image in images)
            return net.concat([net.reshape(net.transpose(x, 0, 3, 1, 2), 1, channels, -1) for x in maps], 2)

        bins = net.reshape(flattened(64), 1, 4, 16, -1)
        shares = net.activate(net.transpose(bins, 0, 1, 3, 2), "softmax")
        sides = net.reshape(net.dense(shares, 1, bias=False), 1, 4, -1)
        return net.concat(
            [net.apply("MUL", sides, factors(1, 1, sides.channels)), net.activate(flattened(classes), "sigmoid")], 1
        )
