"""Works out where a runtime moves images into and out of its own layout.

Fast convolutions want channels packed together, which ONNX's planes are not. A runtime keeps an image packed for as
long as the next operator can take it so, and otherwise pays for a REORDER kernel each way.
"""

from __future__ import annotations

from math import prod
from typing import Any, Callable, NamedTuple, Optional

from ..builder import Value
from ..graph import NO_ID, Constant, Graph, Operation
from ..operators import OPERATORS, POINTWISE, precision, quantities
from ..operators.planar import PLANAR
from ..target import Target
from ..variants import VARIANT
from .draft import Draft, rewrite
from .quantization import stays_in_float
from .transposes import WINDOWS

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
_RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_TO_PIXELS, _TO_PLANES = [0, 2, 3, 1], [0, 3, 1, 2]


class Arrival(NamedTuple):
    """How an operator's computed operands reach it."""

    packed: list[bool]
    from_caller: bool  # the first is an input of the model
    after_convolution: bool  # the first comes from a convolution that nothing else reads


class Layouts(NamedTuple):
    takes_packed: bool
    gives_packed: bool


_PLAIN, _PACKED, _FIRST_LAYER = Layouts(False, False), Layouts(True, True), Layouts(False, True)
Policy = Callable[[Operation, Arrival, int], Layouts]


