"""Lowers a graph as ONNX Runtime, OpenVINO and their like optimise it before they run it."""

from __future__ import annotations

from functools import partial
from typing import Collection

from ..fusion import FUSED, FusionRule
from ..graph import Graph, Operation
from ..operators import precision
from ..operators.planar import PLANAR
from .draft import holds, rewrite
from .folding import LINEAR_LAYERS, NEUTRAL_OPERANDS, fold, skip_neutral
from .idioms import IDIOMS, as_one_kernel, recognise
from .integer_forms import as_run
from .layouts import with_layout_changes
from .onnx_runtimes import OnnxRuntime
from .transposes import as_planes, merge_transposes
from .types import retyped, with_narrow_indices

# A sweep also writes layers that are off the fast path, and those must stay as they are.
_FOLDING_LAYERS = {name for name in LINEAR_LAYERS if name != "TRANSPOSE_CONV" and not name.startswith(PLANAR)}
# A sweep writes these as exporters spell them, so their times are right whether or not a runtime joins the parts.
_SWEPT_AS_SPELLED = ("SWISH", "GELU")


def spelled(name: str) -> tuple[str, str]:
    """The pattern of the fusion rule which says that the runtime recognises an operator's spelling."""
    return f"{name}:spelled/float32", f"{name}/float32"


def in_half_precision(graph: Graph) -> Graph:
    """ONNX has no float16 weights apart from float16 arithmetic, so a graph with the one gets the other."""
    origins = (t.constant.origin for node in graph.nodes for t in node.op.inputs if t and t.constant)
    halved = any(origin and origin.inputs[0].dtype == "float16" for origin in origins)
    return retyped(graph, {"float32": "float16"}) if halved else graph


def _is_closed(runtime: OnnxRuntime, layer: Operation) -> bool:
    """Whether the runtime leaves its weights and its bias as the file has them."""
    is_between_conversions = runtime.keeps_conversions and runtime.knows_exports and precision(layer) == "int8"
    return is_between_conversions or (runtime.has_overridable_weights and "overridable" in layer.options)


def optimized(graph: Graph, runtime: OnnxRuntime, rules: Collection[FusionRule]) -> Graph:
    types = {"uint8": "int8"}
    if runtime.is_accelerated:
        graph = in_half_precision(graph)
    elif runtime.is_on_x86:  # other processors may have kernels for float16
        types["float16"] = "float32"
    graph = as_run(with_narrow_indices(retyped(as_planes(graph), types)), runtime)
    if len(graph.nodes) > 1:
        fused = {rule.pattern for rule in rules if rule.verdict == FUSED}
        always = _SWEPT_AS_SPELLED if runtime.knows_exports else ()
        graph = recognise(graph, [name for name in IDIOMS if name in always or spelled(name) in fused])
        if runtime.knows_exports and runtime.skips_neutral_arithmetic and holds(graph, *NEUTRAL_OPERANDS):
            graph = rewrite(graph, skip_neutral)
        if holds(graph, *_FOLDING_LAYERS):
            graph = fold(graph, _FOLDING_LAYERS, _FOLDING_LAYERS, partial(_is_closed, runtime))
        if holds(graph, "TRANSPOSE"):
            graph = rewrite(graph, merge_transposes)
        if runtime.knows_exports and holds(graph, "LAYER_NORM", "BATCH_MATMUL", "SQRT"):
            graph = rewrite(graph, as_one_kernel)
        graph = with_layout_changes(graph, runtime)
    return graph._replace(form="lowered")
