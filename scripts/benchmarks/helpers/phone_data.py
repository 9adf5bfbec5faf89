"""Reads the published phone timings under LATHOST_CORPUS/data, and rebuilds the models that were timed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cache

from predictor import Graph, Network, Value
from scripts.benchmarks.common import corpus
from scripts.benchmarks.common.scores import Timings

BLOCK_PHONES = {"pixel1": "Pixel 1", "pixel4": "Pixel 4", "pixel6": "Pixel 6", "xiaomi11": "Xiaomi 11"}
_DEPENDABLE_NETWORKS = 100  # the source's layer lists of the later ones are wrong


def _padded(net: Network, x: Value, before: int, after: int) -> Value:
    return net.pad(x, (0, 0), (before, after), (before, after), (0, 0))


@cache
def _block(side: int, channels: int, out: int, expansion: int, stride: int, kernel: int, excites: int) -> Graph:
    net = Network()
    x = shortcut = net.input(1, side, side, channels)
    if expansion > 1:
        x = net.conv(x, channels * expansion, activation="hard_swish")
    x = net.depthwise(_padded(net, x, kernel // 2, kernel // 2), kernel, stride, "hard_swish", padding="valid")
    if excites:
        squeezed = net.conv(net.mean(x, keep_dims=True), x.channels // 4, activation="relu")
        x = net.mul(x, net.conv(squeezed, x.channels, activation="hard_sigmoid"))
    x = net.conv(x, out)
    if channels != out:
        if stride == 2:
            shortcut = net.average_pool(_padded(net, shortcut, 0, 1) if side % 2 else shortcut, 2, padding="valid")
        shortcut = net.conv(shortcut, out)
    return net.graph(net.add(x, shortcut) if shortcut.shape == x.shape else x)


def blocks(phone: str) -> Timings:
    """Inverted-bottleneck blocks in float32."""
    columns = "hw", "cin", "cout", "exp", "stride", "k", "se"
    rows = corpus.csv_rows("phone-blocks", f"{phone}.csv")
    return [(_block(*(int(row[name]) for name in columns)), float(row["ms"])) for row in rows]


def _network(layers: Iterable[dict[str, str]]) -> Graph:
    rows = list(layers)
    net = Network()
    values = [net.input(1, int(rows[0]["in_hw"]), int(rows[0]["in_hw"]), int(rows[0]["cin"]))]
    for row, following in itertools.zip_longest(rows, rows[1:]):
        x, kernel, stride = values[-1], int(row["k"]), int(row["stride"])
        activation = "relu" if following and following["op"] == "relu" else None  # as the converter merges it
        if row["op"] == "conv":
            values.append(net.conv(x, int(row["cout"]), kernel, stride, activation))
        elif row["op"] == "dwconv":
            values.append(net.depthwise(x, kernel, stride, activation))
        elif row["op"] == "add":
            values.append(net.add(x, next(value for value in reversed(values[:-1]) if value.shape == x.shape)))
        elif row["op"] == "pool":
            values.append(net.max_pool(x, x.shape[1], padding="valid"))
    return net.graph(values[-1], precision="dynamic")


def networks() -> dict[str, Timings]:
    """By phone, random stacks of such blocks with dynamic-range weights."""
    layers = itertools.groupby(corpus.csv_rows("phones-105", "layers.csv"), lambda row: row["network"])
    graphs = {number: _network(rows) for number, rows in layers if int(number) <= _DEPENDABLE_NETWORKS}
    phones: dict[str, Timings] = {}
    for row in corpus.csv_rows("phones-105", "latency.csv"):
        if row["network"] in graphs:
            phones.setdefault(row["phone"], []).append((graphs[row["network"]], float(row["ms"])))
    return phones
