"""Cuts the kernels out of users' own models, with neighbouring shapes, for timing one by one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from host.catalog import ENTRIES
from host.measuring.trial import CUT, Trial
from predictor import Predictor
from predictor.graph import NO_ID, Constant, Graph, Node, Operation, Tensor, graph_of
from predictor.operators import OPERATORS, family, quantities
from predictor.resolve import MISFITS, reshaped

# Each side of an image, or the length of a sequence, is also timed at these multiples.
_NEIGHBOURS = (0.5, 1.5)


def alone(op: Operation) -> Graph:
    """The operation as a model of its own. A trained model's large weights are made up again, never sent."""
    operands = tuple(tensor and _without_weights(tensor) for tensor in op.inputs)
    fed = (tensor is not None and tensor.constant is None and not tensor.is_state for tensor in operands)
    inputs = tuple(index if is_fed else NO_ID for index, is_fed in enumerate(fed))
    return graph_of(Node(op.replace(inputs=operands), inputs, tuple(range(len(inputs), len(inputs) + len(op.outputs)))))


def _without_weights(tensor: Tensor) -> Tensor:
    if not tensor.is_known or tensor.size < 4096 or tensor.dtype not in ("float32", "int8", "uint8"):
        return tensor
    sample = tensor.values.ravel()[:4096]
    if (sample == 0).mean() > 0.5:  # some runtimes have kernels for weights that are mostly zero
        return tensor
    return tensor._replace(constant=Constant(low=sample.min().item(), high=sample.max().item()))


def can_run_alone(op: Operation) -> bool:
    """Views, variables and loops only have a cost among other operators, which is how the general sweep times them."""
    entry = ENTRIES.get(op.type)
    return op.type != "WHILE" and (entry is None or entry.without is None)


def cut_trials(graphs: Iterable[Graph], predictor: Predictor) -> list[Trial]:
    """One trial for each distinct kernel, the models' own first. No model is ever timed whole."""
    ops = [
        kernel.node.op
        for graph in graphs
        for kernel in predictor.predict(graph, partial=True).kernels
        if can_run_alone(kernel.node.op) or (kernel.latency_ms is None and _is_view(kernel.node.op))
    ]
    own = _distinct(ops)
    return [
        Trial(CUT, family(op), (alone(op),)) for op in _distinct([*own, *(n for op in own for n in _neighbours(op))])
    ]


def _is_view(op: Operation) -> bool:
    return op.type in OPERATORS and OPERATORS[op.type].keeps_scale


def _distinct(ops: Iterable[Operation]) -> list[Operation]:
    found: dict[tuple, Operation] = {}
    for op in ops:
        found.setdefault((family(op), *quantities(op).values()), op)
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
