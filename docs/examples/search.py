"""An evolutionary search for the largest MobileNet-like network that stays under a latency limit.

python docs/examples/search.py predictor.json 5.0
"""

from __future__ import annotations

import random
import sys

from predictor import Graph, Network, Predictor

STRIDES = (2, 2, 2, 1, 2, 1)
WIDTHS = ((16, 24, 32), (24, 32, 40, 48), (48, 64, 80, 96), (80, 96, 112, 128), (128, 160, 192), (256, 320, 384))
MOST_BLOCKS = 4
# A candidate is one pick from each of these: the resolution, then for each stage its width, its number of blocks,
# and each block's kernel and expansion.
BLOCK = ((3, 5, 7), (3, 4, 6))
CHOICES = [(96, 128, 160, 192, 224), *(each for w in WIDTHS for each in (w, (2, 3, 4), *BLOCK * MOST_BLOCKS))]


def build(candidate: list[int], precision: str = "float32") -> Graph:
    picks = iter(candidate)
    net, size = Network(), next(picks)
    x = net.conv(net.input(1, size, size, 3), 32, 3, 2, "relu6")
    x = net.conv(net.depthwise(x, 3, 1, "relu6"), 16)
    for stride in STRIDES:
        channels, blocks = next(picks), next(picks)
        for block in range(MOST_BLOCKS):
            kernel, expansion = next(picks), next(picks)
            if block < blocks:
                y = net.conv(x, x.channels * expansion, 1, 1, "relu6")
                y = net.conv(net.depthwise(y, kernel, 1 if block else stride, "relu6"), channels)
                x = net.add(x, y) if block else y
    x = net.mean(net.conv(x, 1280, 1, 1, "relu6"))
    return net.graph(net.dense(x, 1000), precision=precision)


def quality(graph: Graph) -> float:
    """Put your accuracy estimate here. This stand-in prefers networks that are wide, deep and fine-grained."""
    return sum(node.op.outputs[0].size ** 0.5 for node in graph.nodes)


def search(predictor: Predictor, limit_ms: float, rounds: int = 20, size: int = 500) -> list[int] | None:
    rng = random.Random(0)
    candidates = [[min(each) for each in CHOICES], *([rng.choice(each) for each in CHOICES] for _ in range(size))]
    best: list[tuple[float, list[int]]] = []
    for _ in range(rounds):
        found = predictor.predict_many(build(candidate) for candidate in candidates)
        # Judged on the interval's upper end, so that the winner is not simply the luckiest error.
        fitting = [(quality(p.graph), c) for c, p in zip(candidates, found) if p.high_ms <= limit_ms]
        best = sorted(best + fitting, reverse=True)[: size // 20]
        if not best:
            return None
        candidates = [
            [rng.choice(each) if rng.random() < 0.1 else pick for pick, each in zip(rng.choice(best)[1], CHOICES)]
            for _ in range(size)
        ]
    return best[0][1]


if __name__ == "__main__":
    device = Predictor.load(sys.argv[1])
    winner = search(device, float(sys.argv[2]))
    if winner is None:
        sys.exit("Even the smallest candidate is over the limit.")
    result = device.predict(build(winner))
    print(f"{result.latency_ms:.2f} ms (at most {result.high_ms:.2f} ms): {winner}")
