"""Works out where a runtime moves images into and out of its own layout.

Fast convolutions want channels packed together, which ONNX's planes are not. A runtime keeps an image packed for as
long as the next operator can take it so, and otherwise pays for a REORDER kernel each way.
"""

from __future__ import annotations

from math import prod
from typing import Any, Callable, NamedTuple, Optional

from ..building import Value
from ..graph import NO_ID, Constant, Graph, Operation
from ..operators import OPERATORS, precision, quantities, row_of
from ..operators.planar import PLANAR
from ..operators.row import Kind
from ..variants import VARIANT
from .draft import Draft, rewrite
from .onnx_runtimes import OnnxRuntime
from .transposes import on_pixels

_ALSO_IN_ANY_LAYOUT = ("BATCH_NORM", "CONCATENATION", "MEAN", "PAD")
_CUTS = ("SPLIT", "SPLIT_V", "SLICE")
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
    kind, channels, packed = row_of(op).kind, next(filter(None, op.inputs)).shape[-1:], all(arrival.packed)
    if op.type.startswith(PLANAR) or not op.options.keys().isdisjoint(("line", "overridable", VARIANT)):
        packed = False
    elif kind is Kind.CONVOLUTION:
        filters, _, _, depth = op.inputs[1].shape
        groups = channels[0] // depth if row_of(op).mixes_channels else 1
        if row_of(op).mixes_channels and groups == 1 and depth < block and op.inputs[1].constant:
            return _FIRST_LAYER
        whole_blocks = groups == 1 or (depth % block == 0 and filters // groups % block == 0)
        single = op.options.get("depth_multiplier", 1) == 1
        packed = op.inputs[1].constant is not None and channels[0] % 4 == 0 and whole_blocks and single
    elif kind is Kind.POOL:
        is_global = op.outputs[0].shape[1:3] == (1, 1) and op.options.get("whole", "pads" not in op.options)
        packed = channels[0] % block == 0 and (packed or arrival.from_caller or not is_global)
    elif op.type in ("MaxPool", "AveragePool"):
        packed = bool(quantities(op)["blocked"])
    elif kind is Kind.RESIZE:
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


def _channels_last(op: Operation, arrival: Arrival, block: int) -> Layouts:
    """Runtimes whose own layout is NHWC, and whose pointwise kernels, pools and joins take any."""
    kind = row_of(op).kind
    if kind is Kind.CONVOLUTION or op.type == "TRANSPOSE_CONV":
        reads_planes = op.type == "CONV_2D" and op.inputs[0].shape[-1] <= 3 and not any(arrival.packed)
        return _FIRST_LAYER if reads_planes and precision(op) != "int8" else _PACKED
    if kind in (Kind.POOL, Kind.RESIZE) and precision(op) == "int8":
        return _PACKED
    follows = kind in (Kind.ELEMENTWISE, Kind.POOL, Kind.RESIZE) or op.type in _ALSO_IN_ANY_LAYOUT
    return _PACKED if follows and any(arrival.packed) and len(op.outputs[0].shape) in (3, 4) else _PLAIN


def _in_8_bits(op: Operation, arrival: Arrival, block: int) -> Layouts:
    """ONNX Runtime wraps its integer convolutions in transposes, and pushes those on while they become no more."""
    if row_of(op).kind is Kind.CONVOLUTION or op.type == "AVERAGE_POOL_2D":
        return _PACKED
    most_are_packed = 2 * sum(arrival.packed) > len(arrival.packed)
    return _PACKED if most_are_packed and _takes_any_layout(op) else _PLAIN


def _takes_any_layout(op: Operation) -> bool:
    row = row_of(op)
    is_of_images = all(len(tensor.shape) == 4 for tensor in op.outputs) or row.kind is Kind.REDUCTION
    follows = row.kind in (Kind.ELEMENTWISE, Kind.POOL, Kind.RESIZE) or op.type in (*_ALSO_IN_ANY_LAYOUT, *_CUTS)
    return follows and is_of_images


def _policy(op: Operation, runtime: OnnxRuntime) -> Optional[Policy]:
    """None where the runtime keeps the file's layout."""
    if runtime.channels_last_in_int8 and precision(op) == "int8":
        return _in_8_bits if runtime.knows_exports else _channels_last
    if runtime.channels_last:
        return _channels_last
    return _in_blocks if runtime.channel_block and precision(op) == "float32" else None


def with_layout_changes(graph: Graph, runtime: OnnxRuntime) -> Graph:
    """A plane-form graph with only those REORDER nodes that cost time."""
    planner = _LayoutPlanner(runtime)
    graph = rewrite(graph, planner.step, lambda draft, value: planner.in_layout(draft, value, False))
    return _without_views(graph) if runtime.has_free_views else graph


def _without_views(graph: Graph) -> Graph:
    """For a runtime that does not even visit them."""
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


class _LayoutPlanner:
    """Values keep their NCHW shapes here, while window operators and REORDER go on describing theirs in NHWC."""

    def __init__(self, runtime: OnnxRuntime) -> None:
        self._runtime = runtime
        self._packed: set[int] = set()
        self._between_integers: set[int] = set()  # packed floats that are in NHWC, and not in blocks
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
            if is_nhwc and _policy(op, self._runtime) in (_channels_last, _in_8_bits):
                op = _as_view(op)
            made = draft.append(op, [read])[0]
            self._twins[value.id, as_pixels] = Value(made.id, image if as_pixels else value.tensor)
            if packed:
                self._packed.add(made.id)
        return self._twins[value.id, as_pixels]

    def _is_view(self, op: Operation, layouts: Layouts) -> bool:
        shares_memory = layouts == _PLAIN and self._runtime.has_free_views and _is_contiguous(op)
        return op.type == "RESHAPE" or shares_memory

    def _is_run_as_a_convolution(self, draft: Draft, value: Value) -> bool:
        """In blocks, a batch norm becomes a depthwise convolution, which takes in a ReLU that alone reads it."""
        is_in_blocks = self._runtime.knows_exports and self._runtime.channel_block and value.id in self._packed
        return bool(is_in_blocks and draft.source(value, "BATCH_NORM") and draft.readers[value.id] == 1)

    def _in_planes(self, draft: Draft, value: Any) -> Any:
        """A float kernel that works in blocks cannot take NHWC for those."""
        return self.in_layout(draft, value, False) if value and value.id in self._between_integers else value

    def _follows_integers(self, op: Operation, computed: list[Value]) -> bool:
        """Whether it is a conversion, or a float operator after one, that keeps an integer convolution's layout."""
        if not self._runtime.channels_last_in_int8 or not computed or row_of(op).reads_pixels:
            return False
        leaves_integers = op.type == "DEQUANTIZE"
        are_packed = all(v.id in self._packed and (leaves_integers or v.id in self._between_integers) for v in computed)
        return are_packed and precision(op) != "int8" and _takes_any_layout(op)

    def _in_pixels(
        self, draft: Draft, op: Operation, operands: list[Any], is_between_integers: bool = False
    ) -> list[Value]:
        """An operator that takes any layout is priced by the shapes that it really sees."""
        results = [Value(value.id, tensor) for value, tensor in zip(draft.append(on_pixels(op), operands), op.outputs)]
        self._packed.update(value.id for value in results if len(value.shape) == 4)
        self._between_integers.update(value.id for value in results if is_between_integers)
        return results

    def step(self, draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
        if op.type == "REORDER":
            return [Value(operands[0].id, op.inputs[0] if op.options["packs"] else op.outputs[0])]
        if op.type == "TRANSPOSE" and operands[0].id in self._packed and op.inputs[1].ints == _TO_PIXELS:
            return [self.in_layout(draft, operands[0], False, as_pixels=True)]
        if op.type == "RELU" and self._is_run_as_a_convolution(draft, operands[0]):
            return operands
        row = row_of(op)
        if row.kind in (Kind.CONVOLUTION, Kind.POOL):
            operands[0] = _without_padding(draft, operands[0])
        images = [operands[row.data]] if row.reads_pixels else operands
        computed = [value for value in images if value and value.id != NO_ID]
        policy, layouts = _policy(op, self._runtime), _PLAIN
        if self._runtime.knows_exports and self._follows_integers(op, computed):
            return self._in_pixels(draft, op, operands, is_between_integers=True)
        if policy and computed:
            source = draft.source(computed[0])
            after_convolution = bool(source) and row_of(source[0]).kind is Kind.CONVOLUTION
            is_only_reader = draft.readers[computed[0].id] == 1
            if policy is _in_blocks:
                operands = [self._in_planes(draft, value) for value in operands]
                computed = [self._in_planes(draft, value) for value in computed]
            packed = [value.id in self._packed for value in computed]
            arrival = Arrival(packed, not source, after_convolution and is_only_reader)
            layouts = policy(op, arrival, self._runtime.channel_block)
        if policy is _in_8_bits and layouts == _PACKED and not row.reads_pixels:
            operands = [self.in_layout(draft, value, value in computed) for value in operands]
            return self._in_pixels(draft, op, operands)
        if policy and layouts == _PLAIN and PLANAR + op.type in OPERATORS:
            op = op.replace(type=PLANAR + op.type)
        elif policy is _in_blocks and layouts == _PACKED and op.type == "CONV_2D":
            op = _in_whole_blocks(op, self._runtime.channel_block)
        elif VARIANT not in op.options and self._is_view(op, layouts):
            op = _as_view(op)
        results = draft.append(op, [self.in_layout(draft, v, layouts.takes_packed and v in computed) for v in operands])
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
