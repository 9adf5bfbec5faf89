"""Cuts the kernels out of users' own models, with neighbouring shapes, for timing one by one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from host.backends import backend_of
from host.fitting.samples import TRANSPOSING
from host.measuring.alone import alone, can_run_alone
from predictor import Kernel, Target
from predictor.graph import Graph, Operation, Tensor
from predictor.lowering import lowering_for
from predictor.operators import family, kernel_key, precision, row_of
from predictor.resolve import MISFITS, reshaped
from predictor.variants import ATTRIBUTES

# Each side of an image, or the length of a sequence, is also timed at these multiples.
_NEIGHBOURS = (0.5, 1.5)


def own_kernels(kernels: Iterable[Kernel]) -> list[Operation]:
    """Each distinct one that has a time alone. The budget may end first, so the unmeasured lead, then the dearest."""
    ordered = sorted(kernels, key=lambda kernel: -(float("inf") if kernel.latency_ms is None else kernel.latency_ms))
    return _distinct(
        kernel.node.op
        for kernel in ordered
        if can_run_alone(kernel.node.op)
        or kernel.family == TRANSPOSING
        or (kernel.latency_ms is None and row_of(kernel.node.op).keeps_scale)
    )


def with_neighbours(own: list[Operation]) -> list[Operation]:
    """Those given come first."""
    return _distinct([*own, *(neighbour for op in own for neighbour in _neighbours(op))])


def with_edges(ops: list[Operation], target: Target) -> list[Operation]:
    """Adds the transposes that each kernel has at its edges when it runs alone, whose time is taken from its own."""
    lower = lowering_for(target)
    lowered = (lower(alone(op)) for op in ops if precision(op) == "int8" and op.type != "REORDER")
    return _distinct([*ops, *(node.op for graph in lowered for node in graph.nodes if family(node.op) == TRANSPOSING)])


def graphs_of(op: Operation, target: Target) -> tuple[Graph, ...]:
    """The kernel alone where that runs as it did in its model, and otherwise two graphs that differ in it."""
    return backend_of(target).in_place(alone(op))


def _distinct(ops: Iterable[Operation]) -> list[Operation]:
    found: dict[tuple, Operation] = {}
    for op in ops:
        found.setdefault(kernel_key(op), op)
    return list(found.values())


def _neighbours(op: Operation) -> Iterator[Operation]:
    for factor in () if ATTRIBUTES in op.options else _NEIGHBOURS:
        try:
            neighbour = reshaped(op, tuple(tensor and _scaled(tensor, factor) for tensor in op.inputs))
        except MISFITS:
            continue  # its shape is fixed by a constant, or lathost has no rule for it
        if all(tensor.size for tensor in neighbour.outputs):
            yield neighbour


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if tensor.constant is not None or tensor.is_state or len(tensor.shape) < 2:
        return tensor
    first = int(len(tensor.shape) > 2)
    middle = (size if size == 1 else max(round(size * factor), 2) for size in tensor.shape[first:-1])
    return tensor._replace(shape=(*tensor.shape[:first], *middle, tensor.shape[-1]))
