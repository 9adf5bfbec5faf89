"""What the operator table says about one operator."""

from __future__ import annotations

from enum import Enum, auto
from math import log2, prod
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence

from ..graph import Operation, Options, Shape

Quantities = Dict[str, float]
Operands = Sequence[Any]  # Tensors, or None where left out


def same_shape(inputs: Operands, options: Options) -> list[Shape]:
    return [inputs[0].shape]


def given_shape(position: int) -> Callable[[Operands, Options], list[Shape]]:
    """For an operator whose output has the shape that one of its operands holds."""
    return lambda inputs, _: [tuple(inputs[position].ints)]


def no_more(op: Operation) -> Quantities:
    return {}


class Kind(Enum):
    """Groups of operators that runtimes and converters treat alike."""

    ELEMENTWISE = auto()
    CONVOLUTION = auto()  # plain or depthwise
    POOL = auto()
    RESIZE = auto()
    REDUCTION = auto()
    PADDING = auto()
    VIEW = auto()  # gives the same values in another shape
    OTHER = auto()


# The range of an output that has one, from which a converter sets its scale: 0 to 1, -1 to 1, and -16 to 0.
UNIT, SIGNED_UNIT, LOGARITHMS = "unit", "signed unit", "logarithms"
INTEGER_PRECISIONS = ("int8", "uint8", "int16")


class Operator(NamedTuple):
    # The outputs' shapes. Raises ValueError where the operands do not fit.
    shapes: Callable[[Operands, Options], Sequence[Shape]] = same_shape
    # What its time may depend on, beyond the quantities that every operator has.
    quantities: Callable[[Operation], Quantities] = no_more
    # Its result from constant operands, for the arithmetic that models do on shapes and loop counters.
    fold: Optional[Callable[[Operation], Any]] = None
    # Tells apart uses of it that fuse differently; "" for the plain one.
    use: Optional[Callable[[Operation], str]] = None
    kind: Kind = Kind.OTHER
    reads_pixels: bool = False  # it takes its images as NHWC, whatever layout the file has
    mixes_channels: bool = False  # into any number of new ones, by weights that are (new, ..., old)
    carries_activation: bool = False  # a converter makes a clamp after it its own option
    needs_positive: bool = False  # a quantised kernel refuses values that are not

    # Its operands, by position.
    data: int = 0  # its type is the kernel's precision
    weights: Sequence[int] = ()
    bias: Optional[int] = None  # only a linear layer has one
    axes: Optional[int] = None  # names the axes that it works along
    per_axis: Sequence[int] = ()  # hold one entry for each axis

    # Its types, and what a converter to TFLite does when it quantises it.
    result_type: Optional[str] = None  # where that is not the data's
    converts: bool = False  # its precision is a pair of types
    integer_kernels: Sequence[str] = INTEGER_PRECISIONS  # in any other, it runs in float between conversions
    keeps_scale: bool = False  # only moves or picks values, so a quantised output has the input's scale
    output_range: Optional[str] = None
    weight_axis: Optional[int] = None  # along which its weights have a scale for each channel
    only_moves: bool = False  # it never looks at a value, so only the width of its type matters

    # An ONNX operator that is kept as the file has it goes by its ONNX name, and its options are its attributes.
    attributes: Optional[str] = None  # those that are priced whatever their values, between spaces
    modes: Mapping[str, Any] = {}  # options with their usual values, for which any other value is a variant


def activation(op: Operation) -> int:
    """The activation carried as the operator's own option: 0 for none, 1 for a clamp, 2 for any other."""
    name = op.options.get("activation")
    return 0 if name is None else 1 if name.startswith("relu") else 2


def alignment(count: int) -> int:
    """The largest power of two, up to 64, that divides `count`: leftover lanes take their own path."""
    count |= 64
    return count & -count


def runs_of(elements: int, inner: float, **more: float) -> Quantities:
    """The quantities of a kernel that goes through its values in contiguous runs, each `inner` long."""
    return {"inner": inner, "runs": elements / max(inner, 1), "alignment": alignment(int(inner)), **more}


def operand(inputs: Operands, index: int) -> Any:
    return inputs[index] if index < len(inputs) else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of {rank} dimensions")
    return axis % rank


def along(shape: Shape, axis: int) -> Quantities:
    """The quantities of a kernel that works along one axis, whose values lie `inner` apart."""
    axis = axis_of(axis, len(shape))
    return runs_of(prod(shape), prod(shape[axis + 1 :]), length=shape[axis], lanes=prod(shape) / max(shape[axis], 1))


def doublings(count: float) -> float:
    """The passes that sorting or an FFT makes over so many values."""
    return log2(max(count, 2))
