"""Which families a sweep of an ONNX runtime measures, and how their samples differ from TFLite's."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from host.catalog import ENTRIES, Family
from host.catalog.draw import Draw
from host.catalog.planar import read_one_pixel, reorder
from host.system.errors import UserError
from host.writers.onnx_file import SPELLINGS
from predictor import Network, Target
from predictor.builder import weights
from predictor.graph import NO_ID, Graph, Operation, constant, graph_of
from predictor.lowering.quantization import INTEGER_KERNELS
from predictor.lowering.runtimes import is_accelerated
from predictor.lowering.transposes import on_planes
from predictor.lowering.types import retyped
from predictor.operators.planar import PLANAR
from predictor.precision import convert

# How much each precision is used in ONNX files, roughly. Indices and masks take the rest.
_SHARES = {"float32": 0.7, "float16": 0.3, "int8": 0.1, "dynamic": 0.03}
_OTHER_SHARE = 0.003
# Where the reader puts far more into one operator than TFLite's converter does, or far less.
_OPERATOR_SHARES = {
    **{"RESHAPE": 0.02, "RELU": 0.01, "RELU6": 0.005, "DIV": 0.01, "SLICE": 0.01, "GATHER": 0.01},
    **{
        "CONCATENATION": 0.02,
        "PAD": 0.002,
        "AVERAGE_POOL_2D": 0.03,
        "MAX_POOL_2D": 0.02,
        "SQUEEZE": 1e-4,
        "EXPAND_DIMS": 1e-4,
    },
}
_CONVERSIONS = {
    "QUANTIZE": ("float32>int8",),
    "DEQUANTIZE": ("int8>float32",),
    "CAST": (
        *("bool>float32", "int32>float32", "int8>float32", "float32>int32", "float32>int8", "float32>bool"),
        *("bool>int32", "int32>bool", "int64>float32", "float32>int64", "int64>bool", "bool>int64"),
        *("int64>int32", "int32>int64"),
    ),
}
_HALF_CASTS = ("float32>float16", "float16>float32")
# These run in whichever layout their input has, so they are timed after an operator that gives each.
_FOLLOWERS = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
# These mostly see images, which here are planes.
_ON_IMAGES = ("ADD", "SUB", "MUL", "DIV", "PRELU", "CONCATENATION", "SPLIT", "SPLIT_V", "SLICE", "PAD", "MEAN")
_PLANES_SHARE = 0.8
_HALF = constant(0.5, "float32")  # the agent's inputs lie between 0 and 1


@dataclass(frozen=True)
class OnnxFamily(Family):
    prefers_pixels: bool = False  # the runtime's own layout is NHWC, so edges in that layout cost nothing

    @property
    def share(self) -> float:
        operator_share = _OPERATOR_SHARES.get(self.entry.operator, self.entry.share)
        kinds = self.precision.split(">")
        return operator_share * min(_SHARES.get(kind, _OTHER_SHARE) for kind in kinds)

    def sample(self, draw: Draw) -> tuple[Graph, ...]:
        if self.precision == "float16":
            return tuple(_halved(graph) for graph in replace(self, precision="float32").sample(draw))
        graphs = super().sample(draw)
        if self.entry.operator in ("REORDER", "CALL"):
            return _with_dead_end(graphs[0]), *graphs[1:]
        # In int8, the conversions between the views would keep their transposes from cancelling.
        if self.prefers_pixels and self.entry.operator in _CONVOLUTIONS and self.precision != "int8":
            return (_between_views(graphs[0].nodes[-1].op),)
        if self.entry.operator in _FOLLOWERS and self.precision == "float32":
            op, packed = graphs[0].nodes[-1].op, draw.chance(0.85 if self.prefers_pixels else 0.4)
            return _following(op, packed, True), _following(op, packed, False)
        if len(graphs[0].nodes) == 1 and self.entry.operator in _ON_IMAGES and draw.chance(_PLANES_SHARE):
            graphs = (on_planes(graphs[0]),)
        if self.entry.operator == "PRELU" and self.precision == "float32":  # it branches on each value's sign
            return _following(graphs[0].nodes[-1].op, False, True), _following(graphs[0].nodes[-1].op, False, False)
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


def _following(op: Operation, packed: bool, counted: bool) -> Graph:
    net, shape = Network(), op.inputs[0].shape
    x = net.conv(net.input(*shape[:3], 1), shape[3]) if packed else net.apply("SUB", net.input(*shape), _HALF)
    if op.type == "PRELU":  # those inputs repeat, and a processor would learn their signs
        x = net.apply("MUL", x, weights(*shape[len(shape) // 2 :]))
    if counted:
        x = net.place(op, (x.id, *[NO_ID] * (len(op.inputs) - 1)))
    return net.graph(read_one_pixel(net, x) if packed and shape[3] % 4 == 0 else x)


def _precisions(target: Target, asked: Collection[str]) -> list[str]:
    """Those of the precisions asked for that the runtime has. Signed and unsigned 8 bits are one here."""
    named = {{"uint8": "int8"}.get(name, name) for name in asked}
    if not named & _SHARES.keys():
        raise UserError(f"{target.runtime} is not swept in {', '.join(asked)}", f"Choose from: {','.join(_SHARES)}")
    if "float16" in named and not is_accelerated(target):
        named = named - {"float16"} | {"float32"}
    return [name for name in _SHARES if name in named or (name == "float32" and "dynamic" in named)]


def network_shares(target: Target, asked: Collection[str]) -> dict[str, float]:
    """The precisions that whole networks are timed in. Few ONNX models have dynamic-range convolutions."""
    return {name: _SHARES[name] for name in _precisions(target, asked) if name != "dynamic"}


def onnx_families(target: Target, asked: Collection[str]) -> list[Family]:
    precisions = _precisions(target, asked)
    has_slow_path = target.runtime == "onnxruntime" and target.channel_block and not is_accelerated(target)
    found: list[Family] = []
    for operator, entry in ENTRIES.items():
        own = entry.precisions or ("float32",)
        if operator.startswith(PLANAR):
            kinds = ["float32"] if has_slow_path and operator.endswith("CONV_2D") else []
        elif operator == "CALL":
            found.append(OnnxFamily(entry, "float32"))
            continue
        elif operator not in SPELLINGS:
            kinds = []
        elif operator in _CONVERSIONS:
            kinds = [*_CONVERSIONS[operator], *(_HALF_CASTS if operator == "CAST" else ())]
        else:
            kinds = [kind for kind in own if kind in ("float32", "int32", "bool")]
            kinds += ["int64"] * ("int32" in own)
            kinds += ["float16"] * ("float32" in own) + ["dynamic"] * (operator in ("FULLY_CONNECTED", *_CONVOLUTIONS))
            kinds += ["int8"] * (operator in (*INTEGER_KERNELS, "REORDER") or ("int8" in own and entry.share >= 0.001))
        wanted = (kind for kind in kinds if set(kind.split(">")) & {*_SHARES} - {"float32"} <= {*precisions})
        found += [
            OnnxFamily(entry, kind, target.runtime == "openvino")
            for kind in wanted
            if kind != "float32" or kind in precisions
        ]
    return found
