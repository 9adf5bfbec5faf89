"""Reads nn-Meter's IR, a JSON object of nodes from a TensorFlow graph, and lowers it as TFLite's converter would.

The shapes that the file records are often wrong (after a pool that a Mean follows, and where a product broadcasts),
so all are worked out again from the input's.
"""

from __future__ import annotations

import json
from collections import deque
from typing import Any, Callable, Iterator, Mapping, Optional

from ..building import Value, fixed, ints, made_up, weights
from ..errors import ModelError
from ..graph import UNKNOWN, Graph, Port, Tensor, constant
from ..lowering.converter import for_tflite
from ..resolve import MAX_STEPS, MISFITS, fed_inputs
from .checked import CheckedDraft
from .request import Request, refuse_signature

MAX_FILE_BYTES = 64 << 20  # MobileNetV3 takes 240 KB


def read(data: Any, request: Request) -> Graph:
    refuse_signature(request)
    if len(data) > MAX_FILE_BYTES:
        raise ModelError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a graph in JSON")
    try:
        nodes = {name: _Node(name, entry) for name, entry in json.loads(bytes(data)).items()}
    except (RecursionError, *MISFITS) as error:
        raise ModelError(
            "it is JSON, but damaged or not a graph in nn-Meter's IR\n  Check the path, or export it again."
        ) from error
    return for_tflite(_build(nodes, request))


class _Node:
    def __init__(self, name: str, entry: Mapping[str, Any]) -> None:
        self.name, self.type = name[:500], str(entry["attr"]["type"])
        self.options: dict[str, Any] = dict(entry["attr"].get("attr") or {})
        self.sources = [str(source) for source in entry.get("inbounds") or ()]
        self.readers = [str(reader) for reader in entry.get("outbounds") or ()]
        self.shapes = [tuple(map(int, shape)) for shape in entry["attr"].get("output_shape") or ()]

    def pair(self, *names: str) -> tuple[int, int]:
        """Given for height and width, or for all four axes."""
        values = next((self.options[name] for name in names if self.options.get(name)), (1, 1))
        height, width = map(int, values[1:3] if len(values) == 4 else values)
        if min(height, width) < 1:
            raise ValueError(f"its {names[0]} must be at least 1")
        return height, width


def _in_order(nodes: Mapping[str, _Node]) -> Iterator[tuple[str, list[str]]]:
    """Each node's name after those of its sources. Sources that the file lacks are weights."""
    sources = {name: [source for source in node.sources if source in nodes] for name, node in nodes.items()}
    unlisted = {name for name, listed in sources.items() if not listed}
    for name, node in nodes.items():
        for reader in unlisted.intersection(node.readers):
            sources[reader].append(name)
    readers: dict[str, list[str]] = {name: [] for name in nodes}
    for name, listed in sources.items():
        for source in listed:
            readers[source].append(name)
    waiting = {name: len(listed) for name, listed in sources.items()}
    ready = deque(name for name, count in waiting.items() if not count)
    while ready:
        name = ready.popleft()
        yield name, sources[name]
        for reader in readers[name]:
            waiting[reader] -= 1
            if not waiting[reader]:
                ready.appendleft(reader)
    if any(waiting.values()):
        raise ModelError("its nodes form a cycle\n  Export it again.")


def _build(nodes: Mapping[str, _Node], request: Request) -> Graph:
    if len(nodes) > MAX_STEPS:
        raise ModelError(f"it has more operators than the limit of {MAX_STEPS:,}")
    declared = [
        Port(name, 0, Tensor(tuple(max(size, UNKNOWN) for size in node.shapes[0])))
        for name, node in nodes.items()
        if node.type == "Placeholder" and node.shapes
    ]
    if not declared:
        raise ModelError("it has no Placeholder node with a shape, so it has no input\n  Export it again.")
    draft = CheckedDraft()
    values = {port.name: draft.feed(port.name, tensor) for port, tensor in fed_inputs(declared, request.shapes or {})}
    parts: dict[str, Iterator[Value]] = {}  # a Split's readers each take the next of its parts
    unread: dict[str, Value] = {}
    for name, sources in _in_order(nodes):
        node = nodes[name]
        if name in values:
            continue
        if node.type not in _OPERATORS:
            raise ModelError(
                f"lathost has no rule for the operator {node.type[:80]} ({node.name!r})\n"
                "  Convert the model to .tflite or ONNX, and give that file."
            )
        with draft.following(node.type, node.name):
            operands = [next(parts.get(source, iter(())), values[source]) for source in sources]
            made = _OPERATORS[node.type](draft, node, *operands)
        if isinstance(made, list):
            parts[name], made = iter(made), made[-1]
        values[name] = unread[name] = made
        for source in sources:
            unread.pop(source, None)
    return draft.graph(list(unread.values()))


def _placement(node: _Node, x: Value, window: tuple[int, int]) -> dict[str, Any]:
    """A graph that came from ONNX gives margins in place of a padding's name."""
    stride, pads = node.pair("strides"), node.options.get("pads") or ()
    padding = str(node.options.get("padding") or ("same" if any(pads) else "valid")).lower()
    if padding not in ("same", "valid"):
        raise ValueError(f"it has the padding {padding[:20]}")
    return {"stride": stride, "padding": "same" if window[0] > x.shape[1] or window[1] > x.shape[2] else padding}


