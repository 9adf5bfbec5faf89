"""Operators that only move values."""

from __future__ import annotations

from functools import partial

from host.catalog.draw import Draw, indices
from host.catalog.entry import EACH_WIDTH, FLOAT, MOVED, Entry, variants_of
from host.catalog.forms import FLOAT_OUTPUT, STORED_AS_INT4, STORED_AS_INT8
from host.catalog.windows import COPY_TERMS
from predictor import Value
from predictor.builder import Network
from predictor.building import made_up, weights
from predictor.graph import Quantization, Shape, Tensor, constant
from predictor.operators.movement import with_size
from predictor.precision import PRECISIONS
from predictor.variants import IN_BLOCKS

_RANKS = (2, 3, 3, 4, 4, 4, 4)


def _view(operator: str | None, net: Network, draw: Draw) -> None:
    """Between two other operators, where a runtime need not copy at all."""
    shape = (1, *draw.shape(2e6, (1, 2, 3)))
    join = "LOGICAL_AND" if draw.precision == "bool" else "ADD"
    x = net.apply(join, draw.feed(net, shape), draw.feed(net, shape))
    if operator == "RESHAPE":
        x = net.reshape(x, -1, shape[-1])
    elif operator == "SQUEEZE":
        x = net.apply(operator, x, squeeze_dims=(0,))
    elif operator:
        x = net.apply(operator, x, constant(0))
    net.apply(join, x, draw.feed(net, x.shape))


def _axis(draw: Draw, shape: Shape) -> int:
    return len(shape) - 1 if draw.chance(0.6) else draw.randrange(len(shape))


def _parts(draw: Draw) -> int:
    return draw.pick({2: 10, 3: 3, 4: 3, 6: 2, draw.size(5, 50): 1.5})


