"""Which families a sweep of an ONNX runtime measures, and how their samples differ from TFLite's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from host.catalog import Family, entries, subject
from host.catalog.draw import Draw
from host.catalog.entry import FLOAT, Entry, variants_of
from host.catalog.forms import ASYMMETRIC_WEIGHTS, UNSIGNED_WEIGHTS
from host.catalog.planar import read_one_pixel, reorder
from host.system.errors import UserError
from host.writers.onnx_file import SPELLINGS
from predictor import Network
from predictor.building import factors
from predictor.graph import NO_ID, Graph, Operation, constant, graph_of
from predictor.lowering.onnx_runtimes import OnnxRuntime
from predictor.lowering.quantization import INTEGER_KERNELS
from predictor.lowering.transposes import on_planes
from predictor.lowering.types import retyped
from predictor.operators import is_onnx_only, row_named, row_of
from predictor.operators.planar import PLANAR
from predictor.operators.row import Kind
from predictor.precision import convert
from predictor.variants import OF_WEIGHTS, SIGNED_ACTIVATIONS

# How much each precision is used in ONNX files, roughly. Indices and masks take the rest.
_SHARES = {"float32": 0.65, "float16": 0.3, "int8": 0.2, "dynamic": 0.08}
_OTHER_SHARE = 0.003
# These have no integer kernel. A builder's graph or a .tflite has them in int8, so they are timed between conversions.
_BETWEEN_CONVERSIONS = (
    *("TRANSPOSE_CONV", "RESIZE_BILINEAR", "SUB", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "PRELU", "RSQRT"),
    *("HARD_SWISH", "RELU", "RELU6", "TANH", "GELU", "MEAN", "SUM", "ARG_MAX", "SPLIT", "PAD", "MIRROR_PAD"),
)
# Where the reader puts far more into one operator than TFLite's converter does, or far less.
_OPERATOR_SHARES = {
    **dict.fromkeys(("RESHAPE", "CONCATENATION", "MAX_POOL_2D"), 0.02),
    **dict.fromkeys(("RELU", "DIV", "SLICE", "GATHER"), 0.01),
    **dict.fromkeys(("SQUEEZE", "EXPAND_DIMS"), 1e-4),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), 0.06),
    **{"AVERAGE_POOL_2D": 0.02, "RELU6": 0.005, "PAD": 0.002, "SQUARE": 0.002, "SPLIT_V": 0.005},
    "SQUARED_DIFFERENCE": 1e-4,
}
# Variants. Most are what onnxruntime.quantization writes when it is asked for another type or for QOperators.
_LAYER_FORMS = (
    *variants_of("int8", SIGNED_ACTIVATIONS, UNSIGNED_WEIGHTS, ASYMMETRIC_WEIGHTS),
    *variants_of("dynamic", UNSIGNED_WEIGHTS),
)
_FORMS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), _LAYER_FORMS),
    "BATCH_MATMUL": variants_of("int8", SIGNED_ACTIVATIONS),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), variants_of("float32", "select_last_index=1")),
    "DEQUANTIZE": variants_of("int8>float32", OF_WEIGHTS),
}
_FORM_SHARE = 0.2  # of its precision's
# The standard defines these operators for masks, but ONNX Runtime has no kernel.
_NOT_OF_MASKS = ("SELECT", "SELECT_V2", "PAD", "PADV2", "MIRROR_PAD", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "ONE_HOT")
_CONVERSIONS = {
    "QUANTIZE": ("float32>int8",),
    "DEQUANTIZE": ("int8>float32",),
    "CAST": (
        *("bool>float32", "int32>float32", "int8>float32", "float32>int32", "float32>int8", "float32>bool"),
        *("bool>int32", "int32>bool", "int64>float32", "float32>int64", "int64>bool", "bool>int64"),
        *("int64>int32", "int32>int64", "float32>float16", "float16>float32"),
    ),
}
# These mostly see images, which here are planes.
_ON_IMAGES = ("ADD", "SUB", "MUL", "DIV", "PRELU", "CONCATENATION", "SPLIT", "SPLIT_V", "SLICE", "PAD", "MEAN")
_PLANES_SHARE = 0.8
# About a third of the agent's inputs lie below this. Signs then change about as often as inside a generated network.
_LOW = constant(0.3, "float32")


@dataclass(frozen=True)
class OnnxFamily(Family):
    prefers_pixels: bool = False  # the runtime's own layout is NHWC, so edges in that layout cost nothing

    @property
    def share(self) -> float:
        operator_share = _OPERATOR_SHARES.get(self.entry.operator, self.entry.share)
        precision_share = min(_SHARES.get(kind, _OTHER_SHARE) for kind in self.plain.split(">"))
        return operator_share * precision_share * (_FORM_SHARE if self.variant else 1)

    def sample(self, draw: Draw) -> tuple[Graph, ...]:
        if self.precision == "float16":
            return tuple(_halved(graph) for graph in replace(self, precision="float32").sample(draw))
        graphs = super().sample(draw)
        kind = row_of(subject(graphs[0], self.name)).kind
        if self.entry.operator in ("REORDER", "CALL"):
            return _with_dead_end(graphs[0]), *graphs[1:]
        # In int8, the conversions between the views would keep their transposes from cancelling.
        if self.prefers_pixels and kind is Kind.CONVOLUTION and self.plain != "int8":
            return (_between_views(graphs[0].nodes[-1].op),)
        # These run in whichever layout their input has, so they are timed after an operator that gives each.
        if kind in (Kind.POOL, Kind.RESIZE) and self.precision in ("float32", "int8"):
            op, packed = graphs[0].nodes[-1].op, draw.chance(0.85 if self.prefers_pixels else 0.4)
            if kind is Kind.POOL and op.inputs[0].shape[1] == 1:  # ONNX has that as a line, for another kernel
                op, packed = op.replace(options={**op.options, "line": True}), False
            return in_layout(op, packed)
        if len(graphs[0].nodes) == 1 and self.entry.operator in _ON_IMAGES and draw.chance(_PLANES_SHARE):
            graphs = (on_planes(graphs[0]),)
        if self.entry.operator == "PRELU" and self.precision == "float32":  # it branches on each value's sign
            return in_layout(graphs[0].nodes[-1].op, packed=False)
        return graphs


def with_and_without(op: Operation) -> tuple[Graph, Graph]:
    """The two graphs whose difference in time is that of this int8 REORDER."""
    graphs = []
    for counted in (True, False):
        net = Network()
        reorder(counted, net, op.inputs[0].shape, op.options["packs"])
        graphs.append(convert(graph_of(*net.nodes), "int8"))
    return _with_dead_end(graphs[0]), graphs[1]


def _halved(graph: Graph) -> Graph:
    """In float16, with any dead end kept."""
    kept = graph_of(*graph.nodes).outputs
    dead_ends = tuple(value for value in kept if value not in graph.outputs)
    halved = retyped(graph._replace(outputs=graph.outputs + dead_ends), {"float32": "float16"})
    return halved._replace(outputs=halved.outputs[: len(graph.outputs)])


def _with_dead_end(graph: Graph) -> Graph:
    """What the last node reads comes out in place of what it writes."""
    last = graph.nodes[-1]
    return graph._replace(outputs=(*graph.outputs[:-1], *(value for value in last.inputs if value != NO_ID)))


def _between_views(op: Operation) -> Graph:
    """Reshapes keep the model's edges in NHWC. A network's first layer reads planes, and pays for that itself."""
    net, (shape, dtype, _, scale, _) = Network(), op.inputs[0]
    x = net.input(*(shape if shape[3] <= 3 else (op.inputs[0].size,)), dtype=dtype, quantization=scale)
    x = net.place(op, ((x if x.shape == shape else net.reshape(x, *shape)).id, *[NO_ID] * (len(op.inputs) - 1)))
    return net.graph(net.reshape(x, -1))


def in_layout(op: Operation, packed: bool) -> tuple[Graph, Graph]:
    """The two graphs whose difference in time is that of this operator, on an image in that layout."""
    return _following(op, packed, True), _following(op, packed, False)


def _following(op: Operation, packed: bool, counted: bool) -> Graph:
    net, (shape, dtype, *_) = Network(), op.inputs[0]
    x = net.input(*shape[:3], 1) if packed else net.input(*shape)
    if op.type == "PRELU":  # those inputs repeat, and a processor would learn their signs
        x = net.apply("MUL", x, factors(*shape[len(shape) // 2 :]))
    x = net.conv(x, shape[3]) if packed else net.apply("SUB", x, _LOW)
    if counted:
        x = net.apply(op.type, x, *op.inputs[1:], **op.options)
    return net.graph(read_one_pixel(net, x) if packed and shape[3] % 4 == 0 else x, precision=dtype)


def _precisions(runtime: OnnxRuntime, asked: Collection[str]) -> list[str]:
    """Those of the precisions asked for that the runtime has. Signed and unsigned 8 bits are one here.

    Much of a quantised model runs in float.
    """
    named = {{"uint8": "int8", "int4": "float32"}.get(name, name) for name in asked}
    if not named & _SHARES.keys():
        raise UserError(f"ONNX models are not swept in {', '.join(asked)}", f"Choose from: {','.join(_SHARES)}")
    if "float16" in named and not runtime.is_accelerated:
        named = named - {"float16"} | {"float32"}
    return [name for name in _SHARES if name in named or (name == "float32" and named - {"float16"})]


def network_shares(runtime: OnnxRuntime, asked: Collection[str]) -> dict[str, float]:
    return {name: _SHARES[name] for name in _precisions(runtime, asked)}


def onnx_families(runtime: OnnxRuntime, asked: Collection[str]) -> list[Family]:
    left_out = _SHARES.keys() - _precisions(runtime, asked)

    def is_wanted(precision: str) -> bool:
        """A conversion to or from float32 belongs to its other type."""
        types = set(precision.partition(" (")[0].split(">"))
        return left_out.isdisjoint(types - {"float32"} or types)

    return [
        OnnxFamily(entry, precision, runtime.has_free_views)
        for entry in entries().values()
        for precision in (*_precisions_of(entry, runtime), *_forms_of(entry, runtime))
        if is_wanted(precision) or entry.operator == "CALL"
    ]


def _forms_of(entry: Entry, runtime: OnnxRuntime) -> Sequence[str]:
    return _FORMS.get(entry.operator, ()) if runtime.keeps_conversions else ()


def _precisions_of(entry: Entry, runtime: OnnxRuntime) -> Sequence[str]:
    operator, row = entry.operator, row_named(entry.operator)
    if operator.startswith(PLANAR):
        return FLOAT if runtime.channel_block and row.kind is Kind.CONVOLUTION else ()
    if is_onnx_only(operator):
        return entry.precisions
    if operator not in SPELLINGS:
        return FLOAT if operator == "CALL" else ()
    if operator in _CONVERSIONS:
        return _CONVERSIONS[operator]
    in_tflite = entry.precisions or FLOAT
    has_integer_kernel = operator in INTEGER_KERNELS or operator == "REORDER"
    applies = {
        "float32": "float32" in in_tflite,
        "int32": "int32" in in_tflite and not row.only_moves,
        "int64": not {"int32", "int64"}.isdisjoint(in_tflite) and not row.reads_pixels,
        "bool": ("bool" in in_tflite or row.only_moves) and operator not in _NOT_OF_MASKS,
        "float16": "float32" in in_tflite,
        "dynamic": row.kind is Kind.CONVOLUTION or row.mixes_channels,
        "int8": has_integer_kernel or operator in _BETWEEN_CONVERSIONS,
    }
    return [name for name, holds in applies.items() if holds]
