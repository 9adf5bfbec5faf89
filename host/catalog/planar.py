"""The operators that only ONNX's runtimes have. None has a precision here: `onnx_families` gives them theirs."""

from __future__ import annotations

from functools import cache, partial

from host.catalog import windows
from host.catalog.draw import Draw
from host.catalog.entry import Entry
from predictor import Value
from predictor.builder import Network
from predictor.building import factors, weights
from predictor.graph import NO_ID, Node, Operation, Shape, Tensor
from predictor.operators import OPERATORS
from predictor.operators.planar import GATES, PLANAR


def _planes(draw: Draw) -> Shape:
    batch, channels, height, width = shape = draw.planes(3e6)
    return shape if draw.chance(0.8) else (batch, channels, height * width)


def _batch_norm(net: Network, draw: Draw) -> None:
    x = draw.feed(net, _planes(draw) if draw.chance(0.9) else (draw.size(1, 32), draw.channels(200)))
    net.apply("BATCH_NORM", x, factors(x.shape[1]), axis=1)


def _instance_norm(net: Network, draw: Draw) -> None:
    x = draw.feed(net, _planes(draw))
    net.apply("INSTANCE_NORM", x, factors(x.shape[1]), factors(x.shape[1]))


def _layer_norm(net: Network, draw: Draw) -> None:
    x = draw.feed(net, (1, draw.size(1, 5000), draw.channels(160)))
    net.apply("LAYER_NORM", x, factors(x.channels), factors(x.channels), axis=2)


def recurrent_sizes(draw: Draw) -> tuple[int, int, int, int]:
    """The steps, the batch, the inputs at each step, and the cells."""
    steps, batch = 1 if draw.chance(0.4) else draw.size(2, 100), draw.size(2, 400) if draw.chance(0.25) else 1
    return steps, batch, draw.channels(100, 768), draw.rounded(draw.typical(2, 100, 512))


def _recurrent(operator: str, net: Network, draw: Draw) -> None:
    steps, batch, depth, units = recurrent_sizes(draw)
    directions, rows = 2 if steps > 1 and draw.chance(0.3) else 1, GATES[operator] * units
    matrices = (weights(directions, rows, size, fan_in=size) for size in (depth, units))
    states = (net.input(directions, batch, units) for _ in range(GATES[operator] - 2))
    net.apply(operator, net.input(steps, batch, depth), *matrices, weights(directions, 2 * rows), *states)


def _off_the_fast_path(entry: Entry, net: Network, draw: Draw) -> None:
    """Convolutions end up there when they are 1-D, or when a batch norm that is not folded stands for their bias."""
    is_convolution = entry.operator.endswith("CONV_2D")
    if is_convolution and draw.chance(0.3):
        taps = draw.choice((1, 3, 3, 3, 5, 7, draw.size(2, 64)))
        x, stride = net.input(1, 1, draw.size(1, 4000), draw.channels(100)), (1, draw.choice((1, 1, 2)))
        if entry.operator == "CONV_2D":
            net.conv(x, draw.channels(100), (1, taps), stride, draw.activation())
        else:
            net.depthwise(x, (1, taps), stride, draw.activation())
    else:
        entry.sample(net, draw)
    op, inputs, outputs, _ = net.nodes.pop()
    if is_convolution and draw.chance(0.3):
        op, inputs = op.replace(inputs=op.inputs[:2], options={**op.options, "activation": None}), inputs[:2]
    elif is_convolution and draw.chance(0.5):  # as between conversions, where a DEQUANTIZE makes the weights
        fed = net.input(*op.inputs[1].shape)
        op = op.replace(inputs=(op.inputs[0], fed.tensor, *op.inputs[2:]), options={**op.options, "activation": None})
        inputs = (inputs[0], fed.id, *inputs[2:])
    net.nodes.append(Node(op.replace(type=PLANAR + op.type), inputs, outputs))


def read_one_pixel(net: Network, x: Value) -> Value:
    """Takes an image in the runtime's own layout, and next to no time: it reads one pixel."""
    return net.depthwise(x, 1, (x.shape[1], x.shape[2]), padding="valid")


