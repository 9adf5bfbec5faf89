"""One node of an ONNX file, as the rule for its operator sees it."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence

from ..building import Value, fixed, operation
from ..graph import Constant, Shape, Tensor
from ..lowering.draft import Draft
from ..operators import OPERATORS
from ..operators.row import axis_of

Rule = Callable[..., Any]  # takes the Call and its operands, and gives a Value or a list of them


class Call(NamedTuple):
    """One node, but for its operands."""

    draft: Draft
    type: str
    attributes: Mapping[str, Any]
    outputs: int
    opset: int
    overridable: bool  # one of its weights is also an input of the model
    has_open_shapes: bool = False  # a runtime only learns its operands' shapes as it runs

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def numbers(self, name: str, operand: Optional[Value]) -> list[int]:
        """What early opsets give as an attribute, and later ones as an operand."""
        return operand.tensor.ints if operand else list(self.get(name, ()))

    def axis(self, x: Value, default: int) -> int:
        return axis_of(self.get("axis", default), len(x.shape))

    def keep(
        self,
        *operands: Optional[Value],
        type: str = "",
        spelled: Optional[Rule] = None,
        outputs: Sequence[Tensor] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Places the operator under its ONNX name, with the attributes that its row prices.

        `spelled` is the rule by which a converter would write it in TFLite's operators.
        """
        type = type or self.type
        priced = (*(OPERATORS[type].attributes or "").split(), *OPERATORS[type].modes)
        options = {**{name: value for name, value in self.attributes.items() if name in priced}, **attributes}
        op = operation(type, [value and value.tensor for value in operands], **options)
        rule = spelled and (lambda draft, given: as_list(spelled(self._replace(draft=draft), *given)))
        op = op.replace(outputs=tuple(outputs or op.outputs[: max(self.outputs, 1)]), native={"rule": rule})
        return self.draft.append(op, operands)


def as_list(results: Any) -> list[Value]:
    return [results] if isinstance(results, Value) else results


def placeholder(shape: Shape, dtype: str = "float32") -> Value:
    """A result that costs nothing: the runtime works it out as it loads the model, or only training reads it."""
    return fixed(Tensor(shape, dtype, Constant()))


def is_inner(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether any of the axes lies before one that is not among them. Axes of length 1 do not count."""
    is_named = [axis in axes for axis, size in enumerate(shape) if size != 1]
    return is_named != sorted(is_named)