def _conv(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    shape = node.options.get("weight_shape", ())
    window = node.pair("kernel_shape", "ks") if "kernel_shape" in node.options else (int(shape[0]), int(shape[1]))
    channels, groups = node.shapes[0][-1], int(node.options.get("group", 1))
    options = {**_placement(node, x, window), "dilation": node.pair("dilations")}
    if node.type == "DepthwiseConv2dNative" or groups == x.channels > 1:
        kernel = fixed(weights(1, *window, channels, fan_in=window[0] * window[1]))
        return draft.apply("DEPTHWISE_CONV_2D", x, kernel, depth_multiplier=channels // x.channels, **options)
    depth = x.channels // groups
    kernel = fixed(weights(channels, *window, depth, fan_in=window[0] * window[1] * depth))
    return draft.apply("CONV_2D", x, kernel, **options)


def _pool(draft: CheckedDraft, node: _Node, x: Value) -> Value:
    window = node.pair("ksize", "kernel_shape")
    type = "MAX_POOL_2D" if node.type == "MaxPool" else "AVERAGE_POOL_2D"
    return draft.apply(type, x, window=window, **_placement(node, x, window))


def _mean(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    axes = node.options.get("reduction_indices") or (1, 2)
    return draft.apply("MEAN", x, ints(axes), keep_dims=len(node.shapes[0]) == len(x.shape))


def _dense(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    x = draft.reshape(x, (x.shape[0], x.tensor.size // x.shape[0])) if len(x.shape) > len(node.shapes[0]) else x
    matrix = fixed(weights(node.shapes[0][-1], x.channels, fan_in=x.channels))
    return draft.apply("FULLY_CONNECTED", x, matrix, keep_num_dims=len(x.shape) > 2)


def _constant(draft: CheckedDraft, node: _Node) -> Value:
    shape, values = node.shapes[0] if node.shapes else (), node.options.get("constant")
    if not shape and isinstance(values, list) and len(values) == 1:
        return fixed(constant(values[0], "float32"))
    return fixed(weights(*shape))


def _binary(type: str) -> Callable[..., Value]:
    def apply(draft: CheckedDraft, node: _Node, x: Value, y: Optional[Value] = None) -> Value:
        return draft.apply(type, x, y or made_up(x, x.channels))

    return apply


def _unary(type: str, **options: Any) -> Callable[..., Value]:
    return lambda draft, node, x, *_: draft.apply(type, x, **options)


def _reshape(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    shape = node.shapes[0]
    return draft.apply("RESHAPE", x, ints((-1, *shape[1:]) if UNKNOWN not in shape else shape))


def _axis(node: _Node, name: str) -> int:
    axis = node.options.get(name, -1)
    return int(axis[0] if isinstance(axis, list) else axis)


def _concat(draft: CheckedDraft, node: _Node, *operands: Value) -> Value:
    return draft.apply("CONCATENATION", *(value for value in operands if value.shape), axis=_axis(node, "axis"))


def _split(draft: CheckedDraft, node: _Node, *operands: Value) -> list[Value]:
    x, axis = next(value for value in operands if value.shape), _axis(node, "split_dim")
    parts = x.shape[axis] // node.shapes[0][axis]
    if parts > MAX_STEPS:
        raise ValueError(f"it has {parts} parts")
    return draft.apply_all("SPLIT", ints(axis), x, num_splits=parts)


def _slice(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    sizes = [whole if size < 0 else size for size, whole in zip(node.shapes[0], x.shape)]
    return draft.apply("SLICE", x, ints([0] * len(x.shape)), ints(sizes))


def _pad(draft: CheckedDraft, node: _Node, x: Value, *_: Value) -> Value:
    added = [max(size - now, 0) for size, now in zip(node.shapes[0], x.shape)]
    return draft.apply("PAD", x, ints([(count // 2, count - count // 2) for count in added]))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Const": _constant,
    "Identity": lambda draft, node, x: x,
    **dict.fromkeys(("Conv2D", "Conv", "DepthwiseConv2dNative"), _conv),
    **dict.fromkeys(("MaxPool", "AvgPool", "AveragePool"), _pool),
    **dict.fromkeys(("Mean", "ReduceMean", "GlobalAveragePool"), _mean),
    **dict.fromkeys(("MatMul", "Gemm"), _dense),
    **dict.fromkeys(
        ("FusedBatchNorm", "FusedBatchNormV3", "BatchNormalization"),
        lambda draft, node, x, *_: draft.apply("BATCH_NORM", x, made_up(x, x.channels), axis=len(x.shape) - 1),
    ),
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), _binary("ADD")),
    **dict.fromkeys(("Div", "RealDiv"), _binary("DIV")),
    "Mul": _binary("MUL"),
    "Sub": _binary("SUB"),
    "Relu": _unary("RELU"),
    **dict.fromkeys(("Relu6", "Clip"), _unary("RELU6")),
    "LeakyRelu": _unary("LEAKY_RELU", alpha=0.1),
    "Sigmoid": _unary("LOGISTIC"),
    "HardSigmoid": _unary("HARD_SIGMOID"),
    "Tanh": _unary("TANH"),
    "Softmax": _unary("SOFTMAX", beta=1.0),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze"), _reshape),
    "Transpose": lambda draft, node, x, *_: draft.transpose(x, node.options["perm"]),
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    "Split": _split,
    **dict.fromkeys(("Slice", "StridedSlice"), _slice),
    "Pad": _pad,
}
