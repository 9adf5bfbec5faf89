"""Costs the kernels of many graphs at once. An operation that several nodes share is worked out once."""

from __future__ import annotations

from typing import Mapping, Optional, Sequence

import numpy as np

from .context import Context, spilled, waits_ms
from .fusion import Splitter
from .graph import Graph, Operation
from .latency import KernelModel
from .operators import family, quantities
from .operators.row import Quantities
from .stand_ins import priced_as
from .variants import VARIANT

# A runtime keeps skipped connections and spare buffers beside the activations of its largest kernel.
_ARENA_PER_LARGEST = 2


class Kernels:
    """The kernels of all graphs, end to end. Arrays have one entry for each, unless they say otherwise."""

    def __init__(self, graphs: Sequence[Graph], splitter: Splitter) -> None:
        self.absorbed: list[dict[int, Optional[int]]] = [splitter.absorbed(graph) for graph in graphs]
        ops: list[Operation] = []
        ends = []
        for graph, absorbed in zip(graphs, self.absorbed):
            if absorbed:
                ops += [node.op for index, node in enumerate(graph.nodes) if index not in absorbed]
            else:
                ops += [node.op for node in graph.nodes]
            ends.append(len(ops))
        row_of = {op: row for row, op in enumerate(dict.fromkeys(ops))}
        self.bounds = [0, *ends]  # of each graph's kernels
        self.graph = np.repeat(np.arange(len(graphs)), np.diff(self.bounds))
        self._row = np.fromiter(map(row_of.__getitem__, ops), int, len(ops))
        for op in row_of:
            op.quantities = op.quantities or quantities(op)
        self._quantities: list[Quantities] = [op.quantities for op in row_of]
        self._rows_by_family: dict[str, list[int]] = {}
        # Splitting has labelled them, and a label tells the family of all but a variant.
        family_of = {
            name: family(op) for name, op in {op.label: op for op in row_of if VARIANT not in op.options}.items()
        }
        for op, row in row_of.items():
            name = family(op) if VARIANT in op.options else family_of[op.label]
            self._rows_by_family.setdefault(name, []).append(row)
        self.weight_bytes = np.array([each["weight_bytes"] for each in self._quantities], float)[self._row]
        self.activation_bytes = np.array([each["activation_bytes"] for each in self._quantities], float)[self._row]
        self._unread_bytes = np.array([each.get("unread_bytes", 0) for each in self._quantities], float)[self._row]
        self._repeated_bytes = np.array([each.repeated_weight_bytes for each in graphs])

    @property
    def families(self) -> list[str]:
        return list(self._rows_by_family)

    def members(self, models: Optional[Mapping[str, KernelModel]] = None) -> dict[str, np.ndarray]:
        """For each family, which kernels belong to it. With `models`, those that it stands in for do too."""
        merged: dict[str, list[int]] = {}
        for name, rows in self._rows_by_family.items():
            merged.setdefault(priced_as(name, models or {}), []).extend(rows)
        return {name: np.isin(self._row, rows) for name, rows in merged.items()}

    def quantities(self, members: np.ndarray) -> list[Quantities]:
        return [self._quantities[row] for row in self._row[members]]

    def per_graph(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.graph, values, len(self.absorbed))

    def modelled(self, models: Mapping[str, KernelModel]) -> tuple[np.ndarray, np.ndarray]:
        """Scaled milliseconds, which are NaN for an unmeasured kernel, and relative spreads."""
        ms, spread = np.full(len(self._quantities), np.nan), np.zeros(len(self._quantities))
        for name, rows in self._rows_by_family.items():
            if model := models.get(priced_as(name, models)):
                alone, spread[rows] = model.evaluate([self._quantities[row] for row in rows])
                ms[rows] = alone * model.scale
        return ms[self._row], spread[self._row]

    def refetched(
        self, ms: np.ndarray, cache_bytes: Sequence[float], context: Context
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each kernel and cache, the bytes that are in the cache when it runs alone but not in its model.

        Those of its weights come first, and then those of its activations. `ms` are the kernels' times alone.
        """
        weights = self.weight_bytes - context.by_kind * self._unread_bytes
        largest = np.zeros(len(self.absorbed))
        np.maximum.at(largest, self.graph, self.activation_bytes)
        # What each graph cycles through the caches: all of its weights and its largest activations.
        footprint = self.per_graph(weights) + largest - self._repeated_bytes
        own = weights + self.activation_bytes
        traffic = np.fmax(ms, 0) * context.traffic_bytes_per_ms  # none during a kernel that has no time

        def evicted(in_model: np.ndarray, alone: np.ndarray) -> np.ndarray:
            return np.maximum(spilled(in_model, cache_bytes).take(self.graph, 0) - spilled(alone, cache_bytes), 0)

        of_weights = evicted(footprint + self.per_graph(traffic), own + traffic)
        of_activations = evicted(_ARENA_PER_LARGEST * largest, own) if context.by_kind else of_weights
        return of_weights * weights[:, None], of_activations * self.activation_bytes[:, None]

    def in_context(self, ms: np.ndarray, context: Context) -> np.ndarray:
        """Times inside the model. The cost of the call itself is shared out, so that they add up to the total."""
        alone_ms, ms = ms, ms + context.kernel_ms
        if context.caches:
            sizes, for_weights, for_activations = np.array(context.caches).T
            weights, activations = self.refetched(alone_ms, sizes, context)
            ms += (weights @ for_weights + activations @ for_activations) / 1e6
        if context.launch_ms:
            known = np.maximum(np.nan_to_num(ms), 0)
            ms += waits_ms(known, context.launch_ms * (known > 0), self.bounds)
        return np.maximum(ms, 0) + context.invoke_ms / np.diff(self.bounds)[self.graph]