def _reorder(counted: bool, net: Network, draw: Draw) -> None:
    if draw.chance(0.35):  # a segmenter's result: large planes, of a few classes
        side = draw.choice((8, 32, 32)) * draw.size(2, 10)
        reorder(counted, net, (1, side, side, 4 * draw.size(2, 20)), packs=False)
    else:
        channels, packs = 4 * draw.typical(2, 12, 300), draw.chance(0.6)
        reorder(counted, net, draw.image(channels, 3e6), packs)


def reorder(counted: bool, net: Network, image: Shape, packs: bool) -> None:
    """Two networks that differ in one change of layout. The runtime makes that itself, so its node is a dead end."""
    if packs:
        x = net.input(*image)
        read_one_pixel(net, x)
        net.depthwise(net.input(*image) if counted else x, 1, (image[1] + 1, image[2]), "relu", padding="valid")
    else:
        x = net.conv(net.input(*image[:3], 1), image[3])
        read_one_pixel(net, x)
    if counted:
        op = Operation("REORDER", (x.tensor,), (x.tensor,), {"packs": packs})
        net.nodes.append(Node(op, (NO_ID if packs else x.id,), (net.last_id + 1,)))


@cache
def call_of(inputs: int, outputs: int, steps: int = 0) -> Operation:
    return Operation("CALL", (Tensor(()),), (Tensor(()),), {"inputs": inputs, "outputs": outputs, "steps": steps})


def _call(net: Network, draw: Draw) -> None:
    """A few tiny kernels that nothing fuses, with varying numbers of inputs and outputs, and a dead end."""
    values = [net.input(1, 2) for _ in range(draw.randint(1, 4))]
    outputs = draw.randint(len(values), 6)
    for index in range(outputs):
        x = values[index % len(values)]
        for _ in range(draw.choice((1, 1, 2, 4))):
            x = net.dense(x, 2)
    net.place(call_of(len(values), outputs, len(net.nodes)), (NO_ID,))


_NORM_TERMS = ("runs inner:C", "runs")
RECURRENT_TERMS = (
    "directions steps batch units depth",
    "directions steps batch units units",
    "directions steps units units",
    "directions units depth",
    "directions steps batch units",
    "directions steps batch depth",
    "directions steps batch",
    "directions steps",
)
_PLANE_TERMS = ("channels", "lines channels", "lines channels window", "channels window")
_LAST_PASS = ("out bias", "out activation")
_MORE_TERMS = {
    "CONV_2D": (
        *_LAST_PASS,
        "lines patch groups",
        "patch groups",
        "rows:16 filters:R patch groups",
        "filters patch groups",
    ),
    "DEPTHWISE_CONV_2D": (*_LAST_PASS, *_PLANE_TERMS, "rows depth window", "lines depth window", "depth window"),
}

ENTRIES = [
    Entry("REORDER", partial(_reorder, True), ("out", "rows channels:C", "rows"), (), 0.05, partial(_reorder, False)),
    Entry("CALL", _call, ("steps", "inputs", "outputs"), (), 0.03),
    Entry("BATCH_NORM", _batch_norm, _NORM_TERMS, (), 0.01),
    Entry("INSTANCE_NORM", _instance_norm, _NORM_TERMS, (), 0.003),
    Entry("LAYER_NORM", _layer_norm, _NORM_TERMS, (), 0.015),
    Entry("LSTM", partial(_recurrent, "LSTM"), RECURRENT_TERMS, (), 0.03),
    Entry("GRU", partial(_recurrent, "GRU"), RECURRENT_TERMS, (), 0.01),
    *(
        Entry(
            PLANAR + entry.operator,
            partial(_off_the_fast_path, entry),
            (*entry.terms, *_MORE_TERMS.get(entry.operator, _PLANE_TERMS[:2])),
            (),
            entry.share / 3,
        )
        for entry in windows.ENTRIES
        if PLANAR + entry.operator in OPERATORS
    ),
]
