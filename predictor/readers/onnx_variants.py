"""Finds what an ONNX node has that the sweep's do not. Whatever is not listed here as priced makes a variant.

An attribute is priced if a rule turns it into shapes or options, if it is a constant in the arithmetic, or if
`scripts/benchmarks/attributes.py` shows that it does not matter.
"""

from __future__ import annotations

from typing import Any, Callable, Container, Iterator, Mapping, Sequence

from ..building import Value
from ..graph import NO_ID
from ..variants import FEW_VALUES
from .onnx_operators import REDUCTIONS, Call

_WINDOW = "auto_pad kernel_shape pads strides"
_RECURRENT = "hidden_size direction clip linear_before_reset"
_REDUCTIONS = (*REDUCTIONS, "ReduceL1", "ReduceL2", "ReduceSumSquare")
# For each operator, the attributes that are priced whatever their values.
ANY_VALUE = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), f"{_WINDOW} dilations group"),
    **dict.fromkeys(("AveragePool", "QLinearAveragePool"), f"{_WINDOW} ceil_mode count_include_pad"),
    **dict.fromkeys(_REDUCTIONS, "axes keepdims noop_with_empty_axes"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "axis keepdims"),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Flatten", "Concat", "QLinearConcat", "Gather"), "axis"),
    **dict.fromkeys(("Elu", "Celu", "LeakyRelu", "QLinearLeakyRelu", "Swish", "QuickGelu"), "alpha"),
    **dict.fromkeys(("Gemm", "QGemm"), "alpha beta transA transB broadcast"),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), "axis output_dtype saturate"),
    **dict.fromkeys(("Cast", "CastLike"), "to saturate round_mode"),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), "axes"),
    **dict.fromkeys(("LSTM", "GRU"), _RECURRENT),
    "ConvTranspose": f"{_WINDOW} dilations output_padding output_shape",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "Resize": "axes keep_aspect_ratio_policy cubic_coeff_a extrapolation_value nearest_mode",
    "Upsample": "scales",
    "DepthToSpace": "blocksize mode",
    "SpaceToDepth": "blocksize",
    "LRN": "alpha beta bias size",
    "BatchNormalization": "epsilon momentum",
    "InstanceNormalization": "epsilon",
    "LayerNormalization": "axis epsilon",
    "GroupNormalization": "epsilon num_groups",
    "QLinearSoftmax": "axis opset",
    "Selu": "alpha gamma",
    "HardSigmoid": "alpha beta",
    "Gelu": "approximate",
    "Clip": "min max",
    "Mod": "fmod",
    "Reshape": "allowzero shape",
    "Transpose": "perm",
    "Split": "axis split num_outputs",
    "Slice": "starts ends axes",
    "Pad": "pads value",
    "CumSum": "reverse",
    "TopK": "axis k largest sorted",
    "Dropout": "ratio seed",
}
# The values at which any other attribute is priced. An attribute that is in neither table is never priced.
USUAL_VALUES: dict[str, Container[Any]] = {
    **dict.fromkeys(("channels_last", "antialias", "exclude_outside", "training_mode", "block_size"), (0,)),
    **dict.fromkeys(("select_last_index", "exclusive", "input_forget", "layout"), (0,)),
    **dict.fromkeys(("group", "spatial", "stash_type"), (1,)),
    "dilations": ([1], [1, 1]),
    "mode": ("nearest", "linear", "constant", "reflect", "edge"),
    "coordinate_transformation_mode": ("half_pixel", "align_corners", "asymmetric"),
    "activations": [
        [*gates] * directions for gates in (("Sigmoid", "Tanh", "Tanh"), ("Sigmoid", "Tanh")) for directions in (1, 2)
    ],
}
# The rules spell these in other operators, which is right for a converter but not for a runtime that has its own.
_OWN_KERNELS = ("Celu", "ReduceL1", "ReduceL2", "ReduceSumSquare", "GroupNormalization")
# These take 8-bit tensors as they take any others, or were made for them.
_TAKE_BYTES = (
    *("Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice"),
    *("Gather", "MaxPool", "DequantizeLinear", "QGemm"),
)
# Their attributes matter even on few values.
_DEAR = ("Resize", "Upsample", "ConvTranspose", "MaxPool", "AveragePool", "LSTM", "GRU")


