"""Operators that pick, count or scatter values by looking at them, and Fourier transforms."""

from __future__ import annotations

from functools import partial
from math import prod

from host.catalog.draw import Draw, indices
from host.catalog.entry import FLOAT, Entry, with_types
from predictor.builder import Network
from predictor.building import factors
from predictor.graph import Constant, Tensor, constant
from predictor.operators.movement import with_size

_RANKS = (1, 2, 3, 3, 4, 4)


def _alone(operator: str, high: float, net: Network, draw: Draw) -> None:
    net.apply(operator, draw.feed(net, draw.shape(high, _RANKS)))


def _unique(operator: str, net: Network, draw: Draw) -> None:
    """The agent's inputs repeat after so many values."""
    if operator == "Unique" and draw.chance(0.4):
        shape = draw.shape(2e5, (2, 2, 3))
        net.apply(operator, net.input(*shape), axis=draw.randrange(len(shape)))
    else:
        net.apply(operator, net.input(draw.size(100, 16_000)), idx_out_type=2)
    with_types(net, "float32", *["int32" if operator == "UNIQUE" else "int64"] * 3)


def _suppression(operator: str, net: Network, draw: Draw) -> None:
    boxes, limits = draw.size(20, 10_000), [constant(each, "float32") for each in (0.6, 0.0)]
    most = draw.choice((3, 10, 100, 300, draw.size(1, boxes)))
    if operator == "NonMaxSuppression":
        batch = draw.choice((1, 1, draw.size(2, 32)))
        scores = net.input(batch, draw.choice((1, draw.size(1, 80))), boxes)
        net.apply(operator, net.input(batch, boxes, 4), scores, constant([most], "int64"), *limits)
        return
    softness = [constant(0, "float32")] if operator.endswith("V5") else []
    net.apply(operator, net.input(boxes, 4), net.input(boxes), constant(most), *limits, *softness)
    if softness:
        with_types(net, "int32", "float32", "int32")


