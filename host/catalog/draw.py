"""Random sizes and shapes, distributed roughly as in real networks."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any, TypeVar

from predictor import Value
from predictor.builder import Network
from predictor.graph import Constant, Shape, Tensor
from predictor.precision import ACTIVATION_SCALES, PRECISIONS

T = TypeVar("T")


class Draw(random.Random):
    precision = "float32"  # of the family being sampled, such as int8 or float32>int8
    variant = ""  # of that family, such as mode=cubic

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def pick(self, weighted: Mapping[T, float]) -> T:
        return self.choices(list(weighted), list(weighted.values()))[0]

    def size(self, low: float, high: float) -> int:
        """Log-uniform."""
        return int(low * ((high + 1) / low) ** self.random())

    def typical(self, low: float, mode: float, high: float) -> int:
        """Log-triangular: mostly near `mode`, now and then at either end."""
        return max(round(math.exp(self.triangular(math.log(low), math.log(high), math.log(mode)))), 1)

    def rounded(self, count: int) -> int:
        """Designers like multiples of 8 and powers of two, but pruning and class counts give any number."""
        kind = self.random()
        if kind < 0.15:
            return 1 << round(math.log2(count))
        step = 16 if kind < 0.35 else 8 if kind < 0.7 else 4 if kind < 0.78 else 1
        return round(count / step) * step or count

    def channels(self, mode: int = 56, high: int = 2048) -> int:
        return self.randint(1, 6) if self.chance(0.08) else self.rounded(self.typical(4, mode, high))

    def elements(self, high: float = 8e6) -> int:
        return self.size(1, 500) if self.chance(0.1) else self.typical(100, min(60_000, high / 2), high)

    def image(self, channels: int = 0, high: float = 8e6) -> Shape:
        channels = channels or self.channels()
        pixels = min(max(self.typical(300, min(60_000, high / 2), high) / channels, self.size(1, 40)), 400_000)
        batch = self.size(2, 32) if pixels > 32 and self.chance(0.06) else 1
        pixels /= batch
        kind = self.random()
        if kind < 0.1 and pixels < 50_000:
            sides = [1, max(round(pixels), 1)]
        else:
            aspect = 1 if kind < 0.7 else self.uniform(1, 2) if kind < 0.88 else self.uniform(2, 8)
            sides = [max(round((pixels / aspect) ** 0.5), 1), max(round((pixels * aspect) ** 0.5), 1)]
        self.shuffle(sides)
        return (batch, *sides, channels)

    def shape(self, high: float = 8e6, ranks: tuple[int, ...] = (1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 5)) -> Shape:
        """An image, a sequence, a matrix or a vector."""
        rank = self.choice(ranks)
        if rank == 4 and self.chance(0.8):
            return self.image(high=high)
        left = self.elements(high)
        sizes = [left if rank == 1 else min(self.channels(), left)]
        left //= sizes[0]
        leading_one = rank > 2 and self.chance(0.6)
        for remaining in range(rank - 1 - leading_one, 0, -1):
            sizes.append(left if remaining == 1 else self.size(1, left ** (1.5 / remaining)))
            left = max(left // sizes[-1], 1)
        return (1,) * leading_one + tuple(sizes[::-1])

    def tokens(self) -> int:
        """The length of a text or of an image's patches, or now and then of a whole recording."""
        return self.size(600, 2000) if self.chance(0.12) else self.typical(4, 140, 1000)

    def planes(self, high: float = 1e6, channels: int = 0) -> Shape:
        """An image as ONNX has it, with its channels second."""
        batch, height, width, channels = self.image(channels, high)
        return batch, channels, height, width

    def modes(self) -> dict[str, Any]:
        """The attributes that the variant names."""
        pairs = (each.partition("=") for each in self.variant.split(", ") if each)
        return {name: int(value) if value.isdecimal() else value for name, _, value in pairs}

    def activation(self) -> str | None:
        return self.choice((None, None, "relu", "relu6"))

    def feed(self, net: Network, shape: Shape) -> Value:
        """An input of the type being sampled. Float inputs take on a quantised type when the graph is converted."""
        dtype = "float32" if self.precision in PRECISIONS else self.precision.partition(">")[0]
        return net.input(*shape, dtype=dtype, quantization=ACTIVATION_SCALES.get(dtype))


def indices(shape: Shape, limit: int, dtype: str = "int32") -> Tensor:
    """Random positions below the limit."""
    return Tensor(shape, dtype, Constant(low=0, high=limit - 1))
