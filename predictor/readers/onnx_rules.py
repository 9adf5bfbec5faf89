"""The rule for each ONNX operator that lathost prices."""

from __future__ import annotations

import re
from typing import Any, Optional

from ..building import Value, fixed
from ..graph import Constant, Tensor
from ..operators import OPERATORS
from . import onnx_layers, onnx_operators, onnx_quantized, onnx_transformers
from .onnx_call import Call, Rule, placeholder

CONTRIB_DOMAIN = "com.microsoft"
_DOMAINS = ("", "ai.onnx", CONTRIB_DOMAIN)


def _dft(call: Call, x: Value, length: Optional[Value] = None, axis: Optional[Value] = None) -> Any:
    usual = -2 if call.opset >= 20 else 1
    return call.keep(x, length, axis=axis.tensor.ints[0] if axis else call.get("axis", usual))


def _grid_sample(call: Call, x: Value, grid: Value) -> Any:
    """Before opset 20 its modes were named bilinear and bicubic."""
    return call.keep(x, grid, mode=re.sub("^bi", "", call.get("mode", "linear")))


def _unique(call: Call, x: Value) -> list[Value]:
    values, *positions = (value.tensor for value in call.keep(x))
    return call.keep(x, outputs=[values, *(each._replace(dtype="int64") for each in positions)])


def _random(call: Call) -> Any:
    return call.keep(fixed(Tensor(tuple(call.attributes["shape"]), constant=Constant())), type=f"{call.type}Like")


def _mel_weights(call: Call, bins: Value, length: Value, *_: Value) -> Value:
    return placeholder((length.tensor.ints[0] // 2 + 1, bins.tensor.ints[0]))


RULES: dict[str, Rule] = {
    **{name: Call.keep for name, row in OPERATORS.items() if row.attributes is not None},
    **onnx_operators.OPERATORS,
    **onnx_layers.OPERATORS,
    **onnx_quantized.OPERATORS,
    **onnx_transformers.OPERATORS,
    **dict.fromkeys(("RandomNormal", "RandomUniform"), _random),
    **dict.fromkeys(
        ("BlackmanWindow", "HammingWindow", "HannWindow"), lambda _, size: placeholder((*size.tensor.ints,))
    ),
    "MelWeightMatrix": _mel_weights,
    "DFT": _dft,
    "GridSample": _grid_sample,
    "Unique": _unique,
    "Scatter": lambda call, *operands: call.keep(*operands, type="ScatterElements"),
}
# Runtimes have no kernel for these. They run the operators that the standard defines them by, and so does the reader.
DEFINED_BY_OTHERS = (
    *("Bernoulli", "CenterCropPad", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "CausalConvWithState"),
    *("GeGLU", "SwiGLU", "GroupedMatMul", "LogCumSumExp", "Pack", "Unpack"),
)


def rule_for(domain: str, type: str) -> Optional[Rule]:
    if domain == CONTRIB_DOMAIN and type in onnx_transformers.CONTRIBUTED:
        return onnx_transformers.CONTRIBUTED[type]
    return RULES.get(type) if domain in _DOMAINS else None
