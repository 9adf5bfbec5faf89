"""Cuts the kernels out of users' own models, with neighbouring shapes, for timing one by one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from host.measuring.alone import can_run_alone
from predictor import Kernel
from predictor.graph import Operation, Tensor
from predictor.operators import OPERATORS, kernel_key
from predictor.resolve import MISFITS, reshaped

# Each side of an image, or the length of a sequence, is also timed at these multiples.
_NEIGHBOURS = (0.5, 1.5)


def own_kernels(kernels: Iterable[Kernel]) -> list[Operation]:
    """Each distinct one that has a time alone. The budget may end first, so the unmeasured lead, then the dearest."""
    ordered = sorted(kernels, key=lambda kernel: -(float("inf") if kernel.latency_ms is None else kernel.latency_ms))
    return _distinct(
        kernel.node.op
        for kernel in ordered
        if can_run_alone(kernel.node.op) or (kernel.latency_ms is None and _is_view(kernel.node.op))
    )


def with_neighbours(own: list[Operation]) -> list[Operation]:
    """Those given come first."""
    return _distinct([*own, *(neighbour for op in own for neighbour in _neighbours(op))])


def _is_view(op: Operation) -> bool:
    return op.type in OPERATORS and OPERATORS[op.type].keeps_scale


def _distinct(ops: Iterable[Operation]) -> list[Operation]:
    found: dict[tuple, Operation] = {}
    for op in ops:
        found.setdefault(kernel_key(op), op)
    return list(found.values())


def _neighbours(op: Operation) -> Iterator[Operation]:
    for factor in _NEIGHBOURS:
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
