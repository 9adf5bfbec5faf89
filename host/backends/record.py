"""What the host knows of a runtime. Everything above this folder asks the record, never the runtime's name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from host.catalog import Family
from host.catalog.draw import Draw
from host.networks.probes import Probe, ProbeSize
from predictor import Graph, Target
from protocol import Array, Fill, Job, Piece


@dataclass(frozen=True, kw_only=True)
class Backend:
    target: Target
    write: Callable[[Graph], tuple[Piece, ...]]
    # What a sweep of some precisions times: kernels, and whole networks with each precision's share of their time.
    families: Callable[[Collection[str]], Sequence[Family]]
    network_shares: Callable[[Collection[str]], dict[str, float]]
    network: Callable[[Draw, str], Graph]  # a random one in a precision, as the runtime's usual tools would write it
    probes: Sequence[Probe]  # those that decide most come first, since a short sweep may not reach the end
    probe_size: ProbeSize
    # Takes a model of one kernel that was cut from a user's. If that would not run as it did there, it gives two graphs
    # whose difference in time is the kernel's.
    in_place: Callable[[Graph], tuple[Graph, ...]]
    warmup_runs: int = 0
    warmup_ms: float = 0.0
    inputs: Callable[[Graph], dict[str, Array]] = lambda _: {}  # where the agent's own made-up values will not do
    has_dear_loads: bool = False  # so that a short sweep learns more from a new kernel than from a second round
    halves_networks: bool = False  # a network with float16 weights also computes in float16
    may_mind_computed_shapes: bool = False  # one such shape may slow all of a model's kernels, so a sweep tests that

    def job(self, graph: Graph, burst_ms: float = 0.4, max_runs: int = 24) -> Job:
        """Short bursts are enough, since a kernel's next round tells more than its next run. Raises Unwritable."""
        kernels = ((*node.op.inputs, *node.op.outputs) for node in graph.nodes)
        largest = max((sum(tensor.nbytes for tensor in tensors if tensor) for tensors in kernels), default=0)
        runs = burst_ms, 2, max_runs, self.warmup_runs, self.warmup_ms
        inputs = {**_masks(graph), **self.inputs(graph)}
        return Job(0, self.write(graph), *runs, inputs=inputs, activation_bytes=largest)


def _masks(graph: Graph) -> dict[str, Array]:
    """They pass everything, as a model's own mostly do. Random ones would defeat the processor's branch prediction."""
    masks = ((name, tensor) for name, _, tensor in graph.inputs if tensor.dtype == "bool")
    return {name: Array("bool", tensor.shape, Fill(tensor.size, "bool", 1, 1)) for name, tensor in masks}
