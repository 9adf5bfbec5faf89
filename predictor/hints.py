"""Advice from the fitted tiles: widths that lie just past a step of the latency staircase."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from .graph import Graph, Operation
from .kernel import Kernel
from .latency import KernelModel, parse_term
from .operators import family, quantities, row_of
from .prediction import Prediction
from .widths import Values, free_widths, rewidened, with_width

_WIDTHS = ("filters", "channels")  # the quantities whose tiles are counts of channels
_LARGEST_CUT = 0.25  # of a layer's channels; more makes another network, not a tidier one
_SMALLEST_SAVING = 0.01  # of the model's time
# Any narrower layer is faster. A step is where the time for each channel falls too: by this, or by the fit's error.
_SMALLEST_STEP = 0.02
_SAME_COST = 0.02


class Hint(NamedTuple):
    channels: int
    better: int  # the width to use instead
    saving_ms: float
    saving: float  # as a share of the model's time
    same_cost: Optional[int]  # a greater width that takes no longer than `channels`
    kernels: Tuple[int, ...]  # the indices of those whose output changes

    def __str__(self) -> str:
        if self.same_cost is None:
            return f"{self.better} channels in place of {self.channels} would save {self.saving:.1%}"
        return f"{self.channels} channels cost the same as {self.same_cost}; {self.better} would save {self.saving:.1%}"

    def follow(self, graph: Graph) -> Graph:
        """The prediction's graph with the hint followed, and made-up weights where they change."""
        return rewidened(graph, self.channels, self.better)


def hints_for(prediction: Prediction, models: Mapping[str, KernelModel], channel_block: int = 0) -> list[Hint]:
    """The largest saving first. A runtime with a `channel_block` pads any width to a multiple of it."""
    free = free_widths(prediction.graph)
    width_of = {value: width for width, values in free.items() for value in values}
    affected: dict[int, dict[int, Kernel]] = {}
    for index, kernel in enumerate(prediction.kernels):
        for value in (*kernel.node.inputs, *kernel.node.outputs):
            if value in width_of:
                affected.setdefault(width_of[value], {})[index] = kernel
    # A correction belongs to one width, and would pass for a step beside the uncorrected ones.
    held = {kernel.family for kernel in prediction.kernels} & models.keys()
    used = [name for name in held if not models[name].corrected_only]
    plain = {name: replace(models[name], corrections={}) if models[name].corrections else models[name] for name in used}
    tiles = sorted({tile + -tile % (channel_block or 1) for model in plain.values() for tile in _tiles(model)})
    found = [
        _hint(width, free[width], kernels, tiles, plain, prediction.latency_ms)
        for width, kernels in affected.items()
        if all(kernel.latency_ms is not None and kernel.family in plain for kernel in kernels.values())
    ]
    return sorted(filter(None, found), key=lambda hint: -hint.saving)


def _tiles(model: KernelModel) -> Iterator[int]:
    return (tile for term in model.terms for name, tile in parse_term(term) if tile and name in _WIDTHS)


def _alone(ops: Sequence[Operation], models: Mapping[str, KernelModel]) -> np.ndarray:
    """Two rows: milliseconds and relative spreads."""
    rows_by_family: dict[str, list[int]] = {}
    for row, op in enumerate(ops):
        rows_by_family.setdefault(family(op), []).append(row)
    result = np.zeros((2, len(ops)))
    for name, rows in rows_by_family.items():
        result[:, rows] = models[name].evaluate([quantities(ops[row]) for row in rows])
    return result


def _hint(
    width: int,
    values: Values,
    kernels: Mapping[int, Kernel],
    tiles: Sequence[int],
    models: Mapping[str, KernelModel],
    total_ms: float,
) -> Optional[Hint]:
    nodes = [kernel.node for kernel in kernels.values()]
    inside_ms = np.array([kernel.latency_ms for kernel in kernels.values()])
    now_ms = float(inside_ms.sum())
    narrower = sorted({width - width % tile for tile in tiles if 0 < width % tile <= _LARGEST_CUT * width})
    if not narrower or now_ms < _SMALLEST_SAVING * total_ms:
        return None
    alone_ms, spreads = _alone([node.op for node in nodes], models)
    if not alone_ms.any():
        return None

    def ms_at(other: int) -> float:
        changed_ms = _alone([with_width(node, values, other) for node in nodes], models)[0]
        return float(inside_ms @ np.divide(changed_ms, alone_ms, out=np.ones(len(nodes)), where=alone_ms > 1e-12))

    # A layer that both reads and writes this width would shrink with its square even if there were no tiles.
    powers = np.array(
        [1 + (row_of(node.op).mixes_channels and {node.inputs[0], *node.outputs} <= values.keys()) for node in nodes]
    )
    margin = max(_SMALLEST_STEP, float(inside_ms @ spreads) / now_ms)
    times = {other: ms_at(other) for other in narrower}
    steps = [other for other in narrower if times[other] < (1 - margin) * inside_ms @ (other / width) ** powers]
    savings = {other: now_ms - times[other] for other in steps if now_ms - times[other] >= _SMALLEST_SAVING * total_ms}
    if not savings:
        return None
    better = max(savings, key=lambda other: savings[other] / (width - other))
    wider = sorted({width + -width % tile for tile in tiles if width % tile}, reverse=True)
    same_cost = next((other for other in wider if ms_at(other) <= now_ms * (1 + _SAME_COST)), None)
    writers = tuple(index for index, kernel in kernels.items() if kernel.node.outputs[0] in values)
    return Hint(width, better, savings[better], savings[better] / total_ms, same_cost, writers)
