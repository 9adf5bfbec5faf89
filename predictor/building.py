"""The core that every graph is built with: by `Network`, by the readers and by the lowering passes."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Sequence, Union

from .graph import NO_ID, Constant, Node, Operation, Port, Shape, Tensor, constant
from .operators import OPERATORS
from .variants import as_variant


class Value(NamedTuple):
    """A tensor in a network under construction."""

    id: int
    tensor: Tensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def channels(self) -> int:
        return self.tensor.shape[-1]


Operands = Sequence[Any]  # Values, or None where left out
Operand = Union[Value, Tensor, None]  # a bare Tensor is a constant


def weights(*shape: int, fan_in: int = 300) -> Tensor:
    """Made-up weights, scaled so that values neither die out nor blow up through many layers."""
    bound = (3 / max(fan_in, 1)) ** 0.5
    return Tensor(shape, "float32", Constant(low=-bound, high=bound))


def factors(*shape: int) -> Tensor:
    """Made-up values near one, to scale or shift by."""
    return Tensor(shape, "float32", Constant(low=0.5, high=1.0))


def fixed(tensor: Tensor) -> Value:
    return Value(NO_ID, tensor)


def ints(values: Any) -> Value:
    return Value(NO_ID, constant(values))


def made_up(like: Value, *shape: int) -> Value:
    """A constant of `like`'s type whose values do not matter."""
    return Value(NO_ID, factors(*shape)._replace(dtype=like.tensor.dtype, quantization=like.tensor.quantization))


def scalar(value: Optional[Value]) -> Optional[float]:
    """The value of a constant that holds one number."""
    return float(value.tensor.values.item()) if value and value.tensor.is_known and value.tensor.size == 1 else None


def operation(
    type: str, inputs: Sequence[Any], dtype: Optional[str] = None, shapes: Sequence[Shape] = (), **options: Any
) -> Operation:
    """The operator's row gives its outputs' type and shapes, unless they are given. Raises one of MISFITS."""
    row = OPERATORS[type]
    shapes, data = shapes or row.shapes(inputs, options), inputs[row.data]
    dtype = dtype or row.result_type
    scale = None if dtype else data.quantization
    outputs = tuple([Tensor(shape, dtype or data.dtype, None, scale) for shape in shapes])
    op = Operation(type, tuple(inputs), outputs, options)
    if row.modes:
        op = as_variant(
            op, (f"{name}={options[name]}" for name in row.modes if options.get(name) not in (None, row.modes[name]))
        )
    return op


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.ports: list[Port] = []
        self.last_id = -1
        self.name = ""  # given to the nodes that are appended next

    def feed(self, name: str, tensor: Tensor) -> Value:
        """An input whose value is known is read as a constant."""
        self.last_id += 1
        self.ports.append(Port(name, self.last_id, tensor))
        return Value(NO_ID if tensor.constant else self.last_id, tensor)

    def append(self, op: Operation, operands: Operands) -> list[Value]:
        inputs = tuple([value.id if value else NO_ID for value in operands])
        outputs = tuple(range(self.last_id + 1, self.last_id + 1 + len(op.outputs)))
        self.last_id += len(outputs)
        self.nodes.append(Node(op, inputs, outputs, self.name))
        return list(map(Value, outputs, op.outputs))

    def apply_all(self, type: str, *operands: Operand, **options: Any) -> list[Value]:
        """Any operator, with all of its outputs."""
        values = [fixed(each) if isinstance(each, Tensor) else each for each in operands]
        return self.append(self._operation(type, [value and value.tensor for value in values], **options), values)

    def apply(self, type: str, *operands: Operand, **options: Any) -> Value:
        return self.apply_all(type, *operands, **options)[0]

    def _operation(self, type: str, inputs: Sequence[Any], **options: Any) -> Operation:
        return operation(type, inputs, **options)

    # What TFLite has no operator for, as its converter spells it.

    def spell_swish(self, x: Value) -> Value:
        return self.apply("MUL", x, self.apply("LOGISTIC", x))

    def spell_hard_sigmoid(self, x: Value) -> Value:
        return self.apply("MUL", self.apply("ADD", x, made_up(x), activation="relu6"), made_up(x))

    def spell_norm(self, x: Value, axes: Sequence[int], factor_shape: Shape) -> Value:
        mean = self.apply("MEAN", x, ints(axes), keep_dims=True)
        variance = self.apply("MEAN", self.apply("SQUARED_DIFFERENCE", x, mean), ints(axes), keep_dims=True)
        scale = self.apply("RSQRT", self.apply("ADD", variance, made_up(x)))
        scale = self.apply("MUL", scale, made_up(x, *factor_shape))
        shift = self.apply("SUB", made_up(x, *factor_shape), self.apply("MUL", mean, scale))
        return self.apply("ADD", self.apply("MUL", x, scale), shift)
