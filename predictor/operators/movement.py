"""Operators that only move values. Their time goes by how many runs they copy, and how long each is."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from ..graph import Operation, Options, Shape
from .row import (
    Kind,
    Operands,
    Operator,
    Quantities,
    alignment,
    axis_of,
    given_shape,
    operand,
    runs_of,
    same_shape,
)


def _common_tail(part: Shape, whole: Shape) -> int:
    """The longest run that is contiguous both in `part` and in the `whole` that it is cut from."""
    inner = 1
    for a, b in zip(part[::-1], whole[::-1]):
        inner *= a
        if a != b:
            break
    return inner


def _reshape_shapes(inputs: Operands, options: Options) -> list[Shape]:
    given = operand(inputs, 1)
    shape = given.ints if given is not None and len(given.shape) == 1 else list(options.get("new_shape", ()))
    if shape == [0] and inputs[0].size == 1:  # how early converters spelled a scalar
        shape = []
    if -1 in shape:
        shape[shape.index(-1)] = inputs[0].size // max(-prod(shape), 1)
    if prod(shape) != inputs[0].size:
        raise ValueError(f"{inputs[0].size} values do not fit its fixed shape {tuple(shape)}")
    return [tuple(shape)]


def _squeeze_shapes(inputs: Operands, options: Options) -> list[Shape]:
    shape = inputs[0].shape
    axes = {axis_of(axis, len(shape)) for axis in options.get("squeeze_dims", ())}
    return [tuple(size for axis, size in enumerate(shape) if size != 1 or (axes and axis not in axes))]


def _insert(shape: Shape, axis: int, size: int) -> list[Shape]:
    axis = axis_of(axis, len(shape) + 1)
    return [(*shape[:axis], size, *shape[axis:])]


def with_size(shape: Shape, axis: int, *size: int) -> Shape:
    axis = axis_of(axis, len(shape))
    return (*shape[:axis], *size, *shape[axis + 1 :])


def _concat_shapes(inputs: Operands, options: Options) -> list[Shape]:
    axis = options.get("axis", 0)
    if len({with_size(tensor.shape, axis) for tensor in inputs}) > 1:
        raise ValueError("its inputs differ in more than the joined axis")
    return [with_size(inputs[0].shape, axis, sum(tensor.shape[axis] for tensor in inputs))]


def _split_shapes(inputs: Operands, options: Options) -> list[Shape]:
    shape, axis, parts = inputs[1].shape, inputs[0].ints[0], options["num_splits"]
    if not 0 < parts <= shape[axis] or shape[axis] % parts:
        raise ValueError(f"{shape[axis]} values do not split into {parts} equal parts")
    return [with_size(shape, axis, shape[axis] // parts)] * parts


def _split_sizes_shapes(inputs: Operands, options: Options) -> list[Shape]:
    shape, sizes, axis = inputs[0].shape, inputs[1].ints, inputs[2].ints[0]
    return [with_size(shape, axis, shape[axis] - sum(sizes) - 1 if size == -1 else size) for size in sizes]


def _unpack_shapes(inputs: Operands, options: Options) -> list[Shape]:
    shape, axis = inputs[0].shape, options.get("axis", 0)
    if shape[axis] != options["num"] or shape[axis] > 100_000:
        raise ValueError(f"it unpacks {options['num']} parts, not {shape[axis]}")
    return [with_size(shape, axis)] * shape[axis]


def _parts(whole: Any, axis: int, parts: int) -> Quantities:
    outer = prod(whole.shape[: axis_of(axis, len(whole.shape))])
    return runs_of(whole.size, whole.size / max(outer * parts, 1), parts=parts)


def _join(op: Operation) -> Quantities:
    quantities = _parts(op.outputs[0], op.options.get("axis", 0), len(op.inputs))
    quantities["rescales"] = any(tensor.quantization != op.outputs[0].quantization for tensor in op.inputs)
    return quantities


def _pad_shapes(inputs: Operands, options: Options) -> list[Shape]:
    margins = inputs[1].values.reshape(len(inputs[0].shape), 2).tolist()
    return [tuple(size + before + after for size, (before, after) in zip(inputs[0].shape, margins))]


def _pad(op: Operation) -> Quantities:
    source, out = op.inputs[0], op.outputs[0]
    return runs_of(
        source.size,
        _common_tail(source.shape, out.shape),
        added=max(out.size - source.size, 0),
        rows=prod(out.shape[:-1]),
        pads_channels=source.shape[-1:] != out.shape[-1:],
    )


def _pad_use(op: Operation) -> str:
    source, out = op.inputs[0].shape, op.outputs[0].shape
    return "" if len(out) == 4 and source[::3] == out[::3] else "channels"


def _slice_ranges(inputs: Operands) -> list[slice]:
    return [slice(start, None if size == -1 else start + size) for start, size in zip(inputs[1].ints, inputs[2].ints)]


def strided_index(inputs: Operands, options: Options) -> list[Any]:
    """The numpy index that a STRIDED_SLICE stands for."""
    index: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(inputs[1].ints, inputs[2].ints, inputs[3].ints)):
        masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "begin_mask", "end_mask")
        ellipsis, new, shrink, from_start, to_end = (options.get(mask, 0) >> position & 1 for mask in masks)
        stop += start if options.get("offset") else 0
        span = slice(None if from_start else start, None if to_end else stop, step)
        index.append(... if ellipsis else None if new else (0 if from_start else start) if shrink else span)
    return index


def _indexed_shape(shape: Shape, index: list[Any]) -> Shape:
    return np.broadcast_to(False, shape)[tuple(index)].shape


def _slice(op: Operation, index: list[Any]) -> Quantities:
    source, out = op.inputs[0], op.outputs[0]
    spans = [slice(item, item + 1 or None) if isinstance(item, int) else item for item in index if item is not None]
    kept = _indexed_shape(source.shape, spans)
    steps = [item.step for item in spans if isinstance(item, slice)]
    return runs_of(
        out.size,
        _common_tail(kept, source.shape),
        rows=prod(kept[:-1]),
        strided=any(step not in (None, 1) for step in steps),
        last_strided=len(steps) == len(kept) and bool(steps) and steps[-1] not in (None, 1),
        changes_rank=len(out.shape) != len(source.shape) or ... in index,
    )


def _moves_one_axis(order: list[int]) -> bool:
    """ONNX Runtime has a fast loop only for such an order, and merges neighbours but drops no axis to find one."""
    merged = [axis for before, axis in zip([None, *order], order) if before != axis - 1]
    others = ([axis for axis in merged if axis != moved] for moved in merged)
    return not order or any(rest == sorted(rest) for rest in others)


def _transpose(op: Operation) -> Quantities:
    """Axes of one are dropped, and axes that stay neighbours merged, as runtimes do before they copy."""
    shape = op.inputs[0].shape
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    groups: list[list[int]] = []
    for position in (kept.index(axis % len(shape)) for axis in op.inputs[1].ints if shape[axis] != 1):
        if groups and groups[-1][-1] == position - 1:
            groups[-1].append(position)
        else:
            groups.append([position])
    sizes = {group[0]: prod(shape[kept[position]] for position in group) for group in groups}
    inner = sizes.pop(groups[-1][0]) if groups and groups[-1][0] == max(sizes) else 1
    read, written = (sizes[max(sizes)], list(sizes.values())[-1]) if sizes else (1, 1)
    size = prod(shape)
    planes = size / max(inner * read * written, 1)
    return {
        **runs_of(size, inner, axes=len(groups), read=read, written=written, planes=planes),
        "read_alignment": alignment(read),
        "scattered": not _moves_one_axis([axis % len(shape) for axis in op.inputs[1].ints]),
    }


def _gather_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [with_size(inputs[0].shape, options.get("axis", 0), *inputs[1].shape[options.get("batch_dims", 0) :])]


def _indexed_axes(inputs: Operands, options: Options) -> int:
    return options.get("batch_dims", 0) + inputs[1].shape[-1]


def _tail(op: Operation, axis: int) -> Quantities:
    return runs_of(op.outputs[0].size, prod(op.inputs[0].shape[axis:][1:]))


def _tile(op: Operation) -> Quantities:
    source, out = op.inputs[0], op.outputs[0]
    return runs_of(out.size, _common_tail(source.shape, out.shape), rows=prod(source.shape[:-1]))


def unread(op: Operation, position: int = 0) -> Quantities:
    """A lookup in a constant table reads no more of it than it gives."""
    table = op.inputs[position]
    return {"unread_bytes": table.nbytes * max(1 - op.outputs[0].size / max(table.size, 1), 0) if table.constant else 0}


def _update(op: Operation) -> Quantities:
    whole, part = op.inputs[:2]
    return runs_of(part.size, _common_tail(part.shape, whole.shape), updates=part.size)


def _tile_shapes(inputs: Operands, options: Options) -> list[Shape]:
    return [tuple(size * times for size, times in zip(inputs[0].shape, inputs[1].ints))]


def _values(op: Operation) -> list[np.ndarray]:
    return [tensor.values for tensor in op.inputs]


def _first(op: Operation) -> np.ndarray:
    return op.inputs[0].values


_mover = partial(Operator, keeps_scale=True, only_moves=True)
_view = partial(_mover, fold=_first, kind=Kind.VIEW)
_padding = partial(_mover, _pad_shapes, _pad, kind=Kind.PADDING, per_axis=(1,))

OPERATORS = {
    "RESHAPE": _view(_reshape_shapes),
    "SQUEEZE": _view(_squeeze_shapes),
    "EXPAND_DIMS": _view(lambda inputs, _: _insert(inputs[0].shape, inputs[1].ints[0], 1)),
    "CONCATENATION": _mover(_concat_shapes, _join, lambda op: np.concatenate(_values(op), op.options.get("axis", 0))),
    "PACK": _mover(
        lambda inputs, options: _insert(inputs[0].shape, options.get("axis", 0), len(inputs)),
        _join,
        lambda op: np.stack(_values(op), op.options.get("axis", 0)),
    ),
    "SPLIT": _mover(
        _split_shapes, lambda op: _parts(op.inputs[1], op.inputs[0].ints[0], len(op.outputs)), data=1, axes=0
    ),
    "SPLIT_V": _mover(
        _split_sizes_shapes, lambda op: _parts(op.inputs[0], op.inputs[2].ints[0], len(op.outputs)), axes=2
    ),
    "UNPACK": _mover(
        _unpack_shapes,
        lambda op: _parts(op.inputs[0], op.options.get("axis", 0), len(op.outputs)),
        lambda op: np.moveaxis(_first(op), op.options.get("axis", 0), 0),
    ),
    "PAD": _padding(use=_pad_use),
    "PADV2": _padding(),
    "MIRROR_PAD": _padding(),
    "SLICE": _mover(
        lambda inputs, _: [_indexed_shape(inputs[0].shape, _slice_ranges(inputs))],
        lambda op: _slice(op, [slice(size) for size in op.outputs[0].shape]),
        lambda op: _first(op)[tuple(_slice_ranges(op.inputs))],
        per_axis=(1, 2),
    ),
    "STRIDED_SLICE": _mover(
        lambda inputs, options: [_indexed_shape(inputs[0].shape, strided_index(inputs, options))],
        lambda op: _slice(op, strided_index(op.inputs, op.options)),
        lambda op: _first(op)[tuple(strided_index(op.inputs, op.options))],
        per_axis=(1, 2, 3),
    ),
    "TRANSPOSE": _mover(
        lambda inputs, _: [tuple(inputs[0].shape[axis] for axis in inputs[1].ints)],
        _transpose,
        lambda op: _first(op).transpose(op.inputs[1].ints),
    ),
    "GATHER": _mover(
        _gather_shapes,
        lambda op: {**_tail(op, op.options.get("axis", 0)), **unread(op)},
        lambda op: _first(op).take(op.inputs[1].values, op.options.get("axis", 0)),
    ),
    "GATHER_ND": _mover(
        lambda inputs, options: [inputs[1].shape[:-1] + inputs[0].shape[_indexed_axes(inputs, options) :]],
        lambda op: {**_tail(op, _indexed_axes(op.inputs, op.options) - 1), **unread(op)},
    ),
    "EMBEDDING_LOOKUP": _mover(
        lambda inputs, _: [inputs[0].shape + inputs[1].shape[1:]], partial(unread, position=1), data=1
    ),
    "REVERSE_V2": _mover(same_shape, lambda op: _tail(op, op.inputs[1].ints[-1])),
    "TILE": _mover(_tile_shapes, _tile, lambda op: np.tile(_first(op), op.inputs[1].ints), per_axis=(1,)),
    "BROADCAST_TO": _mover(given_shape(1), _tile),
    "REVERSE_SEQUENCE": _mover(same_shape, lambda op: _tail(op, max(op.options["seq_dim"], op.options["batch_dim"]))),
    "DYNAMIC_UPDATE_SLICE": _mover(same_shape, _update),
    "MATRIX_DIAG": _mover(lambda inputs, _: [(*inputs[0].shape, inputs[0].shape[-1])]),
    "MATRIX_SET_DIAG": _mover(same_shape),
}
