"""The building blocks that published networks share."""

from __future__ import annotations

from predictor import Value
from predictor.builder import Network
from predictor.building import factors
from predictor.graph import constant


def eighths(channels: float) -> int:
    return max(int(channels + 4) // 8 * 8, 8)


def squeeze_excite(net: Network, x: Value, hidden: int, activation: str, gate: str) -> Value:
    summary = net.conv(net.mean(x, keep_dims=True), hidden, activation=activation)
    return net.mul(x, net.conv(summary, x.channels, activation=gate))


def inverted_residual(
    net: Network,
    x: Value,
    hidden: int,
    channels: int,
    kernel: int,
    stride: int,
    activation: str,
    excite: tuple[int, str, str] | None = None,
    dilation: int = 1,
) -> Value:
    y = x if hidden == x.channels else net.conv(x, hidden, activation=activation)
    y = net.depthwise(y, kernel, stride, activation, dilation=dilation)
    y = net.conv(squeeze_excite(net, y, *excite) if excite else y, channels)
    return net.add(x, y) if y.shape == x.shape else y


def residual(net: Network, x: Value, channels: int, stride: int, bottleneck: bool) -> Value:
    if bottleneck:
        narrow = max(channels // 4, 4)
        y = net.conv(net.conv(net.conv(x, narrow, activation="relu"), narrow, 3, stride, "relu"), channels)
    else:
        y = net.conv(net.conv(x, channels, 3, stride, "relu"), channels, 3)
    return net.add(x if x.shape == y.shape else net.conv(x, channels, 1, stride), y, "relu")


def attention(net: Network, x: Value, heads: int) -> Value:
    batch, tokens, width = x.shape
    query, key, value = (
        net.transpose(net.reshape(net.dense(x, width), batch, tokens, heads, width // heads), 0, 2, 1, 3)
        for _ in range(3)
    )
    scores = net.activate(net.apply("MUL", net.matmul(query, key, transpose_y=True), factors()), "softmax")
    mixed = net.transpose(net.matmul(scores, value), 0, 2, 1, 3)
    return net.dense(net.reshape(mixed, batch, tokens, width), width)


def transformer(net: Network, x: Value, heads: int, hidden: int, activation: str, norm_first: bool) -> Value:
    def feed_forward(y: Value) -> Value:
        return net.dense(net.dense(y, hidden, activation), x.channels)

    if norm_first:
        x = net.add(x, attention(net, net.normalize(x), heads))
        return net.add(x, feed_forward(net.normalize(x)))
    x = net.normalize(net.add(x, attention(net, x, heads)))
    return net.normalize(net.add(x, feed_forward(x)))


def lstm_step(net: Network, x: Value, output: Value, cell: Value) -> tuple[Value, Value]:
    """One step of an LSTM that the converter has unrolled."""
    gates = net.add(net.dense(x, 4 * cell.channels), net.dense(output, 4 * cell.channels, bias=False))
    enter, forget, update, leave = net.apply_all("SPLIT", constant(1), gates, num_splits=4)
    kept = net.mul(net.activate(forget, "sigmoid"), cell)
    cell = net.add(kept, net.mul(net.activate(enter, "sigmoid"), net.activate(update, "tanh")))
    return net.mul(net.activate(leave, "sigmoid"), net.activate(cell, "tanh")), cell
