"""Rewrites a graph into the kernels that a target's runtime would be given, or would make of it."""

from __future__ import annotations

from functools import partial
from typing import Collection, Protocol

from ..fusion import FusionRule
from ..graph import Graph
from ..precision import convert
from ..target import Target
from .onnx_runtimes import onnx_runtime_of


class Lowering(Protocol):
    def __call__(self, graph: Graph, precision: str = "float32") -> Graph:
        """With another `precision`, the graph is converted to that on the way."""


def _for_tflite(target: Target, rules: Collection[FusionRule], graph: Graph, precision: str = "float32") -> Graph:
    if graph.form == "planes":
        from .converter import for_tflite  # on first use, since a TFLite graph needs no pass at all

        graph = for_tflite(graph)
    return convert(graph, precision)


def _for_onnx(target: Target, rules: Collection[FusionRule], graph: Graph, precision: str = "float32") -> Graph:
    from .optimizer import optimized

    graph = convert(graph, precision)
    return graph if graph.form == "lowered" else optimized(graph, onnx_runtime_of(target), rules)


_BY_FORMAT = {"tflite": _for_tflite, "onnx": _for_onnx}


def lowering_for(target: Target, rules: Collection[FusionRule] = ()) -> Lowering:
    """A graph's operators are TFLite's, so it stays as it is for a format that lathost has no passes for."""
    return partial(_BY_FORMAT.get(target.model_format, _for_tflite), target, rules)
