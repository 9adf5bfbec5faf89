"""What the operator table says about one operator."""

from __future__ import annotations

from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence

from ..graph import Operation, Options, Shape

Quantities = Dict[str, float]
Operands = Sequence[Any]  # Tensors, or None where left out


def same_shape(inputs: Operands, options: Options) -> list[Shape]:
    return [inputs[0].shape]


def no_more(op: Operation) -> Quantities:
    return {}


class Operator(NamedTuple):
    # The outputs' shapes. Raises ValueError where the operands do not fit.
    shapes: Callable[[Operands, Options], Sequence[Shape]] = same_shape
    # What its time may depend on, beyond the quantities that every operator has.
    quantities: Callable[[Operation], Quantities] = no_more
    # Its result from constant operands, for the arithmetic that models do on shapes and loop counters.
    fold: Optional[Callable[[Operation], Any]] = None
    # Tells apart uses of it that fuse differently; "" for the plain one.
    use: Optional[Callable[[Operation], str]] = None
    data: int = 0  # the operand whose type is the kernel's precision
    weights: Sequence[int] = ()  # the operands that quantisation treats as weights
    bias: Optional[int] = None
    keeps_scale: bool = False  # only moves or picks values, so a quantised output has the input's scale
    converts: bool = False  # its precision is a pair of types


def activation(op: Operation) -> int:
    """The activation carried as the operator's own option: 0 for none, 1 for a clamp, 2 for any other."""
    name = op.options.get("activation")
    return 0 if name is None else 1 if name.startswith("relu") else 2


def alignment(count: int) -> int:
    """The largest power of two, up to 64, that divides `count`: leftover lanes take their own path."""
    count |= 64
    return count & -count


def operand(inputs: Operands, index: int) -> Any:
    return inputs[index] if index < len(inputs) else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside a tensor of {rank} dimensions")
    return axis % rank
