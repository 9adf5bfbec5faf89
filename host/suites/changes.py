"""Which layers differ between two versions of a model, and what each difference costs."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Sequence

from host.workspace.history import LayerChange
from predictor.graph import Graph, Node, Operation, format_shape
from predictor.operators import family, kernel_key

MOST_SHOWN = 5
# Aligning takes quadratic time at worst, so past this many layers only the counts of each kind are compared.
_MOST_ALIGNED = 2000

Timer = Callable[[Sequence[Operation]], Sequence[float | None]]


def changed_layers(old: Graph, new: Graph, time_ms: Timer) -> tuple[LayerChange, ...]:
    """The changes that cost or save most. Only layers that differ are timed."""
    pairs = _differing(old.nodes, new.nodes)
    ops = [node.op for pair in pairs for node in pair if node]
    times = dict(zip(ops, time_ms(ops))) if ops else {}
    changes = [
        LayerChange(
            next(node.name or node.op.type for node in (after, before) if node),
            _describe(before),
            _describe(after),
            ((after and times[after.op]) or 0.0) - ((before and times[before.op]) or 0.0),
        )
        for before, after in pairs
    ]
    return tuple(sorted(changes, key=lambda change: -abs(change.change_ms))[:MOST_SHOWN])


def _differing(old: Sequence[Node], new: Sequence[Node]) -> list[tuple[Node | None, Node | None]]:
    before, after = ([kernel_key(node.op) for node in nodes] for nodes in (old, new))
    if max(len(old), len(new)) > _MOST_ALIGNED:
        spare: dict[tuple, list[Node]] = {}
        for key, node in zip(before, old):
            spare.setdefault(key, []).append(node)
        added = [node for key, node in zip(after, new) if not (spare.get(key) and spare[key].pop())]
        return _paired([node for nodes in spare.values() for node in nodes], added)
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [pair for kind, a, b, c, d in blocks if kind != "equal" for pair in _paired(old[a:b], new[c:d])]


def _paired(gone: Sequence[Node], come: Sequence[Node]) -> list[tuple[Node | None, Node | None]]:
    """Layers of one type, in order, count as one layer that changed."""
    return [
        pair
        for kind in dict.fromkeys(node.op.type for node in (*come, *gone))
        for pair in itertools.zip_longest(
            (n for n in gone if n.op.type == kind), (n for n in come if n.op.type == kind)
        )
    ]


def _describe(node: Node | None) -> str:
    if node is None:
        return ""
    operands = ", ".join(format_shape(tensor.shape) for tensor in node.op.inputs[:2] if tensor is not None)
    results = ", ".join(format_shape(tensor.shape) for tensor in node.op.outputs[:2])
    return f"{family(node.op).replace('/', ' ')} {operands} -> {results}"
