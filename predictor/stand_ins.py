"""Which family's latency model prices a family that has none of its own.

A sweep cannot afford every operator in every type. It measures operators that only move values once for each width,
and bookkeeping on whole numbers and masks once for each class of operators.
"""

from __future__ import annotations

import itertools
from typing import Iterator, Mapping

from .graph import ITEM_BYTES
from .latency import KernelModel
from .operators import operator_in, precision_in, row_named
from .variants import OF_WEIGHTS

# For each width, the types that may have been swept.
_BY_WIDTH = {1: ("int8", "uint8", "bool"), 2: ("int16",), 4: ("int32", "float32"), 8: ("int64",)}
_WHOLE = ("int32", "int64", "uint32", "uint64", "uint16", "int16", "uint8", "int8")
_CLASSES = (
    ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    ("MAXIMUM", "MINIMUM"),
    ("REDUCE_MAX", "REDUCE_MIN"),
    ("ARG_MAX", "ARG_MIN"),
    ("NEG", "ABS", "SIGN", "BitwiseNot"),
    ("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
_CLASS_OF = {operator: members for members in _CLASSES for operator in members}


def priced_as(name: str, models: Mapping[str, KernelModel]) -> str:
    """The family itself, unless only a stand-in is measured. One that only `sweep --for` measured is none."""
    if name in models:
        return name
    return next((other for other in stand_ins(name) if other in models and not models[other].corrected_only), name)


def stand_ins(name: str) -> Iterator[str]:
    """The likest first."""
    operator, dtype = operator_in(name), precision_in(name)
    if dtype.endswith(f" ({OF_WEIGHTS})"):
        yield name.partition(" (")[0]
        if dtype.startswith("int32>"):  # only a bias is stored so, and it is too short for its width to matter
            yield name.replace("int32>", "int8>")
    elif operator == "CAST" and " " not in dtype:
        pairs = itertools.product(*map(_in_a_cast, dtype.split(">")))
        yield from (f"CAST/{source}>{result}" for source, result in pairs)
    elif row_named(operator).only_moves and dtype in ITEM_BYTES:
        yield from (f"{operator}/{other}" for other in _BY_WIDTH.get(ITEM_BYTES[dtype], ()))
    elif dtype in (*_WHOLE, "bool"):
        pairs = itertools.product(_in_arithmetic(dtype), _CLASS_OF.get(operator, (operator,)))
        yield from (f"{member}/{other}" for other, member in pairs)


def _in_a_cast(dtype: str) -> tuple[str, ...]:
    return (dtype, *_WHOLE) if dtype in _WHOLE else (dtype,)


def _in_arithmetic(dtype: str) -> tuple[str, ...]:
    """A narrow type may hold quantised values, which take other kernels."""
    return (dtype,) if dtype in ("int8", "uint8", "int16") else (dtype, "int64", "int32")