def differences(call: Call, operands: Sequence[Any], results: Sequence[Value]) -> list[str]:
    """Empty if the node is priced as its rule reads it. `results` are what that rule made of it."""
    sizes = [value.tensor.size for value in (*operands, *results) if value]
    if max(sizes) <= FEW_VALUES and call.type not in _DEAR:
        return []
    free = ANY_VALUE.get(call.type, "").split()
    found = [
        f"{name}={value}"
        for name, value in call.attributes.items()
        if name not in free and value not in USUAL_VALUES.get(name, ())
    ]
    has_bytes = operands[0].tensor.dtype in ("int8", "uint8")
    if call.type in _OWN_KERNELS or (has_bytes and call.type not in _TAKE_BYTES and "QLinear" not in call.type):
        found.append("as one operator")
    rule = _FURTHER_RULES.get(call.type)
    return [*found, *(rule(call, operands, results[0]) if rule else ())]


def _inner_axes(x: Value, axes: Sequence[int]) -> Iterator[str]:
    """Runtimes have fast kernels for the last axes only. Axes of length 1 do not count."""
    named = {axis % len(x.shape) for axis in axes}
    is_named = [axis in named for axis, size in enumerate(x.shape) if size != 1]
    if is_named != sorted(is_named):
        yield f"along axis {' and '.join(map(str, sorted(named)))}"


def _reduction(call: Call, operands: Sequence[Any], _: Value) -> Iterator[str]:
    return _inner_axes(operands[0], call.numbers("axes", operands[1] if operands[1:] else None))


def _softmax(call: Call, operands: Sequence[Any], _: Value) -> Iterator[str]:
    """Before opset 13 it acts on all axes from one on."""
    return _inner_axes(operands[0], [call.get("axis", -1)] if call.get("opset", call.opset) >= 13 else [])


def _along(default: int) -> Callable[..., Iterator[str]]:
    return lambda call, operands, _: _inner_axes(operands[0], [call.get("axis", default)])


def _average_pool(call: Call, *_: Any) -> Iterator[str]:
    if call.get("ceil_mode") and call.get("count_include_pad"):
        yield "ceil_mode with count_include_pad"


def _max_pool(call: Call, *_: Any) -> Iterator[str]:
    if call.outputs > 1:
        yield "with indices"


def _resize(call: Call, operands: Sequence[Any], result: Value) -> Iterator[str]:
    old, new = operands[0].shape, result.shape
    if len(old) != 4 or old[:2] != new[:2]:
        yield "not of planes"
    # Enlarging by whole factors has a fast path, for one way of rounding only. Before opset 11 there was no other.
    rounding = call.get("coordinate_transformation_mode", "half_pixel"), call.get("nearest_mode", "round_prefer_floor")
    is_whole = all(size % before == 0 for size, before in zip(new, old))
    if (
        call.get("mode", "nearest") == "nearest"
        and call.opset > 10
        and is_whole
        and rounding != ("asymmetric", "floor")
    ):
        yield f"nearest by {' and '.join(rounding)}"


def _conversion(call: Call, operands: Sequence[Any], _: Value) -> Iterator[str]:
    if operands[1].tensor.size > 1 or operands[1].id != NO_ID:
        yield "with several or computed scales"


_FURTHER_RULES: Mapping[str, Callable[..., Iterator[str]]] = {
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax", "QLinearSoftmax"), _softmax),
    **dict.fromkeys(("ArgMax", "ArgMin"), _along(0)),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _conversion),
    **dict.fromkeys(("AveragePool", "QLinearAveragePool"), _average_pool),
    "MaxPool": _max_pool,
    "TopK": _along(-1),
}
