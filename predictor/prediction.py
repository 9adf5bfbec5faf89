"""What a prediction holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Mapping, Optional, Tuple

import numpy as np

from .graph import Graph, Node
from .operators import family


@dataclass(frozen=True)
class Kernel:
    node: Node  # the operator that sets its time
    nodes: Tuple[Node, ...]  # that and the operators fused into it, in running order
    latency_ms: Optional[float]  # None where the predictor has not measured its family

    @property
    def family(self) -> str:
        return family(self.node.op)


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