def _in_blocks(op: Operation, arrival: Arrival, block: int) -> Layouts:
    """ONNX Runtime's float kernels on a CPU, whose channels go in blocks as wide as a vector."""
    channels, packed = op.inputs[0].shape[-1:], all(arrival.packed)
    if "line" in op.options or "overridable" in op.options or VARIANT in op.options:
        packed = False
    elif op.type in _CONVOLUTIONS:
        filters, _, _, depth = op.inputs[1].shape
        groups = 1 if op.type == "DEPTHWISE_CONV_2D" else channels[0] // depth
        if op.type == "CONV_2D" and groups == 1 and depth < block:
            return _FIRST_LAYER
        whole_blocks = groups == 1 or (depth % block == 0 and filters // groups % block == 0)
        single = op.options.get("depth_multiplier", 1) == 1
        packed = op.inputs[1].constant is not None and channels[0] % 4 == 0 and whole_blocks and single
    elif op.type in _POOLS:
        is_global = op.outputs[0].shape[1:3] == (1, 1) and op.options.get("whole", "pads" not in op.options)
        packed = channels[0] % block == 0 and (packed or arrival.from_caller or not is_global)
    elif op.type in _RESIZES:
        packed &= all(new % old == 0 for new, old in zip(op.outputs[0].shape, op.inputs[0].shape))
    elif op.type == "MUL" and len(arrival.packed) == 1:
        packed &= any(t.constant and t.shape[-3:] == (t.size, 1, 1) and t.size > 1 for t in op.inputs)
    elif op.type in ("ADD", "MUL"):
        shapes = {tensor.shape[: 2 if op.type == "ADD" else 4] for tensor in op.inputs}
        packed &= len(arrival.packed) == 2 and len(shapes) == 1 and op.options.get("activation") in (None, "relu")
    elif op.type == "CONCATENATION":
        packed &= op.options["axis"] == 1 and all(t.shape[1] % block == 0 and not t.constant for t in op.inputs)
    elif op.type == "LEAKY_RELU":
        packed &= arrival.after_convolution
    else:
        packed &= op.type in ("RELU", "LOGISTIC", "TANH", "HARD_SIGMOID", "HARD_SWISH", "SWISH", "GELU", "BATCH_NORM")
    return _PACKED if packed else _PLAIN


def _wherever_possible(op: Operation, arrival: Arrival, block: int) -> Layouts:
    """Runtimes whose own layout is NHWC, and whose pointwise kernels, pools and joins take any."""
    if op.type in (*_CONVOLUTIONS, "TRANSPOSE_CONV"):
        reads_planes = op.type == "CONV_2D" and op.inputs[0].shape[-1] <= 3 and not any(arrival.packed)
        return _FIRST_LAYER if reads_planes and precision(op) != "int8" else _PACKED
    if op.type in (*_POOLS, *_RESIZES) and precision(op) == "int8":
        return _PACKED
    follows = op.type in POINTWISE or op.type in (*_POOLS, *_RESIZES, "BATCH_NORM", "CONCATENATION", "MEAN", "PAD")
    return _PACKED if follows and any(arrival.packed) and len(op.outputs[0].shape) in (3, 4) else _PLAIN


def _policy(op: Operation, target: Target) -> Optional[Policy]:
    """None where the runtime keeps the file's layout."""
    provider = target.settings.get("provider", "cpu").lower()
    if stays_in_float(op, target):
        return _in_blocks if op.type in WINDOWS else _wherever_possible
    if target.runtime != "onnxruntime" or provider == "tensorrt" or (provider == "cpu" and precision(op) == "int8"):
        return _wherever_possible
    return _in_blocks if provider == "cpu" and target.channel_block and precision(op) == "float32" else None


def pack(graph: Graph, target: Target) -> Graph:
    """A plane-form graph with only those REORDER nodes that cost time."""
    packer = _Packer(target)
    graph = rewrite(graph, packer.step, lambda draft, value: packer.in_layout(draft, value, False))
    return _without_views(graph) if target.runtime == "openvino" else graph


def _without_views(graph: Graph) -> Graph:
    """OpenVINO does not even visit them."""
    viewed: dict[int, int] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(viewed.get(value, value) for value in node.inputs)
        if "aliases" in node.op.options:
            viewed.update(dict.fromkeys(node.outputs, max(inputs)))
        else:
            nodes.append(node._replace(inputs=inputs))
    outputs = tuple(viewed.get(value, value) for value in graph.outputs)
    return graph._replace(nodes=tuple(nodes), outputs=outputs) if nodes else graph


class _Packer:
    """Values keep their NCHW shapes here, while window operators and REORDER go on describing theirs in NHWC."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._packed: set[int] = set()
        self._twins: dict[tuple[int, bool], Value] = {}  # the same value in the other layout

    def in_layout(self, draft: Draft, value: Any, packed: bool, as_pixels: bool = False) -> Any:
        """`as_pixels` unpacks into NHWC. Packing takes that as well, so a transpose before it is not needed."""
        if not value or value.id == NO_ID or (value.id in self._packed) == packed or len(value.shape) < 3:
            return value
        if (value.id, as_pixels) not in self._twins:
            batch, channels, *space = value.shape
            image = value.tensor._replace(shape=(batch, *space, channels))
            source = draft.source(value, "TRANSPOSE") if packed else None
            read = source[1][0] if source and source[0].inputs[1].ints == _TO_PLANES else value
            op = Operation("REORDER", (image,), (image,), {"packs": packed})
            is_nhwc = as_pixels or read is not value or 1 in (channels, prod(space))
            if is_nhwc and _policy(op, self._target) is _wherever_possible:
                op = _as_view(op)
            made = draft.place(op, [read])[0]
            self._twins[value.id, as_pixels] = Value(made.id, image if as_pixels else value.tensor)
            self._packed.update([made.id] * packed)
        return self._twins[value.id, as_pixels]

    def _is_view(self, op: Operation, layouts: Layouts) -> bool:
        shares_memory = layouts == _PLAIN and self._target.runtime == "openvino" and _is_contiguous(op)
        return op.type == "RESHAPE" or shares_memory

    def step(self, draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
        if op.type == "REORDER":
            return [Value(operands[0].id, op.inputs[0] if op.options["packs"] else op.outputs[0])]
        if op.type == "TRANSPOSE" and operands[0].id in self._packed and op.inputs[1].ints == _TO_PIXELS:
            return [self.in_layout(draft, operands[0], False, as_pixels=True)]
        if op.type in _CONVOLUTIONS or op.type in _POOLS:
            operands[0] = _without_padding(draft, operands[0])
        images = [operands[OPERATORS[op.type].data]] if op.type in WINDOWS else operands
        computed = [value for value in images if value and value.id != NO_ID]
        policy, layouts = _policy(op, self._target), _PLAIN
        if policy and computed:
            alone = bool(draft.source(computed[0], *_CONVOLUTIONS)) and draft.readers[computed[0].id] == 1
            arrival = Arrival([value.id in self._packed for value in computed], not draft.source(computed[0]), alone)
            layouts = policy(op, arrival, self._target.channel_block)
        if policy and layouts == _PLAIN and PLANAR + op.type in OPERATORS:
            op = op.replace(type=PLANAR + op.type)
        elif policy is _in_blocks and layouts == _PACKED and op.type == "CONV_2D":
            op = _in_whole_blocks(op, self._target.channel_block)
        elif VARIANT not in op.options and self._is_view(op, layouts):
            op = _as_view(op)
        results = draft.place(op, [self.in_layout(draft, v, layouts.takes_packed and v in computed) for v in operands])
        self._packed.update(value.id for value in results if layouts.gives_packed)
        return results


def _as_view(op: Operation) -> Operation:
    return op.replace(type="RESHAPE", options={"aliases": True})


def _is_contiguous(op: Operation) -> bool:
    """Whether its parts lie end to end in the whole, so that a runtime can let them share its memory."""
    if op.type == "CONCATENATION" or (op.type == "GATHER" and op.inputs[1].constant and op.inputs[1].size == 1):
        return prod(op.inputs[0].shape[: op.options.get("axis", 0)]) == 1
    if op.type == "TRANSPOSE":
        return quantities(op)["runs"] == 1
    return op.type in ("SPLIT", "SPLIT_V") and quantities(op)["runs"] == len(op.outputs)


def _in_whole_blocks(op: Operation, block: int) -> Operation:
    """A packed input has its channels padded, and the kernel multiplies the padding too."""
    image, weights, *rest = op.inputs
    if image.shape[3] % block == 0:
        return op
    depth = image.shape[3] + -image.shape[3] % block
    padded = weights._replace(shape=(*weights.shape[:3], depth), constant=Constant())
    return op.replace(inputs=(image._replace(shape=(*image.shape[:3], depth)), padded, *rest))


def _without_padding(draft: Draft, image: Value) -> Value:
    """Zeros around an image become the next window's own margins."""
    source = draft.source(image, "PAD")
    fits = source and draft.readers[image.id] == 1 and source[0].inputs[0].shape[:2] == image.shape[:2]
    return source[1][0] if fits else image
