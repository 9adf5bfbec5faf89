"""Well-known architectures, with made-up weights. They are for judging a predictor and never enter a fit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from host.networks.blocks import eighths, inverted_residual, residual, transformer
from predictor import Value
from predictor.builder import Network
from predictor.building import weights
from predictor.graph import Graph, graph_of
from predictor.precision import convert


def _classify(net: Network, x: Value) -> None:
    net.activate(net.dense(net.mean(x), 1000), "softmax")


def _mobilenet_v2(net: Network) -> None:
    x = net.conv(net.input(1, 224, 224, 3), 32, 3, 2, "relu6")
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            x = inverted_residual(net, x, x.channels * expansion, channels, 3, 1 if block else stride, "relu6")
    _classify(net, net.conv(x, 1280, activation="relu6"))


def _mobilenet_v3(net: Network) -> None:
    """The large variant."""
    x = net.conv(net.input(1, 224, 224, 3), 16, 3, 2, "hard_swish")
    hidden = 16, 64, 72, 72, 120, 120, 240, 200, 184, 184, 480, 672, 672, 960, 960
    channels = 16, 24, 24, 40, 40, 40, 80, 80, 80, 80, 112, 112, 160, 160, 160
    for block, (inner, outer) in enumerate(zip(hidden, channels)):
        excite = (eighths(inner / 4), "relu", "hard_sigmoid") if block in (3, 4, 5) or block >= 10 else None
        kernel, stride = 5 if block in (3, 4, 5) or block >= 12 else 3, 2 if block in (1, 3, 6, 12) else 1
        x = inverted_residual(net, x, inner, outer, kernel, stride, "relu" if block < 6 else "hard_swish", excite)
    x = net.mean(net.conv(x, 960, activation="hard_swish"))
    net.activate(net.dense(net.dense(x, 1280, "hard_swish"), 1000), "softmax")


def _efficientnet_b0(net: Network) -> None:
    x = net.conv(net.input(1, 224, 224, 3), 32, 3, 2, "swish")
    stages = (16, 1, 3, 1), (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1)
    for channels, blocks, kernel, stride in stages:
        for block in range(blocks):
            hidden, excite = x.channels * (1 if channels == 16 else 6), (x.channels // 4, "swish", "sigmoid")
            x = inverted_residual(net, x, hidden, channels, kernel, 1 if block else stride, "swish", excite)
    _classify(net, net.conv(x, 1280, activation="swish"))


def _resnet(depths: tuple[int, ...], bottleneck: bool, net: Network) -> None:
    x = net.max_pool(net.conv(net.input(1, 224, 224, 3), 64, 7, 2, "relu"), 3, 2)
    for stage, blocks in enumerate(depths):
        for block in range(blocks):
            x = residual(net, x, (256 if bottleneck else 64) << stage, 2 if stage and not block else 1, bottleneck)
    _classify(net, x)


def _vit_tiny(net: Network) -> None:
    x = net.reshape(net.conv(net.input(1, 224, 224, 3), 192, 16, 16, padding="valid"), 1, 196, 192)
    x = net.apply("ADD", net.apply("CONCATENATION", weights(1, 1, 192), x, axis=1), weights(1, 197, 192))
    for _ in range(12):
        x = transformer(net, x, 3, 768, "gelu", norm_first=True)
    net.activate(net.dense(net.mean(net.normalize(x), (1,)), 1000), "softmax")


def _bert_mini(net: Network) -> None:
    x = net.apply("GATHER", weights(30522, 256), net.input(1, 128, dtype="int32"))
    x = net.normalize(net.apply("ADD", x, weights(1, 128, 256)))
    for _ in range(4):
        x = transformer(net, x, 4, 1024, "gelu", norm_first=False)
    net.dense(net.dense(net.mean(x, (1,)), 256, "tanh"), 2)


ARCHITECTURES: dict[str, Callable[[Network], None]] = {
    "mobilenet-v2": _mobilenet_v2,
    "mobilenet-v3": _mobilenet_v3,
    "efficientnet-b0": _efficientnet_b0,
    "resnet-18": partial(_resnet, (2, 2, 2, 2), False),
    "resnet-50": partial(_resnet, (3, 4, 6, 3), True),
    "vit-tiny": _vit_tiny,
    "bert-mini": _bert_mini,
}


def architecture(name: str, precision: str = "float32") -> Graph:
    net = Network()
    ARCHITECTURES[name](net)
    return convert(graph_of(*net.nodes), precision)