def _scatter(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(1e6, _RANKS)
    depth = draw.randint(1, len(shape))
    count = draw.size(1, min(prod(shape[:depth]), 100_000))
    places = indices((count, depth), min(shape[:depth]), "int64" if operator == "ScatterND" else "int32")
    updates = draw.feed(net, (count, *shape[depth:]))
    if operator == "ScatterND":
        net.apply(operator, draw.feed(net, shape), places, updates, reduction=draw.choice(("none", "none", "add")))
    else:
        net.apply(operator, places, updates, constant(shape))


def _sparse_to_dense(net: Network, draw: Draw) -> None:
    size = draw.size(10, 1e6)
    count = draw.size(1, min(size, 10_000))
    net.apply("SPARSE_TO_DENSE", indices((count,), size), constant([size]), net.input(count), factors())


def _segments(operator: str, net: Network, draw: Draw) -> None:
    rows = draw.size(2, 120)
    segments = draw.size(1, rows)
    ids = constant([row * segments // rows for row in range(rows)])
    count = [] if operator == "SEGMENT_SUM" else [constant(segments)]
    net.apply(operator, net.input(rows, draw.size(1, 5000)), ids, *count)


def _elements(operator: str, net: Network, draw: Draw) -> None:
    shape = draw.shape(1e6, _RANKS)
    axis = draw.randrange(len(shape))
    chosen = indices(with_size(shape, axis, draw.size(1, shape[axis])), shape[axis], "int64")
    updates = [draw.feed(net, chosen.shape)] if operator == "ScatterElements" else []
    net.apply(operator, draw.feed(net, shape), chosen, *updates, axis=axis)


def _compress(net: Network, draw: Draw) -> None:
    shape = draw.shape(1e6, _RANKS)
    axis = draw.randrange(len(shape))
    net.apply("Compress", draw.feed(net, shape), net.input(shape[axis], dtype="bool"), axis=axis)


def _cache_update(net: Network, draw: Draw) -> None:
    shape = (1, draw.size(1, 16), draw.size(16, 2048), draw.choice((32, 64, 128)))
    update = net.input(*with_size(shape, 2, draw.size(1, shape[2])))
    net.apply("TensorScatter", net.input(*shape), update, constant([0], "int64"))


def _triangle(net: Network, draw: Draw) -> None:
    side = draw.size(4, 1000)
    net.apply("Trilu", draw.feed(net, (draw.size(1, 8), side, side)), upper=draw.randint(0, 1))


def _reverse_sequence(net: Network, draw: Draw) -> None:
    steps, (batch, *features) = (
        draw.size(2, 500),
        draw.choice(((draw.size(1, 8), draw.channels()), (draw.size(1, 500),))),
    )
    lengths = Tensor((batch,), "int64", Constant(low=steps, high=steps))
    net.apply("ReverseSequence", net.input(steps, batch, *features), lengths)


def _transform(operator: str, net: Network, draw: Draw) -> None:
    length, count = 1 << draw.randint(4, 11), draw.size(1, 300)
    if operator == "RFFT2D":
        height = 1 if draw.chance(0.7) else 1 << draw.randint(1, 6)
        net.apply(operator, net.input(max(count // height, 1), height, length), constant([height, length]))
        return
    length = length if draw.chance(0.6) else draw.size(10, 1000)
    if operator == "DFT":
        parts = draw.randint(1, 2)
        net.apply(operator, net.input(count, length, parts), axis=1, onesided=int(parts == 1 and draw.chance(0.7)))
    else:
        step = max(length // draw.randint(2, 4), 1)
        signal = net.input(1, length + step * (count - 1), 1)
        net.apply(operator, signal, constant(step, "int64"), factors(length), onesided=1)


_SUPPRESSION_TERMS = ("boxes passes", "boxes", "boxes kept", "lists kept kept", "lists kept passes", "lists")
_SCATTER_TERMS = ("out", "updates", "runs", "updates rank")
_FOURIER_TERMS = ("transforms points passes", "transforms points", "points passes", "transforms")
_SEGMENTS = ("SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")))
_PICKED = ("float32", "int64")
_rare = partial(Entry, precisions=FLOAT, share=0.0001)
ENTRIES = [
    *(
        _rare(name, partial(_alone, name, 5e5), ("in", "in rank"), precisions=("bool", "float32"))
        for name in ("WHERE", "NonZero")
    ),
    _rare("UNIQUE", partial(_unique, "UNIQUE"), ("in passes",)),
    _rare("Unique", partial(_unique, "Unique"), ("length passes", "length", "runs")),
    *(
        _rare(name, partial(_suppression, name), _SUPPRESSION_TERMS, share=0.001)
        for name in ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "NonMaxSuppression")
    ),
    _rare("SCATTER_ND", partial(_scatter, "SCATTER_ND"), _SCATTER_TERMS, precisions=("float32", "int32")),
    _rare("ScatterND", partial(_scatter, "ScatterND"), _SCATTER_TERMS, precisions=(*_PICKED, "bool"), share=0.0005),
    _rare("SPARSE_TO_DENSE", _sparse_to_dense, ("out", "updates")),
    *(_rare(name, partial(_segments, name), ("in",)) for name in _SEGMENTS),
    *(
        _rare(name, partial(_elements, name), _SCATTER_TERMS, precisions=(*_PICKED, "bool"), share=0.0005)
        for name in ("GatherElements", "ScatterElements")
    ),
    _rare("Compress", _compress, ("out", "runs"), precisions=_PICKED),
    _rare("TensorScatter", _cache_update, _SCATTER_TERMS),
    _rare("Trilu", _triangle, precisions=(*_PICKED, "bool")),
    _rare("ReverseSequence", _reverse_sequence, ("out", "runs")),
    *(_rare(name, partial(_transform, name), _FOURIER_TERMS, share=0.001) for name in ("RFFT2D", "DFT", "STFT")),
]
