"""Compares the form in which a model is quantised with the others that it could have."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Optional, Sequence

from .building import Value, fixed, weights
from .graph import Constant, Graph, Operation, Tensor
from .lowering.draft import Draft, holds, rewrite
from .operators import precision as precision_of
from .operators import row_of
from .prediction import Prediction
from .variants import ATTRIBUTES, quantized_source, without_variant

# What `precision` calls each form that a layer with weights may be stored in.
_STORED = {"int8": "int8", "uint8": "uint8", "int16": "int16", "dynamic": "dynamic", "float32-int4": "int4"}
# The forms that today's quantisers write for each format. LiteRT's has no unsigned one.
RIVALS = {"tflite": ("float32", "dynamic", "int8"), "onnx": ("float32", "dynamic", "int8", "uint8")}
_MUCH_SLOWER = 1.3  # well beyond the errors of two predictions
_LEAST_SAVING_MS = 0.01


class FormHint(NamedTuple):
    precision: str  # the one to use instead
    latency_ms: float
    speed_up: float

    def __str__(self) -> str:
        return f"as {self.precision} it would take {self.latency_ms:.3g} ms, which is {self.speed_up:.1f} times as fast"


def stored_precisions(graph: Graph) -> list[str]:
    """Those of its quantised layers."""
    found = {_STORED.get(precision_of(node.op)) for node in graph.nodes if row_of(node.op).weights}
    found.update("int4" for node in graph.nodes if node.op.type == "MatMulNBits")
    return sorted(filter(None, found))


def is_quantized(graph: Graph) -> bool:
    operands = (tensor for node in graph.nodes for tensor in node.op.inputs if tensor)
    return any(tensor.quantization or quantized_source(tensor) for tensor in operands) or holds(graph, "MatMulNBits")


def form_hint(
    graph: Graph, asked: Optional[str], names: Sequence[str], predict: Callable[[Graph, str], Prediction]
) -> Optional[FormHint]:
    """`names` are the precisions to compare it with, and `predict` takes a graph and the precision to convert it to."""
    is_stored_so = is_quantized(graph)
    if not is_stored_so and asked in (None, "float32", "float16"):
        return None
    own = predict(graph, asked if asked and not is_stored_so else "float32")
    plain = in_float(graph) if is_stored_so else graph
    rivals = {name: found.latency_ms for name in names if not (found := predict(plain, name)).unmeasured}
    best = min(rivals, key=rivals.__getitem__, default=None)
    if (
        best is None
        or own.unmeasured
        or own.latency_ms < max(_MUCH_SLOWER * rivals[best], rivals[best] + _LEAST_SAVING_MS)
    ):
        return None
    return FormHint(best, rivals[best], own.latency_ms / rivals[best])


def in_float(graph: Graph) -> Graph:
    """The model that a quantised one was made from."""
    ports = tuple(port._replace(tensor=_widened(port.tensor)) for port in graph.inputs)
    return rewrite(graph._replace(inputs=ports), _step)


def _widened(tensor: Any) -> Any:
    if tensor is None or not (tensor.quantization or quantized_source(tensor)):
        return tensor
    return Tensor(tensor.shape, "float32", tensor.constant and Constant(), None, tensor.is_state)


def _step(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    if op.type in ("QUANTIZE", "DEQUANTIZE") and operands[0].tensor.dtype == "float32":
        return operands[:1]
    if op.type == "MatMulNBits":
        matrix = fixed(weights(op.outputs[0].shape[-1], operands[0].channels))
        return [draft.apply("FULLY_CONNECTED", operands[0], matrix, keep_num_dims=True)]
    inputs, outputs = (tuple(map(_widened, side)) for side in (op.inputs, op.outputs))
    if inputs == op.inputs or ATTRIBUTES in op.options:
        return None
    widened = [value and Value(value.id, tensor) for value, tensor in zip(operands, inputs)]
    return draft.append(without_variant(op).replace(inputs=inputs, outputs=outputs), widened)