def _concat(net: Network, draw: Draw) -> None:
    shape, equal = draw.shape(5e6, _RANKS), draw.chance(0.5)
    axis, parts = _axis(draw, shape), _parts(draw)
    most = max(shape[axis] * 2 // parts, 1)
    values = [
        draw.feed(net, with_size(shape, axis, most if equal else draw.rounded(draw.size(1, most))))
        for _ in range(parts)
    ]
    if draw.precision == "uint8" and draw.chance(0.3):  # only this type may join inputs of different scales
        for index, port in enumerate(net.ports):
            tensor = Tensor(port.tensor.shape, "uint8", None, Quantization(0.05 + index / 100, 120))
            net.ports[index], values[index] = port._replace(tensor=tensor), Value(port.id, tensor)
    net.concat(values, axis)


def _pack(net: Network, draw: Draw) -> None:
    shape = draw.shape(5e5, (1, 2, 3))
    net.apply(
        "PACK",
        *(values := [draw.feed(net, shape) for _ in range(_parts(draw))]),
        axis=draw.randint(0, len(shape)),
        values_count=len(values),
    )


def _split(operator: str, net: Network, draw: Draw) -> None:
    shape, parts = draw.shape(3e6, _RANKS), _parts(draw)
    axis = _axis(draw, shape)
    each = max(shape[axis] // parts, 1)
    if operator == "UNPACK":
        net.apply(operator, draw.feed(net, with_size(shape, axis, parts)), axis=axis, num=parts)
    elif operator == "SPLIT":
        net.apply(operator, constant(axis), draw.feed(net, with_size(shape, axis, each * parts)), num_splits=parts)
    else:
        sizes = [draw.size(1, each * 2) for _ in range(parts)]
        net.apply(
            operator,
            draw.feed(net, with_size(shape, axis, sum(sizes))),
            constant(sizes),
            constant(axis),
            num_splits=parts,
        )


def _pad(operator: str, net: Network, draw: Draw) -> None:
    kind = draw.pick({"spatial": 6, "channels": 0 if operator == "MIRROR_PAD" else 3, "any": 2})
    shape = draw.shape(2e6, (2, 3, 4)) if kind == "any" else draw.image(high=6e6)
    margins = [(0, 0)] * len(shape)
    if kind == "spatial":
        margins[1] = margins[2] = draw.pick({(1, 1): 6, (0, 1): 2, (2, 2): 1, (1, 2): 1, (4, 4): 1})
        margins = [(0, 0) if size == 1 and max(shape[1:3]) > 1 else pair for size, pair in zip(shape, margins)]
    elif kind == "channels":
        margins[3] = (0, draw.rounded(draw.size(max(shape[3] / 8, 1), shape[3])))
    else:
        margins[draw.randrange(len(shape))] = (draw.size(1, 16),) * 2
    if operator == "MIRROR_PAD":
        margins = [(min(before, size - 1), min(after, size - 1)) for (before, after), size in zip(margins, shape)]
    x = draw.feed(net, shape)
    filler = made_up(x)
    net.apply(operator, x, constant(margins), *([filler] if operator == "PADV2" else []))


def _slice(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(3e6, (1, *_RANKS))
    start, stop, step, shrink = [0] * len(shape), list(shape), [1] * len(shape), 0
    kind = "part" if operator == "SLICE" else draw.pick({"part": 6, "one": 2.5, "every other": 1.5})
    for axis in (
        {_axis(draw, shape) for _ in range(draw.choice((1, 1, 2)))}
        if kind != "every other"
        else {len(shape) // 2, draw.randrange(len(shape))}
    ):
        if kind == "every other":
            step[axis] = 2
        else:
            size = (
                1
                if kind == "one"
                else draw.choice((max(shape[axis] // 2, 1), draw.randint(1, shape[axis]), draw.size(1, shape[axis])))
            )
            start[axis] = draw.choice((0, shape[axis] - size))
            stop[axis] = start[axis] + size
            shrink |= (kind == "one") << axis
    x = draw.feed(net, shape)
    if operator == "SLICE":
        net.apply(operator, x, constant(start), constant([b - a for a, b in zip(start, stop)]))
    else:
        net.apply(operator, x, constant(start), constant(stop), constant(step), shrink_axis_mask=shrink)


def _transpose(net: Network, draw: Draw) -> None:
    kind = draw.pick({"to planes": 3, "to pixels": 3, "heads": 4, "qkv": 2, "tokens": 2, "shuffle": 1, "any": 4})
    batch, height, width, channels = shape = draw.image(high=3e6)
    order = [0, 3, 1, 2]
    if kind == "to pixels":
        shape, order = (batch, channels, height, width), [0, 2, 3, 1]
    elif kind == "heads":
        shape, order = (
            (batch, draw.size(8, 1600), draw.size(2, 16), draw.choice((32, 64, draw.channels(48, 128)))),
            [0, 2, *draw.choice(((1, 3), (1, 3), (3, 1)))],
        )
        if draw.chance(0.4):  # and back
            shape, order = (shape[0], shape[2], shape[1], shape[3]), draw.choice(([0, 2, 1, 3], [0, 1, 3, 2]))
    elif kind == "qkv":  # queries, keys and values that one layer made
        shape = (batch, draw.size(8, 1600), draw.choice((1, 2, 3, 3)), draw.size(1, 12), draw.channels(32, 96))
        order = [2, 0, 3, *draw.choice(((1, 4), (4, 1)))]
    elif kind == "tokens":
        shape, order = (batch, *draw.sample((height * width, channels), 2)), [0, 2, 1]
    elif kind == "shuffle":
        shape, order = (batch, height, width, 2, max(channels // 2, 1)), [0, 1, 2, 4, 3]
    elif kind == "any":
        shape = draw.shape(3e6, (2, 3, 3, 3, 4, 4, 5))
        shape = (draw.size(2, 4), *shape[1:]) if shape[0] == 1 and draw.chance(0.5) else shape
        while (order := draw.sample(range(len(shape)), len(shape))) == sorted(order):
            pass
    net.transpose(draw.feed(net, shape), *order)


def _gather(operator: str, net: Network, draw: Draw) -> None:
    if operator != "GATHER" or draw.chance(0.4):  # an embedding
        words, count = draw.size(40, 4000), draw.size(1, 512 if operator == "EMBEDDING_LOOKUP" else 20_000)
        width = 32 * draw.size(1, 32) if draw.variant else draw.choice((draw.channels(64, 768), draw.channels(), 1))
        rows, looked_up = (words, width), (count, 1) if operator == "GATHER_ND" else (count,)
        # Both ways round, or the fit could take a constant's bytes for the number of indices.
        learnt = draw.precision in PRECISIONS and (bool(draw.variant) or draw.chance(0.7))
        table: Value | Tensor = weights(*rows) if learnt else draw.feed(net, rows)
        chosen: Value | Tensor = net.input(*looked_up, dtype="int32") if learnt else indices(looked_up, words)
        net.apply(operator, *((chosen, table) if operator == "EMBEDDING_LOOKUP" else (table, chosen)))
    else:
        shape = draw.shape(2e6, _RANKS)
        axis = draw.randrange(len(shape))
        picked: Shape = draw.choice(((), (1,), (draw.size(1, shape[axis]),), (max(shape[axis] // 2, 1),)))
        net.apply(operator, draw.feed(net, shape), indices(picked, shape[axis]), axis=axis)


def _reverse(net: Network, draw: Draw) -> None:
    shape = draw.shape(1e6, _RANKS)
    net.apply("REVERSE_V2", draw.feed(net, shape), constant([draw.randrange(len(shape))]))


def _repeat(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(1e6, (*_RANKS, 5))
    axis = draw.randrange(len(shape))
    times = with_size((1,) * len(shape), axis, shape[axis])
    net.apply(operator, draw.feed(net, with_size(shape, axis, 1)), constant(times if operator == "TILE" else shape))


def _update(net: Network, draw: Draw) -> None:
    """As a decoder writes a step into its cache."""
    shape = draw.shape(2e6, _RANKS)
    axis = draw.randrange(len(shape))
    part = draw.feed(net, with_size(shape, axis, draw.size(1, shape[axis])))
    net.apply("DYNAMIC_UPDATE_SLICE", draw.feed(net, shape), part, constant([0] * len(shape)))


def _reverse_sequence(net: Network, draw: Draw) -> None:
    batch, steps = draw.size(1, 8), draw.size(2, 500)
    x = draw.feed(net, (batch, steps, draw.channels()))
    net.apply("REVERSE_SEQUENCE", x, constant([steps] * batch), seq_dim=1, batch_dim=0)


def _diagonal(operator: str, net: Network, draw: Draw) -> None:
    batch, side = draw.size(1, 16), draw.size(2, 300)
    matrices = [draw.feed(net, (batch, side, side))] if operator == "MATRIX_SET_DIAG" else []
    net.apply(operator, *matrices, draw.feed(net, (batch, side)))


_EMBEDDINGS = (
    *("float32", "int8"),
    *variants_of("float32", STORED_AS_INT8, STORED_AS_INT4),
    *variants_of("int8", FLOAT_OUTPUT),
    *variants_of("int4", FLOAT_OUTPUT, f"{FLOAT_OUTPUT}, {IN_BLOCKS}"),
)
_PART_TERMS = (*COPY_TERMS, "parts")
_PAD_TERMS = ("out", *COPY_TERMS, "added", "rows", "rows channels:C", "out rank")
_SLICE_TERMS = (*COPY_TERMS, "rows")
_TRANSPOSE_TERMS = (
    *COPY_TERMS,
    "planes read:C written:C",
    "planes read",
    "planes written",
    "planes",
    "runs scattered",
)

ENTRIES = [
    *(
        Entry(name, partial(_view, name), ("out",), MOVED, 0.001, partial(_view, None))
        for name in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
    ),
    Entry("CONCATENATION", _concat, _PART_TERMS, (*MOVED, "uint8"), 0.02),
    Entry("PACK", _pack, _PART_TERMS, EACH_WIDTH),
    *(Entry(name, partial(_split, name), _PART_TERMS, (*EACH_WIDTH, "int32"), 0.001) for name in ("SPLIT", "SPLIT_V")),
    Entry("UNPACK", partial(_split, "UNPACK"), _PART_TERMS, ("float32", "int8", "int16"), 0.001),
    Entry("PAD", partial(_pad, "PAD"), _PAD_TERMS, MOVED, 0.012),
    Entry("PADV2", partial(_pad, "PADV2"), _PAD_TERMS, EACH_WIDTH, 0.003),
    Entry("MIRROR_PAD", partial(_pad, "MIRROR_PAD"), _PAD_TERMS, EACH_WIDTH, 0.004),
    Entry("SLICE", partial(_slice, "SLICE"), _SLICE_TERMS, MOVED, 0.01),
    Entry("STRIDED_SLICE", partial(_slice, "STRIDED_SLICE"), _SLICE_TERMS, MOVED, 0.003),
    Entry("TRANSPOSE", _transpose, _TRANSPOSE_TERMS, MOVED, 0.04),
    Entry("GATHER", partial(_gather, "GATHER"), COPY_TERMS, EACH_WIDTH, 0.003),
    Entry("GATHER_ND", partial(_gather, "GATHER_ND"), COPY_TERMS, EACH_WIDTH, 0.001),
    Entry("EMBEDDING_LOOKUP", partial(_gather, "EMBEDDING_LOOKUP"), ("out",), _EMBEDDINGS, 0.0005),
    Entry("REVERSE_V2", _reverse, COPY_TERMS, EACH_WIDTH, 0.0001),
    Entry("TILE", partial(_repeat, "TILE"), _SLICE_TERMS, EACH_WIDTH, 0.0005),
    Entry("BROADCAST_TO", partial(_repeat, "BROADCAST_TO"), _SLICE_TERMS, MOVED, 0.002),
    Entry("DYNAMIC_UPDATE_SLICE", _update, ("out", "updates", "runs"), EACH_WIDTH, 0.0003),
    Entry("REVERSE_SEQUENCE", _reverse_sequence, COPY_TERMS, FLOAT, 0.0001),
    *(Entry(name, partial(_diagonal, name), ("out",), FLOAT, 0.0001) for name in ("MATRIX_DIAG", "MATRIX_SET_DIAG")),
]
