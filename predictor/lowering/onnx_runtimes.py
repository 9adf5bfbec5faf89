"""What sets the runtimes that load ONNX files apart. No other code in lathost asks which of them a target has."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..target import Target

_X86 = ("x86_64", "amd64", "i686")


class OnnxRuntime(NamedTuple):
    """The defaults are those of a runtime that runs a file as it stands."""

    is_accelerated: bool  # a GPU or an NPU computes in float16 where the model does
    is_on_x86: bool
    channels_last: bool = False  # it moves images into NHWC, and keeps them so for as long as it can
    channels_last_in_int8: bool = False
    channel_block: int = 0  # its float convolutions want channels in blocks of this many, and are slow without
    has_free_views: bool = False  # a reshape, or a join of parts that lie end to end, is no kernel at all
    has_overridable_weights: bool = False  # nothing is folded into a weight that is also an input of the model
    prefers_unsigned: bool = False  # it makes a lone signed pair unsigned, and merges no QDQ group with a signed edge
    chooses_sign: bool = False  # it reads a QUANTIZE and a DEQUANTIZE as one rounding, whatever their sign
    keeps_conversions: bool = False  # it runs each DEQUANTIZE that it cannot merge, even of weights, on every run
    widens_weights_once: bool = False  # as it loads the model, but for those of a dense layer, which it keeps narrow
    skips_neutral_arithmetic: bool = False  # such as x * 1 and x + 0
    # Whether its predictor was swept with the kernels that today's exports need. One that was not keeps the lowering
    # that its families and its context were fitted under.
    knows_exports: bool = True
    loads_quickly: bool = False  # it compiles no kernel, so a model of many small ones is cheap to time


def _onnxruntime(target: Target, plain: OnnxRuntime) -> OnnxRuntime:
    provider = target.settings.get("provider", "cpu").lower()
    on_cpu = provider == "cpu"
    return plain._replace(
        channels_last=provider == "tensorrt",
        channels_last_in_int8=on_cpu,
        channel_block=target.channel_block if on_cpu else 0,
        has_overridable_weights=True,
        prefers_unsigned=on_cpu and plain.is_on_x86,
        keeps_conversions=on_cpu,
        skips_neutral_arithmetic=True,
        loads_quickly=True,
    )


_KNOWN: dict[str, Callable[[Target, OnnxRuntime], OnnxRuntime]] = {
    "onnxruntime": _onnxruntime,
    "openvino": lambda _, plain: plain._replace(
        channels_last=True, has_free_views=True, chooses_sign=True, widens_weights_once=True
    ),
}


def onnx_runtime_of(target: Target) -> OnnxRuntime:
    """Of a runtime with no row here, only what it says of itself is assumed."""
    plain = OnnxRuntime(
        is_accelerated=any(target.settings.get(name, "cpu").lower() != "cpu" for name in ("provider", "device")),
        is_on_x86=not target.arch or target.arch.lower() in _X86,  # a table of times does not say
        channels_last=target.channels_last,
    )
    return _KNOWN[target.runtime](target, plain) if target.runtime in _KNOWN else plain
