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
        largest = np.zeros(len(graphs))
        np.maximum.at(largest, self.graph, self.activation_bytes)
        # For each graph, what it cycles through the caches: all of its weights and its largest activations.
        self.footprint = self.per_graph(self.weight_bytes) + largest - [each.repeated_weight_bytes for each in graphs]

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

    def evicted(self, cache_bytes: Sequence[float]) -> np.ndarray:
        """For each kernel and cache, the share of its data that is in the cache when alone but not in its model."""
        alone = spilled(np.array([each["bytes"] for each in self._quantities], float), cache_bytes)
        return np.maximum(spilled(self.footprint, cache_bytes).take(self.graph, 0) - alone.take(self._row, 0), 0)

    def in_context(self, ms: np.ndarray, context: Context) -> np.ndarray:
        """Times inside the model. The cost of the call itself is shared out, so that they add up to the total."""
        ms = ms + context.kernel_ms
        if context.caches:
            sizes, for_weights, for_activations = np.array(context.caches).T
            evicted = self.evicted(sizes)
            ms += (evicted @ for_weights * self.weight_bytes + evicted @ for_activations * self.activation_bytes) / 1e6
        if context.launch_ms:
            known = np.maximum(np.nan_to_num(ms), 0)
            ms += waits_ms(known, context.launch_ms * (known > 0), self.bounds)
        return np.maximum(ms, 0) + context.invoke_ms / np.diff(self.bounds)[self.graph]
