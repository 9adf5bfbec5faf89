"""Matrix products and recurrent layers."""

from __future__ import annotations

from host.catalog.draw import Draw
from host.catalog.entry import WEIGHTED, Entry, variants_of
from host.catalog.forms import STORED_AS_INT4, STORED_AS_INT8
from predictor.builder import Network
from predictor.building import operation, weights
from predictor.graph import NO_ID, Constant, Quantization, Tensor
from predictor.precision import ACTIVATION_SCALES
from predictor.variants import COMPUTED_WEIGHTS, IN_BLOCKS, SIGNED_ACTIVATIONS

_STORED = (STORED_AS_INT8, STORED_AS_INT4)


def dense_sizes(draw: Draw) -> tuple[int, int, int]:
    """The rows, depth and units of a classifier, or of a transformer's layer on its tokens."""
    if draw.chance(0.35):
        width = 32 * draw.typical(2, 10, 32)
        sides = [width, width * draw.choice((1, 1, 2, 3, 4, 4))]
        draw.shuffle(sides)
        return draw.typical(8, 128, 3200), sides[0], sides[1]
    if draw.chance(0.07):  # a few values are mixed at each of many places, as the heads of an attention may be
        return draw.size(1000, 200_000), draw.size(2, 32), draw.size(1, 32)
    rows = 1 if draw.chance(0.55) else draw.typical(2, 64, 4096)
    return rows, draw.channels(256, 4096 if rows > 1 else 16384), draw.channels(200, 4096)


def _dense(net: Network, draw: Draw) -> None:
    rows, depth, units = dense_sizes(draw)
    depth += -depth % 32 if IN_BLOCKS in draw.variant else depth % 2 if draw.precision == "int4" else 0
    shape = (1, rows, depth) if draw.chance(0.3) else (rows, depth)
    net.dense(draw.feed(net, shape), units, draw.activation(), bias=draw.chance(0.8))


def _matmul(net: Network, draw: Draw) -> None:
    tokens, head = draw.rounded(draw.tokens()), draw.choice((32, 64, draw.channels(48, 256)))
    batch = draw.choice(((1, draw.size(1, 16)), (draw.size(1, 64),)))
    rows, depth, columns = draw.choice(((tokens, head, tokens), (tokens, tokens, head)))
    if draw.chance(0.3):
        rows, depth, columns = draw.size(1, 512), draw.channels(), draw.channels()
    elif draw.chance(0.12):  # a decoder's one new token attends to all that it has cached
        rows, (depth, columns) = 1, draw.sample((head, draw.size(16, 4096)), 2)
    left, right = (draw.chance(odds) and draw.variant != SIGNED_ACTIVATIONS for odds in (0.05, 0.3))
    x = draw.feed(net, (*batch, depth, rows) if left else (*batch, rows, depth))
    shape = (columns, depth) if right else (depth, columns)
    if draw.precision == "dynamic" or draw.variant in _STORED or draw.chance(0.1):
        net.apply("BATCH_MATMUL", x, weights(*shape, fan_in=depth), adj_x=left, adj_y=right)
    else:
        net.apply("BATCH_MATMUL", x, draw.feed(net, (*batch, *shape)), adj_x=left, adj_y=right)


def _lstm(net: Network, draw: Draw) -> None:
    steps, batch = draw.size(1, 100), draw.size(2, 8) if draw.chance(0.1) else 1
    depth, units, time_major = draw.channels(64, 768), draw.rounded(draw.typical(8, 80, 512)), draw.chance(0.2)
    shape = (steps, batch, depth) if time_major else (batch, steps, depth)
    matrices = [weights(units, size, fan_in=size) for size in (depth, units) for _ in range(4)]
    biases = [weights(units) for _ in range(4)]
    output = cell = Tensor((batch, units), is_state=True)
    native = None
    if draw.precision == "int8":  # converting leaves an LSTM in float, since its integer form has operands of its own
        scale = ACTIVATION_SCALES["int8"]
        x = net.input(*shape, dtype="int8", quantization=scale)
        matrices = [Tensor(each.shape, "int8", Constant(low=-127, high=127), Quantization(5e-4)) for each in matrices]
        biases = [Tensor((units,), "int32", Constant(low=-500, high=500), Quantization(2e-5)) for _ in biases]
        output = Tensor((batch, units), "int8", None, scale, True)
        cell = Tensor((batch, units), "int16", None, Quantization(2.0**-11), True)
        native = {"intermediates": [*[Tensor((0,))] * 4, Tensor((0,), "int8", None, scale)]}
    else:
        x = net.input(*shape)
    operands = [x.tensor, *matrices, None, None, None, *biases, None, None, output, cell, None, None, None, None]
    op = operation("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, activation="tanh", cell_clip=10.0, time_major=time_major)
    net.place(op.replace(native=native), (x.id, *[NO_ID] * 23))


DENSE_TERMS = (
    "rows:R channels:C depth:K",
    "rows:R channels:C",
    "rows depth:K",
    "channels:C depth:K",
    "rows",
    "channels",
    "rows:R channels:C blocks",
)
_DENSE_FORMS = (
    *WEIGHTED,
    "float32-int4",
    *variants_of("float32-int4", IN_BLOCKS),
    *variants_of("float32", COMPUTED_WEIGHTS, *_STORED),
    *variants_of("int8", COMPUTED_WEIGHTS),
)
MATMUL_TERMS = (
    "matrices rows:R channels:C depth:K",
    "matrices rows channels:C",
    "matrices rows depth",
    "right_matrices channels:C depth:K",
    "matrices channels:C depth",
    "matrices rows",
    "matrices",
)
_LSTM_TERMS = (
    "steps batch units:K depth:C",
    "steps batch units:K recurrent_depth:C",
    "steps units depth",
    "steps units recurrent_depth",
    "steps batch units:C",
    "steps batch",
    "steps",
)

ENTRIES = [
    Entry("FULLY_CONNECTED", _dense, DENSE_TERMS, _DENSE_FORMS, 0.2),
    Entry(
        "BATCH_MATMUL",
        _matmul,
        MATMUL_TERMS,
        ("float32", "int8", "int16", "dynamic", *variants_of("float32", *_STORED)),
        0.06,
    ),
    Entry("UNIDIRECTIONAL_SEQUENCE_LSTM", _lstm, _LSTM_TERMS, ("float32", "int8", "dynamic"), 0.03),
]
