"""Finds what an ONNX node has that the sweep's do not. Whatever is not listed here as priced makes a variant.

An attribute is priced if a rule turns it into shapes or options, if it is a constant in the arithmetic, or if
`scripts/benchmarks/attributes.py` shows that it does not matter.
"""

from __future__ import annotations

from typing import Any, Container, Sequence

from ..building import Value
from ..graph import NO_ID
from ..operators import onnx_own, row_named
from ..variants import FEW_VALUES
from .onnx_call import Call
from .onnx_operators import REDUCTIONS

_WINDOW = "auto_pad kernel_shape pads strides"
_RECURRENT = "hidden_size direction clip linear_before_reset"
_ATTENTION = (
    "num_heads kv_num_heads qkv_hidden_sizes unidirectional scale mask_filter_value do_rotary rotary_interleaved"
)
_REDUCTIONS = (*REDUCTIONS, *onnx_own.REDUCTIONS)
# For each operator, the attributes that are priced whatever their values.
ANY_VALUE = {
    "QLinearConv": f"{_WINDOW} dilations group",
    "QLinearAveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    **dict.fromkeys(_REDUCTIONS, "axes keepdims noop_with_empty_axes"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "axis keepdims select_last_index"),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Flatten", "Concat", "QLinearConcat", "Gather"), "axis"),
    **dict.fromkeys(("Elu", "Celu", "LeakyRelu", "QLinearLeakyRelu", "Swish", "QuickGelu"), "alpha"),
    **dict.fromkeys(("Gemm", "QGemm"), "alpha beta transA transB broadcast"),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), "axis output_dtype saturate"),
    **dict.fromkeys(("Cast", "CastLike"), "to saturate round_mode"),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), "axes"),
    **dict.fromkeys(("LSTM", "GRU"), _RECURRENT),
    "Resize": "axes keep_aspect_ratio_policy",
    "Upsample": "scales",
    "DepthToSpace": "blocksize mode",
    "SpaceToDepth": "blocksize mode",
    "LRN": "alpha beta bias size",
    "BatchNormalization": "epsilon momentum",
    "InstanceNormalization": "epsilon",
    "LayerNormalization": "axis epsilon",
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
    "CumSum": "reverse exclusive",
    "TopK": "axis k largest sorted",
    "Dropout": "ratio seed",
    "ThresholdedRelu": "alpha",
    "Shrink": "bias lambd",
    "IsInf": "detect_negative detect_positive",
    "BitShift": "direction",
    "GatherND": "batch_dims",
    "EyeLike": "dtype",
    "GlobalLpPool": "p",
    "RMSNormalization": "axis epsilon",
    "RandomNormal": "mean scale seed shape",
    "RandomUniform": "high low seed shape",
    **dict.fromkeys(("OneHot", "Scatter"), "axis"),
    **dict.fromkeys(("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"), _ATTENTION),
    "RotaryEmbedding": "num_heads scale",
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), "epsilon mask_index_type"),
    "FusedMatMul": "alpha transA transB",
    "FusedGemm": "alpha beta transA transB activation activation_alpha activation_beta",
    "FusedConv": f"{_WINDOW} dilations group activation activation_params",
}
# The values at which any other attribute is priced. An attribute that is in neither table is never priced.
USUAL_VALUES: dict[str, Container[Any]] = {
    **dict.fromkeys(("channels_last", "antialias", "exclude_outside", "training_mode", "block_size"), (0,)),
    **dict.fromkeys(("input_forget", "layout"), (0,)),
    **dict.fromkeys(("transBatchA", "transBatchB", "smooth_softmax", "softcap", "qk_output", "weight_prepacked"), (0,)),
    **dict.fromkeys(("group", "spatial", "stash_type", "dtype", "softmax_precision", "causal"), (1,)),
    "local_window_size": (-1,),
    "dilations": ([1], [1, 1]),
    "mode": ("nearest", "linear", "constant", "reflect", "edge", "wrap"),
    "activations": [
        [*gates] * directions for gates in (("Sigmoid", "Tanh", "Tanh"), ("Sigmoid", "Tanh")) for directions in (1, 2)
    ],
}
# A sweep times these in 8 bits between conversions, which is not what they take on bytes with no scale.
_QUANTISED_IN_A_SWEEP = (
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Relu", "Abs", "Pad", "Resize", "Where", "TopK"),
    *("ArgMax", "ArgMin", "DepthToSpace", "SpaceToDepth", *REDUCTIONS),
)
# Their attributes matter even on few values.
_DEAR = ("Resize", "Upsample", "ConvTranspose", "MaxPool", "AveragePool", "LSTM", "GRU")


def differences(call: Call, operands: Sequence[Any], results: Sequence[Value]) -> list[str]:
    """Empty if the node is priced as its rule reads it. `results` are what that rule made of it."""
    sizes = [value.tensor.size for value in (*operands, *results) if value]
    if max(sizes) <= FEW_VALUES and call.type not in _DEAR:
        return []
    row = row_named(call.type)
    free = (*ANY_VALUE.get(call.type, "").split(), *(row.attributes or "").split(), *row.modes)
    found = [
        f"{name}={value}"
        for name, value in call.attributes.items()
        if name not in free and value not in USUAL_VALUES.get(name, ())
    ]
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        found.append("of a region")
    has_bytes = bool(operands) and operands[0].tensor.dtype in ("int8", "uint8")
    if has_bytes and call.type in _QUANTISED_IN_A_SWEEP:
        found.append("on plain bytes")
    if (
        call.type.endswith("uantizeLinear")
        and operands[1:]
        and (operands[1].tensor.size > 1 or operands[1].id != NO_ID)
    ):
        found.append("with several or computed scales")
    return found
