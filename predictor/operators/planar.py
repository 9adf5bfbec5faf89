"""Operators that ONNX's runtimes have and TFLite lacks. Lowering for TFLite spells them out in its own."""

from __future__ import annotations

from math import prod

from ..graph import Operation, Options, Shape
from . import windows
from .row import Kind, Operands, Operator, Quantities, alignment, runs_of

# A window operator that falls off the runtime's usual path, and runs on plain NCHW planes, is a family of its own.
PLANAR = "PLANAR_"
GATES = {"LSTM": 4, "GRU": 3}
_PAGE_BYTES = 4096


def _reorder(op: Operation) -> Quantities:
    *space, channels = op.outputs[0].shape
    # Planes that lie a whole number of pages apart share one set of the first cache, and push each other out of it.
    plane_bytes = op.outputs[0].nbytes // max(channels * space[0], 1)
    are_whole_pages = plane_bytes % _PAGE_BYTES == 0
    return {
        "rows": prod(space),
        "alignment": alignment(channels),
        "packs": bool(op.options.get("packs")),
        "crowding": channels if are_whole_pages else 0,
    }


def _runs(op: Operation, first_inner: int) -> Quantities:
    return runs_of(op.inputs[0].size, prod(op.inputs[0].shape[first_inner:]))


def _recurrent_shapes(inputs: Operands, options: Options) -> list[Shape]:
    """The operands are the sequence, its weights, the recurrent weights, a bias, and the first states."""
    (steps, batch, depth), (directions, rows, units) = inputs[0].shape, inputs[2].shape
    if inputs[1].shape != (directions, rows, depth) or rows not in (3 * units, 4 * units):
        raise ValueError("its weights do not fit its input")
    return [(steps, directions, batch, units), *[(directions, batch, units)] * (rows // units - 2)]


def _recurrent(op: Operation) -> Quantities:
    (steps, batch, depth), (directions, _, units) = op.inputs[0].shape, op.inputs[2].shape
    return {"steps": steps, "batch": batch, "units": units, "depth": depth, "directions": directions}


OPERATORS = {
    # Moves an image into or out of the layout that window operators run in.
    "REORDER": Operator(quantities=_reorder, keeps_scale=True),
    # No model holds it. Its times tell what a call and each input and output cost, apart from any kernel.
    "CALL": Operator(quantities=lambda op: dict(op.options)),
    "BATCH_NORM": Operator(quantities=lambda op: _runs(op, op.options["axis"] + 1)),
    "INSTANCE_NORM": Operator(quantities=lambda op: _runs(op, 2)),
    "LAYER_NORM": Operator(quantities=lambda op: _runs(op, op.options["axis"])),
    **dict.fromkeys(GATES, Operator(_recurrent_shapes, _recurrent)),
    **{PLANAR + name: row for name, row in windows.OPERATORS.items() if row.kind is not Kind.OTHER},
}
