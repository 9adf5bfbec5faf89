"""ONNX's Einsum. Runtimes transpose its operands into stacks of matrices, multiply those, and transpose the result."""

from __future__ import annotations

from math import prod

from ..graph import Operation, Options, Shape
from .row import Operands, Quantities


def _letters(term: str, rank: int) -> str:
    """With a digit for each axis that an ellipsis stands for, counted from the last."""
    hidden = rank - len(term.replace("...", ""))
    return term.replace("...", "".join(str(axis) for axis in reversed(range(hidden))))


def _parsed(inputs: Operands, options: Options) -> tuple[list[str], str, dict[str, int]]:
    """The letters of each operand, those of the result, and each letter's size."""
    given, arrow, wanted = options["equation"].replace(" ", "").partition("->")
    terms = [_letters(term, len(tensor.shape)) for term, tensor in zip(given.split(","), inputs)]
    if [len(term) for term in terms] != [len(tensor.shape) for tensor in inputs]:
        raise ValueError("its equation does not fit its operands")
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, inputs):
        sizes.update({letter: size for letter, size in zip(term, tensor.shape) if sizes.get(letter, 1) == 1})
    if not arrow:  # the result then has the letters that stand once, in alphabetical order
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    hidden = "".join(sorted(filter(str.isdigit, sizes), reverse=True))
    return terms, wanted.replace("...", hidden), sizes


def shapes(inputs: Operands, options: Options) -> list[Shape]:
    _, result, sizes = _parsed(inputs, options)
    return [tuple(sizes[letter] for letter in result)]


def quantities(op: Operation) -> Quantities:
    """With one operand, the product is that of single numbers."""
    terms, result, sizes = _parsed(op.inputs, op.options)
    left, right = terms[0], "".join(terms[1:])
    letters = [letter for letter, size in sizes.items() if size > 1]
    stacked = [each for each in letters if each in result and each in left and each in right]
    rows = [each for each in letters if each in result and each not in right]
    columns = [each for each in letters if each in result and each not in left]
    summed = [each for each in letters if each not in result]

    def size_of(axes: list[str]) -> int:
        return prod(sizes[letter] for letter in axes)

    def moved(term: str, order: list[str]) -> int:
        """The tensor's size if it has to be transposed into this order, or else 0."""
        own = [letter for letter in term if letter in letters]
        return 0 if own == [letter for letter in order if letter in own] else size_of(own)

    return {
        **dict(zip(("matrices", "rows", "columns", "depth"), map(size_of, (stacked, rows, columns, summed)))),
        "operands": len(terms),
        "moved": moved(left, stacked + rows + summed) + moved(right, stacked + summed + columns),
        "moved_out": moved(result, stacked + rows + columns),
    }
