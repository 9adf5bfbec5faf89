"""What a prediction holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Mapping, Optional

import numpy as np

from .errors import ModelError
from .graph import Graph, Node
from .kernel import Kernel
from .memory import Memory, memory_of


@dataclass(frozen=True)
class Prediction:
    """The warmed-up, undisturbed time of one run, with its 90% interval."""

    latency_ms: float
    low_ms: float
    high_ms: float
    hot_ms: Optional[float]  # on the hot device, if the sweep saw it hot
    unmeasured: Mapping[str, int]  # families left out, with their counts; if any, the times are lower bounds
    graph: Graph = field(repr=False, compare=False)
    _absorbed: Mapping[int, Optional[int]] = field(repr=False, compare=False)
    _kernel_ms: np.ndarray = field(repr=False, compare=False)
    # The file's format, if the target's runtime loads another. The times are then those of a converted model.
    converted_from: Optional[str] = None

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """In running order. Their times add up to `latency_ms`."""
        nodes = self.graph.nodes
        members: dict[int, list[Node]] = {index: [] for index in range(len(nodes)) if index not in self._absorbed}
        for index, node in enumerate(nodes):
            owner = self._absorbed.get(index, index)
            if owner is not None:
                members[owner].append(node)
        return tuple(
            Kernel(nodes[index], tuple(group), None if ms != ms else ms)
            for (index, group), ms in zip(members.items(), self._kernel_ms.tolist())
        )

    def memory(self, on_chip_bytes: Optional[int] = None) -> Memory:
        """Weights, and activations by their lifetimes. With `on_chip_bytes`, also which of them fit in fast memory."""
        if on_chip_bytes is not None and not (isinstance(on_chip_bytes, Real) and on_chip_bytes >= 0):
            raise ModelError(f"{on_chip_bytes!r} is not a number of bytes\n  For 512 KiB, give 512 * 1024.")
        return memory_of(self.graph, self.kernels, on_chip_bytes)
