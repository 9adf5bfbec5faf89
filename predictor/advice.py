"""The error for a model with unmeasured operators, whose next step has to be one that works."""

from __future__ import annotations

import os
import shlex
from typing import Mapping, NamedTuple, Optional

from .errors import UnmeasuredError
from .operators import OPERATORS, is_onnx_only, operator_in
from .prediction import Prediction
from .readers import Shapes, source_name
from .target import FROM_TABLE, Target

_MOST_LISTED = 12


class Asked(NamedTuple):
    """How a model was asked about."""

    shapes: Shapes
    signature: Optional[str]
    precision: Optional[str]

    def options(self) -> list[str]:
        """As a command takes it."""
        words = []
        for name, shape in (self.shapes or {}).items():
            sizes = "x".join(map(str, shape))
            if sizes:
                words += ["--shape", f"{name}={sizes}" if name else sizes]
        for option, value in (("--signature", self.signature), ("--precision", self.precision)):
            words += [option, value] if value else []
        return words


def unmeasured_error(
    model: object, asked: Asked, found: Prediction, target: Target, source: str, untimeable: Mapping[str, str]
) -> UnmeasuredError:
    """`source` is what the predictor is called, and `untimeable` has the families that `sweep --for` failed at."""
    named = [
        family.replace("/", " in ") + (f" (x{count})" if count > 1 else "")
        for family, count in found.unmeasured.items()
    ]
    listed = "; ".join(named[:_MOST_LISTED]) + ("; and more" if named[_MOST_LISTED:] else "")
    cause = f"{source_name(model)} uses {len(named)} operator{'s' * (len(named) > 1)} that {source} has not measured"
    return UnmeasuredError(f"{cause}: {listed}\n  {_next_step(model, asked, found, target, source, untimeable)}")


def _is_in_both(operator: str) -> bool:
    """Whether both model formats have it."""
    return operator in OPERATORS and not is_onnx_only(operator)


def _next_step(
    model: object, asked: Asked, found: Prediction, target: Target, source: str, untimeable: Mapping[str, str]
) -> str:
    if target.board.startswith(FROM_TABLE):  # made from a table of times, for a device that cannot be swept
        return "Time a model that has them, add it to the table, and run: lathost fit --from CSV"
    file = os.fspath(model) if isinstance(model, (str, os.PathLike)) else "MODEL"
    predictor = "PREDICTOR" if source == "the predictor" else source
    lower_bound = shlex.join(["lathost", "predict", predictor, file, *asked.options(), "--partial"])
    foreign = [name for name in found.unmeasured if found.converted_from and not _is_in_both(operator_in(name))]
    if foreign:
        return (
            f"lathost cannot convert {operator_in(foreign[0])} to {target.model_format}. Convert the model and "
            f"predict that file, or take a lower bound: {lower_bound}"
        )
    if failed := [name for name in found.unmeasured if name in untimeable]:
        return (
            f"{failed[0].replace('/', ' in ')} could not be timed when that was tried ({untimeable[failed[0]]}). "
            f"For a lower bound: {lower_bound}"
        )
    command = ["lathost", "sweep", "-o", predictor, "--for", file, *asked.options()]
    return f"Measure them (about 10 s): {shlex.join(command)}"
