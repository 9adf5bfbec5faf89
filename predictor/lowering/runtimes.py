"""Lowers a graph as ONNX Runtime, OpenVINO and their like optimise it before they run it."""

from __future__ import annotations

from typing import Collection

from ..fusion import FUSED, FusionRule
from ..graph import Graph
from ..target import Target
from .draft import holds, rewrite
from .folding import LINEAR, fold
from .idioms import IDIOMS, recognise
from .layouts import pack
from .quantization import is_x86, with_forms_as_variants
from .transposes import as_planes, merge_transposes
from .types import retyped, with_narrow_indices


def spelled(name: str) -> tuple[str, str]:
    """The pattern of the fusion rule which says that the runtime recognises an operator's spelling."""
    return f"{name}:spelled/float32", f"{name}/float32"


def is_accelerated(target: Target) -> bool:
    """A GPU or an NPU computes in float16 where the model does, while an x86 processor widens it."""
    return any(target.settings.get(name, "cpu").lower() != "cpu" for name in ("provider", "device"))


def in_half_precision(graph: Graph) -> Graph:
    """ONNX has no float16 weights apart from float16 arithmetic, so a graph with the one gets the other."""
    origins = (t.constant.origin for node in graph.nodes for t in node.op.inputs if t and t.constant)
    halved = any(origin and origin.inputs[0].dtype == "float16" for origin in origins)
    return retyped(graph, {"float32": "float16"}) if halved else graph


def for_onnx_runtime(graph: Graph, target: Target, rules: Collection[FusionRule]) -> Graph:
    types = {"uint8": "int8"}
    if is_accelerated(target):
        graph = in_half_precision(graph)
    elif is_x86(target):  # other processors may have kernels for float16
        types["float16"] = "float32"
    graph = with_forms_as_variants(with_narrow_indices(retyped(as_planes(graph), types)), target)
    if len(graph.nodes) > 1:
        fused = {rule.pattern for rule in rules if rule.verdict == FUSED}
        graph = recognise(graph, [name for name in IDIOMS if spelled(name) in fused])
        if holds(graph, *LINEAR):
            graph = fold(graph, LINEAR, LINEAR, overridable=target.runtime == "onnxruntime")
        if holds(graph, "TRANSPOSE"):
            graph = rewrite(graph, merge_transposes)
        graph = pack(graph, target)
    return graph._replace(form="lowered")
