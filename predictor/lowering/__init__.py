"""Rewrites a graph into the kernels that a target's runtime would be given, or would make of it."""

from __future__ import annotations

from typing import Collection

from ..fusion import FusionRule
from ..graph import Graph
from ..target import Target


def lower(graph: Graph, target: Target, rules: Collection[FusionRule] = ()) -> Graph:
    """The passes are imported on first use, since a TFLite graph on a TFLite target needs none."""
    if target.model_format == "onnx":
        from .runtimes import for_onnx_runtime

        return graph if graph.form == "lowered" else for_onnx_runtime(graph, target, rules)
    if graph.form == "planes":
        from .converter import for_tflite

        return for_tflite(graph)
    return graph
