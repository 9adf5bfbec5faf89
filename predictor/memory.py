"""A model's memory: its weights, and the activations that are alive while each kernel runs."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from .graph import Graph, Shape
from .kernel import Kernel


class Activation(NamedTuple):
    """A tensor that is fed, kept as state, or passed from one kernel to another."""

    name: str
    shape: Shape
    bytes: int
    first: int  # the indices of the first and the last kernel during which it is alive
    last: int
    transfers: int  # how often it is written or read
    on_chip: Optional[bool] = None  # None unless a size of fast memory was given


class Memory(NamedTuple):
    """Without the runtime's own needs, such as scratch space and repacked weights."""

    weight_bytes: int
    peak_bytes: int  # of activations
    peak_kernel: Optional[int]  # its index; None in a model with no kernel
    live_bytes: Tuple[int, ...]  # for each kernel
    activations: Tuple[Activation, ...]


def memory_of(graph: Graph, kernels: Sequence[Kernel], on_chip_bytes: Optional[int]) -> Memory:
    activations = _activations(graph, kernels) if kernels else []
    if on_chip_bytes is not None:
        activations = _placed(activations, len(kernels), on_chip_bytes)
    change = np.zeros(len(kernels) + 1, np.int64)
    for each in activations:
        change[each.first] += each.bytes
        change[each.last + 1] -= each.bytes
    live = change.cumsum()[:-1].tolist()
    peak = max(live, default=0)
    return Memory(_weight_bytes(graph), peak, live.index(peak) if live else None, tuple(live), tuple(activations))


def _weight_bytes(graph: Graph) -> int:
    """As stored. Weights that several operators or several turns of a loop read are counted once."""
    total = 0
    seen: set[Hashable] = set()
    for node in graph.nodes:
        for operand, tensor in enumerate(node.op.inputs):
            if tensor is None or tensor.constant is None:
                continue
            while tensor.constant.origin is not None:
                tensor = tensor.constant.origin.inputs[0]
            values = tensor.constant
            # A builder's equal layers, which have no names, share made-up weights where trained ones would not.
            keys: set[Hashable] = {values} if node.name or values.data is not None else set()
            if node.name and values.data is None:  # converting a loop makes up new weights for each turn
                keys.add((node.name, operand, tensor.shape))
            if seen.isdisjoint(keys):
                if values.sparsity is not None:
                    total += memoryview(values.data).nbytes
                else:
                    total += (tensor.size + 1) // 2 if tensor.dtype == "int4" else tensor.nbytes
            seen |= keys
    return total


def _activations(graph: Graph, kernels: Sequence[Kernel]) -> list[Activation]:
    """What stays inside a fused kernel is never written, and is left out."""
    end = len(kernels) - 1
    made = {port.id: (port.name, port.tensor, 0) for port in graph.inputs}
    readers: dict[int, list[int]] = {}
    states = {}
    for index, kernel in enumerate(kernels):
        own = {value for node in kernel.nodes for value in node.outputs}
        for node in kernel.nodes:
            made.update((value, (node.name, tensor, index)) for value, tensor in zip(node.outputs, node.op.outputs))
            for operand, (value, tensor) in enumerate(zip(node.inputs, node.op.inputs)):
                if value not in own:
                    readers.setdefault(value, []).append(index)
                if tensor is not None and tensor.is_state:
                    states[index, operand] = Activation(f"state of {node.name}", tensor.shape, tensor.nbytes, 0, end, 2)
    for value in graph.outputs:
        readers.setdefault(value, []).append(end)
    inside = {value for kernel in kernels for node in kernel.nodes[:-1] for value in node.outputs} - readers.keys()
    found = []
    for value, (name, tensor, index) in made.items():
        if value not in inside and tensor.dtype != "resource":
            uses = [index, *readers.get(value, ())]
            found.append(Activation(name, tensor.shape, tensor.nbytes, min(uses), max(uses), len(uses)))
    return [*found, *states.values()]


def _placed(activations: Sequence[Activation], kernel_count: int, capacity: int) -> list[Activation]:
    """Greedily: first those that spare the most transfers for the time that they hold their room, then the largest."""

    def worth(index: int) -> tuple[float, int]:
        each = activations[index]
        return each.transfers / (each.last - each.first + 1), each.bytes

    used, placed = np.zeros(kernel_count, np.int64), list(activations)
    for index in sorted(range(len(placed)), key=worth, reverse=True):
        each = placed[index]
        alive = used[each.first : each.last + 1]
        fits = int(alive.max()) + each.bytes <= capacity
        alive += each.bytes * fits
        placed[index] = each._replace(on_chip=fits)
    return placed
