"""One kernel of a predicted model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional, Tuple

from .graph import Node, Shape
from .operators import family


@dataclass(frozen=True)
class Kernel:
    node: Node  # the operator that sets its time
    nodes: Tuple[Node, ...]  # that and the operators fused into it, in running order
    latency_ms: Optional[float]  # None where the predictor has not measured its family

    @property
    def family(self) -> str:
        return family(self.node.op)

    @property
    def name(self) -> str:
        """The model's own name for what it writes; empty for a builder's layer."""
        return self.nodes[-1].name

    @property
    def operators(self) -> tuple[str, ...]:
        """All that it does, an activation that an operator carries as its own option included."""
        named = ((node.op.type, node.op.options.get("activation")) for node in self.nodes)
        return tuple(name for type, carried in named for name in ((type, carried.upper()) if carried else (type,)))

    @property
    def shape(self) -> Shape:
        """Of its first output."""
        outputs = self.nodes[-1].op.outputs
        return outputs[0].shape if outputs else ()
