"""Gives a float32 graph the types that a converter would give it for another precision."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, FrozenSet, Optional

from .errors import ModelError
from .graph import NO_ID, Constant, Graph, Node, Operation, Quantization, Tensor
from .operators import OPERATORS, row_of
from .operators.row import INTEGER_PRECISIONS, LOGARITHMS, SIGNED_UNIT, UNIT

PRECISIONS = ("float32", "float16", "dynamic", "int8", "uint8", "int16", "int4")

# Only extreme scales change a time, so any will do that keep the runtime's own checks happy.
ACTIVATION_SCALES = {
    "int8": Quantization(0.047, -3),
    "uint8": Quantization(0.047, 125),
    "int16": Quantization(0.00023),
}
_UNIT = {"int8": Quantization(1 / 256, -128), "uint8": Quantization(1 / 256), "int16": Quantization(2.0**-15)}
_SIGNED_UNIT = {"int8": Quantization(1 / 128), "uint8": Quantization(1 / 128, 128), "int16": Quantization(2.0**-15)}
_SCALES_BY_RANGE = {
    None: ACTIVATION_SCALES,
    UNIT: _UNIT,
    SIGNED_UNIT: _SIGNED_UNIT,
    LOGARITHMS: {**_UNIT, "int8": Quantization(1 / 16, 127), "uint8": Quantization(1 / 16, 255)},
}
WEIGHT_SCALE = 0.002

# The converter leaves smaller weights in float when it quantises weights alone.
_SMALLEST_DYNAMIC_WEIGHTS = 1024


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ModelError(f"there is no precision named {precision}\n  The precisions are: {', '.join(PRECISIONS)}.")


def convert(graph: Graph, precision: str, only: Optional[FrozenSet[str]] = None) -> Graph:
    """`float16`, `dynamic` and `int4` change the weights only. Tensors that are not float32 stay as they are.

    `only` names the operators that a quantiser takes, in place of all those that have such a kernel.
    """
    require_precision(precision)
    if precision == "float32":
        return graph
    ports = tuple(port._replace(tensor=_activation(port.tensor, precision)) for port in graph.inputs)
    current = {port.id: port.tensor for port in ports}
    spare_id = NO_ID
    nodes: list[Node] = []
    arriving, new = current.get, tuple.__new__
    for op, inputs, outputs, name in graph.nodes:
        # Operations from files are not remembered: they are never seen twice, and they keep their file mapped.
        op, conversions = (_remembered if op.native is None else _step)(op, precision, only, *map(arriving, inputs))
        for index, conversion in conversions:
            spare_id = 1 + (max(value for value, _ in graph.tensors()) if spare_id == NO_ID else spare_id)
            nodes.append(Node(conversion, (inputs[index],), (spare_id,), name))
            inputs = (*inputs[:index], spare_id, *inputs[index + 1 :])
        nodes.append(new(Node, (op, inputs, outputs, name)))
        if len(outputs) == 1:  # as nearly always, and a search spends its time in this loop
            current[outputs[0]] = op.outputs[0]
        else:
            current.update(zip(outputs, op.outputs))
    return graph._replace(nodes=tuple(nodes), inputs=ports)


def _conversion(source: Tensor, result: Tensor) -> Operation:
    return Operation("DEQUANTIZE" if result.dtype == "float32" else "QUANTIZE", (source,), (result,), {})


def _activation(tensor: Tensor, precision: str, scale: Optional[Quantization] = None) -> Tensor:
    if tensor.dtype != "float32" or precision not in INTEGER_PRECISIONS:
        return tensor
    values = tensor.constant and Constant(low=1, high=100)
    return Tensor(tensor.shape, precision, values, scale or ACTIVATION_SCALES[precision], tensor.is_state)


def _weights(op: Operation, tensor: Tensor, precision: str) -> Tensor:
    if precision == "uint8":
        return Tensor(tensor.shape, "uint8", Constant(low=1, high=255), Quantization(WEIGHT_SCALE, 131))
    if precision == "int4":
        return Tensor(tensor.shape, "int4", Constant(low=-7, high=7), Quantization(WEIGHT_SCALE, 0, 0))
    return Tensor(
        tensor.shape, "int8", Constant(low=-127, high=127), Quantization(WEIGHT_SCALE, 0, row_of(op).weight_axis)
    )


def _half(tensor: Any) -> Any:
    if tensor is None or tensor.dtype != "float32" or tensor.constant is None:
        return tensor
    stored = Tensor(tensor.shape, "float16", Constant(low=tensor.constant.low, high=tensor.constant.high))
    return tensor._replace(constant=Constant(origin=_conversion(stored, tensor._replace(constant=None))))


def _step(
    op: Operation, precision: str, only: Optional[FrozenSet[str]], *arriving: Optional[Tensor]
) -> tuple[Operation, list[tuple[int, Operation]]]:
    """The retyped operation, and the conversions that some of its operands need first."""
    op = _retype(op, arriving, precision, only) if only is None or op.type in only else op
    pairs = enumerate(zip(arriving, op.inputs))
    return op, [(index, _conversion(given, wanted)) for index, (given, wanted) in pairs if given and given != wanted]


def _retype(
    op: Operation, arriving: tuple[Optional[Tensor], ...], precision: str, only: Optional[FrozenSet[str]]
) -> Operation:
    row = OPERATORS.get(op.type)
    inputs = list(op.inputs)
    if precision == "float16":
        return op.replace(inputs=tuple(map(_half, inputs)))
    if row is None or row.converts or not inputs or inputs[row.data].dtype != "float32":
        return op
    weighted = [i for i in row.weights if inputs[i] and inputs[i].constant and inputs[i].dtype == "float32"]
    if precision in ("dynamic", "int4"):
        has_kernel = precision == "dynamic" or row.mixes_channels
        if has_kernel and weighted and (only or inputs[weighted[0]].size >= _SMALLEST_DYNAMIC_WEIGHTS):
            inputs = [_weights(op, t, precision) if i in weighted else t for i, t in enumerate(inputs)]
        return op.replace(inputs=tuple(inputs))
    if not (only or precision in row.integer_kernels) or any(
        tensor is not None and tensor.is_state for tensor in inputs
    ):
        return op
    source = arriving[row.data]
    scale = source.quantization if source is not None and source.quantization else ACTIVATION_SCALES[precision]
    for index, (tensor, given) in enumerate(zip(op.inputs, arriving)):
        if index in weighted:
            inputs[index] = _weights(op, tensor, precision)
        elif tensor is not None and index == row.bias:
            axis = None if not weighted or inputs[weighted[0]].quantization.axis is None else 0
            bias_scale = Quantization(scale.scale * (WEIGHT_SCALE if weighted else scale.scale), 0, axis)
            dtype = "int64" if precision == "int16" else "int32"
            inputs[index] = Tensor(tensor.shape, dtype, Constant(low=-500, high=500), bias_scale)
        elif tensor is not None:
            own = given.quantization if given is not None else None
            inputs[index] = _activation(tensor, precision, scale if row.keeps_scale else own)
    result = scale if row.keeps_scale else _SCALES_BY_RANGE[row.output_range][precision]
    return op.replace(inputs=tuple(inputs), outputs=tuple(_activation(t, precision, result) for t in op.outputs))


_remembered = lru_cache(maxsize=1 << 14)(_step)
