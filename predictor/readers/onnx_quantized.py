"""ONNX's quantised operators, as float ones between conversions, which `merge_qdq` turns into integer kernels."""

from __future__ import annotations

from typing import Any, Callable, Optional

from ..building import Value, fixed, made_up, operation
from ..graph import ASYMMETRIC, NO_ID, UNSIGNED, Constant, Quantization, Tensor
from ..lowering.quantization import QOPERATOR, quantized
from ..precision import WEIGHT_SCALE
from ..variants import dequantized
from . import onnx_operators
from .onnx_call import Call, Rule, placeholder
from .onnx_layers import conv, gemm, matmul, pool
from .onnx_operators import softmax
from .onnx_proto import dtype_of


def _quantize(call: Call, x: Value, scale: Value, zero: Optional[Value] = None) -> Value:
    dtype = zero.tensor.dtype if zero else dtype_of(call.get("output_dtype") or 2)
    if dtype not in ("int8", "uint8"):
        return call.draft.apply("QUANTIZE", x, dtype=dtype)
    if x.id == NO_ID:  # weights that are stored as floats, as training with quantisation leaves them
        return fixed(Tensor(x.shape, dtype, Constant(low=1, high=100)))
    op = operation("QUANTIZE", [x.tensor], **_as_qoperator(call))
    return call.draft.append(op.replace(outputs=(quantized(x.shape, dtype),)), [x])[0]


def _dequantize(call: Call, x: Value, scale: Value, zero: Optional[Value] = None) -> Value:
    if x.id == NO_ID:
        return fixed(dequantized(_stored(call, x, scale, zero), scale.tensor.dtype))
    is_raw = x.tensor.dtype in ("int8", "uint8") and not x.tensor.quantization
    source = Value(x.id, quantized(x.shape, x.tensor.dtype)) if is_raw else x
    return call.draft.apply("DEQUANTIZE", source, dtype=scale.tensor.dtype, **_as_qoperator(call))


def _as_qoperator(call: Call) -> dict[str, Any]:
    """Marks a conversion that is only a part of how a QLinear operator is read, and no node of the file."""
    return {} if call.type.endswith("uantizeLinear") else {QOPERATOR: True}


def _stored(call: Call, x: Value, scale: Value, zero: Optional[Value]) -> Tensor:
    """A quantised constant. Of its scales and zero points, only their kind is kept."""
    is_asymmetric = zero is not None and zero.tensor.is_known and bool(zero.tensor.values.any())
    form = UNSIGNED if x.tensor.dtype.startswith("u") else ASYMMETRIC if is_asymmetric else ""
    block_size = call.get("block_size", 0)
    axis = call.get("axis", 1) % len(x.shape) if scale.tensor.size > 1 and not block_size else None
    scales = Quantization(WEIGHT_SCALE, 0, axis, form, block_size)
    return Tensor(x.shape, x.tensor.dtype, Constant(low=1, high=100), scales)


def _linear(compute: Callable[..., Value], count: int) -> Callable[..., Value]:
    """An operator whose first `count` operands each come with a scale and a zero point, as its output does."""

    def apply(call: Call, *given: Any) -> Value:
        operands = [_dequantize(call, *given[3 * i : 3 * i + 3]) for i in range(count)]
        scale, *rest = given[3 * count :]
        biases = [_dequantize(call, each, scale) for each in rest[1:] if each]
        return _quantize(call, compute(call, *operands, *biases), scale, *rest[:1])

    return apply


def _linear_gemm(call: Call, *given: Any) -> Value:
    bias, result = given[6] if given[6:] else None, given[7:]
    x = gemm(
        call, _dequantize(call, *given[:3]), _dequantize(call, *given[3:6]), bias and _dequantize(call, bias, given[1])
    )
    return _quantize(call, x, *result) if any(result) else x


def _linear_concat(call: Call, scale: Value, zero: Value, *given: Value) -> Value:
    parts = [_dequantize(call, *given[i : i + 3]) for i in range(0, len(given), 3)]
    return _quantize(call, onnx_operators.OPERATORS["Concat"](call, *parts), scale, zero)


def _linear_where(call: Call, condition: Value, *given: Value) -> Value:
    return _linear(lambda _, x, y: call.draft.apply("SELECT_V2", condition, x, y), 2)(call, *given)


def _quantize_dynamically(call: Call, x: Value) -> list[Value]:
    return [*call.keep(x), made_up(x), placeholder((), "uint8")]


def floats_of(call: Call, x: Value) -> Optional[Value]:
    """What DynamicQuantizeLinear made `x` from.

    A dynamic-range kernel quantises its own input and gives floats, so the nodes around it fall away.
    """
    source = call.draft.source(x, "DynamicQuantizeLinear")
    return source and source[1][0]


def _integer_conv(call: Call, x: Value, kernel: Value, *_: Value) -> Any:
    floats = floats_of(call, x)
    return conv(call, floats, kernel) if floats and len(x.shape) <= 4 else call.keep(x, kernel)


def _integer_product(call: Call, x: Value, y: Value, *_: Value) -> Value:
    floats = floats_of(call, x)
    if floats and y.id == NO_ID and len(y.shape) == 2:
        return gemm(call, floats, y)
    return call.keep(x, y, type="MatMulInteger")[0]


def _product_in_floats(call: Call, x: Value, y: Value, *_: Value) -> Value:
    product = _integer_product(call, x, y)
    return product if product.tensor.dtype == "float32" else call.draft.apply("CAST", product, dtype="float32")


OPERATORS: dict[str, Rule] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "ConvInteger": _integer_conv,
    "MatMulInteger": _integer_product,
    "MatMulIntegerToFloat": _product_in_floats,
    "DynamicQuantizeMatMul": lambda call, x, y, *_: gemm(call, x, y),
    "QLinearConv": _linear(conv, 2),
    "QLinearMatMul": _linear(matmul, 2),
    **{f"QLinear{name}": _linear(onnx_operators.OPERATORS[name], 2) for name in ("Add", "Mul")},
    **{f"QLinear{name}": _linear(onnx_operators.OPERATORS[name], 1) for name in ("Sigmoid", "LeakyRelu")},
    **{f"QLinear{name}": _linear(pool, 1) for name in ("AveragePool", "GlobalAveragePool")},
    "QLinearSoftmax": _linear(softmax, 1),
    "QLinearConcat": _linear_concat,
    "QLinearWhere": _linear_where,
    "QGemm": _linear_gemm,
}
