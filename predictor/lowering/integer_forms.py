"""How an ONNX runtime takes each form of quantisation: as a swept kernel, as a variant, or in float."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Optional

from ..building import Value, fixed, operation
from ..graph import ASYMMETRIC, NO_ID, PAIRED, SIGNED, UNSIGNED, Constant, Graph, Operation, Tensor
from ..operators import onnx_own, row_of
from ..variants import (
    ATTRIBUTES,
    FEW_VALUES,
    OF_WEIGHTS,
    SIGNED_ACTIVATIONS,
    as_variant,
    quantized_source,
    reshaped_weights,
    stored_weights,
    without_variant,
)
from .draft import Draft, rewrite
from .onnx_runtimes import OnnxRuntime
from .quantization import QOPERATOR, form_of, in_form
from .quantizers import packed_product

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "REORDER")


def as_run(graph: Graph, runtime: OnnxRuntime) -> Graph:
    tensors = (tensor for node in graph.nodes for tensor in (*node.op.inputs, *node.op.outputs))
    if not any(form_of(tensor) or quantized_source(tensor) for tensor in tensors):
        return graph
    return rewrite(graph, partial(_step, runtime))


def _step(runtime: OnnxRuntime, draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    inputs, outputs = (tuple(_settled(each, op, runtime) for each in side) for side in (op.inputs, op.outputs))
    op = op.replace(inputs=inputs, outputs=outputs)
    if op.type in _CONVERSIONS or ATTRIBUTES in op.options:
        return draft.append(op, operands)
    if any(stored_weights(op, row_of(op).weights)):
        if runtime.keeps_conversions:
            return _with_weights_widened(draft, op, operands)
        if runtime.widens_weights_once and op.type != "FULLY_CONNECTED":
            return draft.append(without_variant(op), operands)
    if _stays_in_float(op, runtime):
        return _between_conversions(draft, op, operands)
    return draft.append(as_variant(op, _unswept_forms(op)), operands)


def _settled(tensor: Any, op: Operation, runtime: OnnxRuntime) -> Any:
    if runtime.chooses_sign and QOPERATOR not in op.options and form_of(tensor) in (PAIRED, SIGNED):
        return in_form(tensor, "")
    return in_form(tensor, "" if runtime.prefers_unsigned else SIGNED) if form_of(tensor) == PAIRED else tensor


def _signs(op: Operation) -> set[bool]:
    """For each of its 8-bit tensors but its weights, whether that is signed."""
    weights = [index for index in row_of(op).weights if op.inputs[index].constant]
    tensors = [*(tensor for index, tensor in enumerate(op.inputs) if index not in weights), *op.outputs]
    return {
        form_of(tensor) == SIGNED for tensor in tensors if tensor and tensor.quantization and tensor.dtype == "int8"
    }


def _stays_in_float(op: Operation, runtime: OnnxRuntime) -> bool:
    """A group is merged only if its edges agree in sign, and a layer with weights only if they are unsigned."""
    if not runtime.prefers_unsigned or QOPERATOR in op.options:
        return False
    return len(_signs(op)) > 1 or (True in _signs(op) and bool(row_of(op).weights))


def _unswept_forms(op: Operation) -> Iterator[str]:
    """The sign matters only to kernels that multiply by weights, since processors have instructions for some signs."""
    if row_of(op).weights:
        if True in _signs(op):
            yield SIGNED_ACTIVATIONS
        yield from (f"{form} weights" for form in (UNSIGNED, ASYMMETRIC) if form_of(op.inputs[1]) == form)


def _as_float(tensor: Any) -> Any:
    if tensor is None or tensor.quantization is None:
        return tensor
    return Tensor(tensor.shape, constant=tensor.constant and Constant())


def _as_stored(op: Operation, tensor: Any) -> Tensor:
    """A MatMul's weights have their channels last, so that each value has another scale than the one before."""
    if "as_matmul" not in op.options or not tensor.constant or tensor.quantization.axis is None:
        return tensor
    return reshaped_weights(tensor, tensor.shape[::-1], len(tensor.shape) - 1)


def _widened(draft: Draft, value: Value, tensor: Tensor) -> Value:
    """The runtime gives each reader a DEQUANTIZE of its own, and repeats that of a constant on every run."""
    widening = operation("DEQUANTIZE", [tensor._replace(dtype=tensor.dtype.replace("uint8", "int8"))], dtype="float32")
    return draft.append(as_variant(widening, [OF_WEIGHTS] if value.id == NO_ID else []), [value])[0]


def _is_widened_on_every_run(op: Operation, position: int, stored: Tensor) -> bool:
    """Those of a bias and of a few values take no time to speak of."""
    return position in row_of(op).weights or (position != row_of(op).bias and stored.size > FEW_VALUES)


def _between_conversions(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    floats = list(operands)
    for position, (value, tensor) in enumerate(zip(operands, op.inputs)):
        if tensor and tensor.quantization:
            is_widened = value.id != NO_ID or _is_widened_on_every_run(op, position, tensor)
            floats[position] = (
                _widened(draft, value, _as_stored(op, tensor)) if is_widened else fixed(_as_float(tensor))
            )
    inputs = tuple(
        value and (value.tensor if tensor.quantization else tensor) for value, tensor in zip(floats, op.inputs)
    )
    # The range of the result does a clamp's job.
    in_float = op.replace(
        inputs=inputs, outputs=tuple(map(_as_float, op.outputs)), options={**op.options, "activation": None}
    )
    results = _placed(draft, in_float, floats)
    narrowing = (Operation("QUANTIZE", (value.tensor,), (tensor,), {}) for value, tensor in zip(results, op.outputs))
    return [draft.append(each, [value])[0] for each, value in zip(narrowing, results)]


def _with_weights_widened(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    stored = [quantized_source(tensor) for tensor in op.inputs]
    if "as_matmul" in op.options and stored[1] and (packed := _as_packed_product(draft, op, operands[0], stored[1])):
        return [packed]
    floats = [
        _widened(draft, value, _as_stored(op, source))
        if source and _is_widened_on_every_run(op, position, source)
        else value
        for position, (value, source) in enumerate(zip(operands, stored))
    ]
    inputs = tuple(value.tensor if source else tensor for value, source, tensor in zip(floats, stored, op.inputs))
    return _placed(draft, without_variant(op).replace(inputs=inputs), floats)


def _as_packed_product(draft: Draft, op: Operation, x: Value, weights: Tensor) -> Optional[Value]:
    """The runtime has one kernel for a MatMul and the DEQUANTIZE of its weights, if they are in blocks."""
    scales, bits = weights.quantization, {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(weights.dtype)
    if not bits or scales is None or not scales.block_size:
        return None
    level = onnx_own.INTEGER_ACCURACY
    return packed_product(
        draft, x, weights.shape[0], scales.block_size, bool(scales.form), bits=bits, accuracy_level=level
    )


def _placed(draft: Draft, op: Operation, operands: list[Any]) -> list[Value]:
    """A dense layer whose weights are computed is a product like any other."""
    if op.type != "FULLY_CONNECTED" or operands[1].id == NO_ID:
        return draft.append(op, operands)
    units = op.outputs[0].shape[-1]
    rows, depth = op.outputs[0].size // units, op.inputs[1].size // units
    product = operation("BATCH_MATMUL", [Tensor((rows, depth)), Tensor((depth, units))])
    return [Value(draft.append(product, operands[:2])[0].id, op.outputs[0])]
