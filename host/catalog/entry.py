"""What the catalog says about one operator: how to sample it, and which work terms to try."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from host.catalog.draw import Draw
from predictor.builder import Network

FLOAT = ("float32",)
USUAL = ("float32", "int8", "uint8", "int16")
NO_UINT8 = ("float32", "int8", "int16")
WEIGHTED = (*USUAL, "dynamic")
WHOLE = ("int32", "int64")
# An operator that only moves values is timed once for each width. A common one is also timed in the plain types of
# those widths, which a delegate leaves to other kernels.
EACH_WIDTH = ("float32", "int8", "int16", "int64")
MOVED = (*EACH_WIDTH, "int32", "bool")

# In a term, a capital letter stands for each of these tiles in turn, and the fit keeps those that explain the times.
TILES = {
    "R": (1, 3, 4, 5, 6, 7),  # rows of a matrix kernel
    "C": (1, 4, 8, 16, 32, 64),  # vector lanes, in one or several registers
    "K": (1, 4, 8, 16),  # depth that one multiply-add instruction takes
    "W": (1, 4, 9, 25),  # taps that one pass of a depthwise or pooling kernel takes
}
# Tried for every operator, whether or not the catalog has it.
COMMON_TERMS = ("", "in", "out", "activation_bytes", "weight_bytes")


@dataclass(frozen=True)
class Entry:
    operator: str
    # Adds float32 nodes to the network. The last one of type `operator` is the kernel, and any others surround it.
    sample: Callable[[Network, Draw], object]
    # The first is the kernel's main work, by which its time is guessed before any fit.
    terms: tuple[str, ...] = ("out",)
    precisions: tuple[str, ...] = USUAL  # each may name a variant too, as in "float32 (mode=cubic)"
    share: float = 0.0005  # of the time that real models take, roughly
    # The same network without the kernel, from the same draws. The kernel then costs what it adds to that.
    without: Callable[[Network, Draw], object] | None = None


def with_types(net: Network, *dtypes: str) -> None:
    """Gives these to the last node's outputs."""
    node = net.nodes[-1]
    outputs = tuple(tensor._replace(dtype=dtype) for tensor, dtype in zip(node.op.outputs, dtypes))
    net.nodes[-1] = node._replace(op=node.op.replace(outputs=outputs))


def variants_of(precision: str, *variants: str) -> tuple[str, ...]:
    return tuple(f"{precision} ({variant})" for variant in variants)


@cache
def expand(templates: tuple[str, ...]) -> tuple[str, ...]:
    """Every term that the templates stand for, after the common ones."""
    terms = list(COMMON_TERMS)
    for template in templates:
        choices = []
        for factor in template.split():
            name, _, letter = factor.partition(":")
            choices.append(
                [name if tile == 1 else f"{name}:{tile}" for tile in TILES[letter]] if letter in TILES else [factor]
            )
        terms += map(" ".join, itertools.product(*choices))
    return tuple(dict.fromkeys(terms))
