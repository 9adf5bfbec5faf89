"""Rewrites a graph into the kernels that a target's runtime would be given, or would make of it."""

from __future__ import annotations

from functools import partial
from typing import Collection, Container, Optional, Protocol

from ..fusion import FusionRule
from ..graph import Graph
from ..precision import convert
from ..target import Target
from .neighbours import with_neighbours_marked
from .onnx_runtimes import onnx_runtime_of


class Lowering(Protocol):
    def __call__(self, graph: Graph, precision: str = "float32") -> Graph:
        """With another `precision`, the graph is converted to that on the way."""


# A sweep has one of these families if it has those that today's exporters and quantisers need. 0.1.0 timed none.
_NEWER_FAMILIES = ("EMBEDDING_LOOKUP/int8 (float32 output)", "DIV/int8", "Softmax/float32", "Softmax/int8")


def _for_tflite(
    target: Target, rules: Collection[FusionRule], knows_exports: bool, graph: Graph, precision: str = "float32"
) -> Graph:
    if graph.form == "planes":
        from .converter import for_tflite  # on first use, since a TFLite graph needs no pass at all
        from .quantization import merge_newer_kernels

        graph = for_tflite(merge_newer_kernels(graph) if knows_exports else graph)
    if precision == "float32" or not knows_exports:
        return with_neighbours_marked(convert(graph, precision))
    from .quantizers import for_litert

    return with_neighbours_marked(for_litert(graph, precision))


def _for_onnx(
    target: Target, rules: Collection[FusionRule], knows_exports: bool, graph: Graph, precision: str = "float32"
) -> Graph:
    from .optimizer import optimized
    from .quantization import merge_newer_kernels
    from .quantizers import for_onnx_runtime

    runtime = onnx_runtime_of(target)._replace(knows_exports=knows_exports)
    if graph.form == "lowered":
        return convert(graph, precision)
    graph = merge_newer_kernels(graph) if knows_exports else graph
    follows_quantizer = knows_exports or precision == "int4"
    return optimized((for_onnx_runtime if follows_quantizer else convert)(graph, precision), runtime, rules)


_BY_FORMAT = {"tflite": _for_tflite, "onnx": _for_onnx}


def lowering_for(
    target: Target, rules: Collection[FusionRule] = (), swept: Optional[Container[str]] = None
) -> Lowering:
    """`swept` are the families of the predictor that will price the kernels, if that may be an older one.

    A graph's operators are TFLite's, so it stays as it is for a format that lathost has no passes for.
    """
    knows_exports = swept is None or any(name in swept for name in _NEWER_FAMILIES)
    return partial(_BY_FORMAT.get(target.model_format, _for_tflite), target, rules, knows_exports)
