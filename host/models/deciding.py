"""Finds the inputs whose values decide how much work a model does: lengths, counts, branches and scales.

A made-up value for one of them would time some other job than the user's.
"""

from __future__ import annotations

import itertools
import struct
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from host.models.files import FILE_FORMATS, open_model
from host.models.outlines import Outline, Step
from host.system.errors import UserError
from predictor.readers.protobuf import Damaged
from predictor.resolve import MAX_NESTING, MAX_STEPS, MISFITS

# The operands whose values set the size of an output, a number of steps or the way taken. ONNX's names come first.
_DECIDING_OPERANDS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("If", "ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Upsample", "Pad", "TopK", "OneHot", "Split", "DFT"), (1,)),
    **dict.fromkeys(("SplitToSequence", "CenterCropPad", "Col2Im", "AffineGrid"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), (4,)),
    **dict.fromkeys(("BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling"), range(5)),
    **{"Loop": (0, 1), "Range": (0, 1, 2), "Slice": (1, 2, 3, 4), "Resize": (1, 2, 3), "STFT": (1, 3)},
    **{"NonMaxSuppression": (2, 3, 4), "MaxUnpool": (2,), "MelWeightMatrix": (0, 1), "GroupQueryAttention": (5, 6)},
    **dict.fromkeys(("IF", "FILL", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "RANDOM_UNIFORM"), (0,)),
    **dict.fromkeys(("RESHAPE", "BROADCAST_TO", "TILE", "PAD", "PADV2", "MIRROR_PAD", "TOPK_V2", "ONE_HOT"), (1,)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPLIT_V", "SPARSE_TO_DENSE", "RFFT2D"), (1,)),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), (2, 3, 4)),
    **{"RANGE": (0, 1, 2), "SLICE": (1, 2), "STRIDED_SLICE": (1, 2, 3), "SCATTER_ND": (2,), "MULTINOMIAL": (1,)},
    "RANDOM_STANDARD_NORMAL": (0,),
}
# These read only the shape or the type of one operand.
_UNREAD_OPERAND = {
    **dict.fromkeys(("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike", "SequenceLength"), 0),
    **dict.fromkeys(("SHAPE", "RANK", "ZEROS_LIKE"), 0),
    "CastLike": 1,
}
# These keep as many items as pass a test. That matters little at the end of a detector, and much before more layers.
_SELECTIONS = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "WHERE", "UNIQUE"}
_LAYERS = ("conv", "matmul", "gemm", "einsum", "attention", "lstm", "gru", "fully_connected")  # parts of names
# For each kind of loop, the body whose first output says whether to go on.
_CONDITIONS = {"Loop": "body", "WHILE": "cond"}


def deciding_inputs(path: Path, signature: str | None) -> set[str]:
    found, data = open_model(path)
    try:
        outline, names = FILE_FORMATS[found].outline(data, signature)
        flow = _Flow()
        inputs, _ = flow.follow(outline, {}, 0)
    except (Damaged, struct.error, *MISFITS) as error:
        raise UserError("its inputs cannot be traced", "Give real ones with --input FILE.npz") from error
    deciding = flow.deciding_values()
    return {names[name] for name, value in zip(outline.inputs, inputs) if value in deciding}


class _Flow:
    """Which values are computed from which, through every loop, branch and function. Values are numbers here."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._steps = 0
        self._computed_from: dict[int, list[int]] = defaultdict(list)
        self._follows: dict[int, list[int]] = defaultdict(list)  # also where only a shape is passed on
        self._deciding: list[int] = []
        self._read_by_layers: list[int] = []
        self._selections: list[int] = []  # their results

    def deciding_values(self) -> set[int]:
        before_layers = _ancestors(self._read_by_layers, self._follows)
        return _ancestors([*self._deciding, *before_layers.intersection(self._selections)], self._computed_from)

    def follow(self, outline: Outline, outer: Mapping[Hashable, int], depth: int) -> tuple[list[int], list[int]]:
        """Returns the outline's inputs and outputs."""
        if depth > MAX_NESTING:
            raise ValueError("it nests too deeply")
        own: dict[Hashable, int] = {}
        scope = ChainMap(own, outer)  # type: ignore[arg-type]

        def written(names: Iterable[Hashable]) -> list[int]:
            return [own.setdefault(name, next(self._numbers)) for name in names]

        def read(names: Iterable[Hashable]) -> list[int]:
            """A name that nothing writes is a constant's."""
            return [scope[name] if name != "" and name in scope else next(self._numbers) for name in names]

        inputs = written(outline.inputs)
        # All are numbered first, because a .ort file does not list its nodes in running order.
        for step, results in [(step, written(step.outputs)) for step in outline.steps]:
            self._step(step, read(step.inputs), results, scope, depth)
        return inputs, read(outline.outputs)

    def _step(self, step: Step, operands: list[int], results: list[int], scope: Mapping, depth: int) -> None:
        self._steps += 1
        if self._steps > 4 * MAX_STEPS:
            raise ValueError("it has too many operators")
        self._deciding += [operands[i] for i in _DECIDING_OPERANDS.get(step.type, ()) if i < len(operands)]
        if step.type in _SELECTIONS:
            self._selections += results
        if any(part in step.type.lower() for part in _LAYERS):
            self._read_by_layers += operands
        for name, body in step.bodies.items():
            self._enter(step, name, operands, results, *self.follow(body(), scope, depth + 1))
        if not step.bodies:
            unread = _UNREAD_OPERAND.get(step.type)
            for result in results:
                self._computed_from[result] += [value for index, value in enumerate(operands) if index != unread]
                self._follows[result] += operands

    def _enter(
        self, step: Step, name: str, operands: list[int], results: list[int], inputs: list[int], outputs: list[int]
    ) -> None:
        """Joins a body to its step. A branch's condition is an operand that its bodies do not take."""
        self._pass(inputs, operands[max(len(operands) - len(inputs), 0) :])
        if step.type in _CONDITIONS:
            self._pass(inputs[2:] if step.type == "Loop" else inputs, results)  # the next trip's state
        if _CONDITIONS.get(step.type) == name:
            self._deciding.append(outputs.pop(0))
        self._pass(results, outputs)

    def _pass(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        for target, source in zip(targets, sources):
            self._computed_from[target].append(source)
            self._follows[target].append(source)


def _ancestors(values: Iterable[int], parents: Mapping[int, Sequence[int]]) -> set[int]:
    """With the values themselves."""
    found: set[int] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += parents.get(value, ())
    return found
