"""Lowers a graph as ONNX Runtime, OpenVINO and their like optimise it before they run it."""

from __future__ import annotations

from typing import Collection

from ..fusion import FUSED, FusionRule
from ..graph import Graph
from ..target import Target
from .draft import holds, rewrite
from .folding import LINEAR, fold
from .idioms import IDIOMS, recognise
from .packing import pack
from .transposes import as_planes, merge_transposes
from .types import retyped


def spelled(name: str) -> tuple[str, str]:
    """The pattern of the fusion rule which says that the runtime recognises an operator's spelling."""
    return f"{name}:spelled/float32", f"{name}/float32"


def is_accelerated(target: Target) -> bool:
    """A GPU or an NPU computes in float16 where the model does, while a CPU widens it."""
    return any(target.settings.get(name, "cpu").lower() != "cpu" for name in ("provider", "device"))


def in_half_precision(graph: Graph) -> Graph:
    """ONNX has no float16 weights apart from float16 arithmetic, so a graph with the one gets the other."""
    halved = any(t and t.constant and t.constant.origin for node in graph.nodes for t in node.op.inputs)
    return retyped(graph, {"float32": "float16"}) if halved else graph


def for_onnx_runtime(graph: Graph, target: Target, rules: Collection[FusionRule]) -> Graph:
    types = {"int64": "int32", "uint8": "int8", "float64": "float32"}
    if is_accelerated(target):
        graph = in_half_precision(graph)
    else:
        types["float16"] = "float32"
    graph = retyped(as_planes(graph), types)
    if len(graph.nodes) > 1:
        fused = {rule.pattern for rule in rules if rule.verdict == FUSED}
        graph = recognise(graph, [name for name in IDIOMS if spelled(name) in fused])
        if holds(graph, *LINEAR):
            graph = fold(graph, LINEAR, LINEAR, overridable=target.runtime == "onnxruntime")
        if holds(graph, "TRANSPOSE"):
            graph = rewrite(graph, merge_transposes)
        graph = pack(graph, target)
    return graph._replace(form="lowered")
