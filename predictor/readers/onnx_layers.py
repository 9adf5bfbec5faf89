"""ONNX's windows, products, norms and recurrent layers, as the graph's own.

The graph describes a window operator in NHWC, so each stands between two REORDER nodes, which lowering resolves.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any, Callable, Optional, Sequence

from ..building import Value, fixed, ints, made_up, weights
from ..graph import NO_ID, UNSIGNED, Constant, Quantization, Shape, Tensor, constant
from ..lowering.transposes import to_pixels, to_planes
from ..operators.volumes import placement, spread_sizes
from ..precision import WEIGHT_SCALE
from ..variants import dequantized, quantized_source, reshaped_weights
from .onnx_call import Call, Rule, placeholder


def _pair(values: Optional[Sequence[int]], default: int = 1) -> tuple[int, int]:
    """A line is an image of height 1."""
    height, width = (default, *values)[-2:] if values else (default, default)
    if min(height, width) < default:
        raise ValueError("its window, stride, dilation or padding is too small")
    return height, width


def _slide(call: Call, x: Value, window: Sequence[int], channels: int) -> dict[str, Any]:
    """The options and the output's shape. `pads` is only given for margins that neither padding's name stands for."""
    sizes, pads, same = placement(x.shape[2:], tuple(window), call.attributes)
    options = {"stride": _pair(call.get("strides")), "dilation": _pair(call.get("dilations"))}
    if any(pads) and pads != same:
        options["pads"] = (*_pair(pads[: len(sizes)], 0), *_pair(pads[len(sizes) :], 0))  # type: ignore[assignment]
    return {**options, "padding": "same" if any(pads) else "valid", "shapes": [(x.shape[0], *_pair(sizes), channels)]}


def _filter(kernel: Value, shape: Shape, channel_axis: int = 0) -> Value:
    """The weights with their axes in the graph's order."""
    if kernel.id != NO_ID:
        return Value(kernel.id, kernel.tensor._replace(shape=shape))
    if kernel.tensor.dtype in ("int8", "uint8"):  # of dynamic-range quantisation
        form = UNSIGNED if kernel.tensor.dtype == "uint8" else ""
        return fixed(Tensor(shape, "int8", Constant(low=-127, high=127), Quantization(WEIGHT_SCALE, form=form)))
    if stored := quantized_source(kernel.tensor):
        return fixed(dequantized(reshaped_weights(stored, shape, channel_axis), kernel.tensor.dtype))
    return fixed(weights(*shape, fan_in=prod(shape[1:]))._replace(dtype=kernel.tensor.dtype))


def _notes(call: Call, x: Value) -> dict[str, bool]:
    return {name: True for name, holds in (("overridable", call.overridable), ("line", len(x.shape) == 3)) if holds}


def conv(call: Call, x: Value, kernel: Value, bias: Optional[Value] = None) -> Value:
    if len(x.shape) > 4:
        return call.keep(x, kernel, bias, type="Conv")[0]
    image, (filters, depth, *taps) = to_pixels(call.draft, x), kernel.shape
    window, groups = _pair(taps), call.get("group", 1)
    if depth * groups != image.channels or filters % groups:
        raise ValueError(f"its weights take {depth * groups} channels, not {image.channels}")
    options = {**_slide(call, x, taps, filters), **_notes(call, x)}
    if depth == 1 and groups > 1:
        type, shape = "DEPTHWISE_CONV_2D", (1, *window, filters)
        options["depth_multiplier"] = filters // groups
    else:
        type, shape = "CONV_2D", (filters, *window, depth)
    kernel = _filter(kernel, shape, 0 if type == "CONV_2D" else 3)
    return to_planes(call.draft, call.draft.apply(type, image, kernel, bias, **options), len(x.shape))


def _transpose_conv(call: Call, x: Value, kernel: Value, bias: Optional[Value] = None) -> Value:
    if len(x.shape) > 4 or call.get("group", 1) > 1:
        return call.keep(x, kernel, bias, spelled=_plain_transpose_conv if len(x.shape) <= 4 else None)[0]
    return _plain_transpose_conv(call, x, kernel, bias)


def _plain_transpose_conv(call: Call, x: Value, kernel: Value, bias: Optional[Value] = None) -> Value:
    image, (depth, filters, *taps), groups = to_pixels(call.draft, x), kernel.shape, call.get("group", 1)
    out = (x.shape[0], *_pair(spread_sizes(x.shape[2:], tuple(taps), call.attributes)), filters * groups)
    kernel = _filter(kernel, (filters * groups, *_pair(taps), depth // groups))
    options = {"stride": _pair(call.get("strides")), "padding": "same"}
    result = call.draft.apply("TRANSPOSE_CONV", ints(out), kernel, image, bias, **options)
    return to_planes(call.draft, result, len(x.shape))


def pool(call: Call, x: Value) -> Any:
    """Runtimes have fast kernels for the plain pools of an image or a line only."""
    type = call.type.replace("QLinear", "")
    if "Global" in type and len(x.shape) > 4:
        flat = call.draft.reshape(x, (*x.shape[:3], prod(x.shape[3:])))
        return call.draft.reshape(_plain_pool(call, flat), (*x.shape[:2], *[1] * len(x.shape[2:])))
    is_dilated = prod(call.get("dilations", ())) > 1
    if len(x.shape) > 4 or is_dilated or call.outputs > 1:
        results = call.keep(x, type=type)
        with_indices = results[0].tensor, Tensor(results[0].shape, "int64")
        return call.keep(x, type=type, outputs=with_indices) if call.outputs > 1 else results[0]
    if call.get("ceil_mode") and call.get("count_include_pad"):
        return call.keep(x, type=type, spelled=_plain_pool)[0]
    return _plain_pool(call, x)


def _plain_pool(call: Call, x: Value) -> Value:
    whole = "Global" in call.type
    window = x.shape[2:] if whole else call.attributes["kernel_shape"]
    options = {**_slide(call, x, window, x.shape[1]), **_notes(call, x), **({"whole": True} if whole else {})}
    del options["dilation"]
    type = "MAX_POOL_2D" if "Max" in call.type else "AVERAGE_POOL_2D"
    result = call.draft.apply(type, to_pixels(call.draft, x), window=_pair(window), **options)
    return to_planes(call.draft, result, len(x.shape))


def _resize(call: Call, x: Value, *given: Optional[Value]) -> Value:
    has_region = call.type == "Resize" and call.opset > 10  # as its first operand, which changes no shape
    scales, sizes, *_ = *(given[1:] if has_region else given), None, None
    shape = list(x.shape)
    axes = call.get("axes") or range(len(shape))
    if sizes and sizes.tensor.size:
        wanted = sizes.tensor.ints
        if pick := {"not_larger": min, "not_smaller": max}.get(call.get("keep_aspect_ratio_policy")):
            by = pick(size / shape[axis] for axis, size in zip(axes, wanted))
            wanted = [round(shape[axis] * by) for axis in axes]
    else:
        wanted = [int(shape[axis] * by + 1e-4) for axis, by in zip(axes, call.numbers("scales", scales))]
    for axis, size in zip(axes, wanted):
        shape[axis] = size
    if tuple(shape) == x.shape:
        return x
    if _has_fast_kernel(call, x.shape, tuple(shape)):
        return _zoom(call, x, shape)
    in_tflite = call.get("mode") != "cubic" and not call.get("antialias") and len(shape) in (3, 4)
    sizes, spelled = fixed(constant(shape, "int64")), _in_any_layout if in_tflite else None
    return call.keep(x, None, None, sizes, type="Resize", spelled=spelled)[0]


def _has_fast_kernel(call: Call, old: Shape, new: Shape) -> bool:
    """Enlarging by whole factors has one for one way of rounding only. Before opset 11 there was no other."""
    mode, sampling = call.get("mode", "nearest"), call.get("coordinate_transformation_mode", "half_pixel")
    if len(old) != 4 or old[:2] != new[:2] or mode == "cubic" or call.get("antialias"):
        return False
    is_whole = all(size % before == 0 for size, before in zip(new, old))
    if mode == "nearest" and is_whole and call.opset > 10:
        return (sampling, call.get("nearest_mode")) == ("asymmetric", "floor")
    return sampling in ("half_pixel", "align_corners", "asymmetric")


def _in_any_layout(call: Call, x: Value, *given: Value) -> Value:
    shape = given[-1].tensor.ints
    if len(shape) == 4 and shape[1] != x.shape[1] and shape[3] == x.shape[3]:  # an image in NHWC
        planes = call.draft.transpose(x, (0, 3, 1, 2))
        return call.draft.transpose(_zoom(call, planes, (shape[0], shape[3], *shape[1:3])), (0, 2, 3, 1))
    return _zoom(call, x, shape)


def _zoom(call: Call, x: Value, shape: Sequence[int]) -> Value:
    if tuple(shape[:2]) != x.shape[:2]:
        raise ValueError("lathost has no rule for resizing along a batch or channels")
    type = "RESIZE_NEAREST_NEIGHBOR" if call.get("mode", "nearest") == "nearest" else "RESIZE_BILINEAR"
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    sampling = {"align_corners": mode == "align_corners", "half_pixel_centers": "half_pixel" in mode}
    result = call.draft.apply(type, to_pixels(call.draft, x), ints(_pair(shape[2:])), **sampling)
    return to_planes(call.draft, result, len(x.shape))


def _on_image(type: str, options: Callable[[Call], dict[str, Any]]) -> Callable[..., Value]:
    return lambda call, x: to_planes(call.draft, call.draft.apply(type, to_pixels(call.draft, x), **options(call)))


def gemm(call: Call, x: Value, matrix: Value, bias: Optional[Value] = None) -> Value:
    draft, flipped = call.draft, bool(call.get("transB"))
    if matrix.id != NO_ID or call.get("transA"):
        x = draft.apply("BATCH_MATMUL", x, matrix, adj_x=bool(call.get("transA")), adj_y=flipped)
        return draft.apply("ADD", x, bias) if bias else x
    units, depth = matrix.shape if flipped else matrix.shape[::-1]
    if x.channels != depth:
        raise ValueError(f"it multiplies {x.channels} columns by {depth} rows")
    own = made_up(x, units) if bias and bias.id == NO_ID else None
    options = {"keep_num_dims": len(x.shape) != 2, **({"overridable": True} if call.overridable else {})}
    if call.type == "MatMul" and quantized_source(matrix.tensor):  # a runtime has other kernels for it than for Gemm
        options["as_matmul"] = True
    x = draft.apply("FULLY_CONNECTED", x, _filter(matrix, (units, depth)), own, **options)
    return draft.apply("ADD", x, bias) if bias and not own else x


def matmul(call: Call, x: Value, y: Value) -> Value:
    draft = call.draft
    if len(y.shape) == 2 and y.id == NO_ID:
        return gemm(call, x, y)
    left = draft.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    product = draft.apply("BATCH_MATMUL", left, draft.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y)
    *batch, rows, columns = product.shape
    kept = [size for size, side in ((rows, x), (columns, y)) if len(side.shape) > 1]  # a vector's added axis goes
    return draft.reshape(product, (*batch, *kept))


def _layer_norm(call: Call, x: Value, *given: Value) -> list[Value]:
    axis = call.axis(x, -1)
    statistics = placeholder((*x.shape[:axis], *[1] * len(x.shape[axis:])))
    return [call.draft.apply("LAYER_NORM", x, *given, axis=axis), statistics, statistics]


def _batch_norm(call: Call, x: Value, scale: Value, *_: Value) -> list[Value]:
    return [call.draft.apply("BATCH_NORM", x, scale, axis=1), *[placeholder(scale.shape)] * 2]


def _group_norm(call: Call, x: Value, *_: Value) -> Value:
    draft, groups = call.draft, call.attributes["num_groups"]
    grouped = draft.reshape(x, (x.shape[0], groups, prod(x.shape[1:]) // groups))
    x = draft.reshape(draft.apply("INSTANCE_NORM", grouped, made_up(x, groups), made_up(x, groups)), x.shape)
    factor = made_up(x, x.shape[1], *[1] * (len(x.shape) - 2))
    return draft.apply("ADD", draft.apply("MUL", x, factor), factor)


def _recurrent(call: Call, x: Value, *given: Optional[Value]) -> list[Value]:
    if call.get("layout"):
        raise ValueError("lathost has no rule for a recurrent layer with its batch first")
    first, again, bias, _, *states = (*given, None, None)[: max(len(given), 4)]
    return call.draft.apply_all(call.type, x, first, again, bias, *states[:2])


OPERATORS: dict[str, Rule] = {
    "Conv": conv,
    "ConvTranspose": _transpose_conv,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), pool),
    "GlobalLpPool": lambda call, x: call.keep(x, type="LpPool", kernel_shape=x.shape[2:]),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "DepthToSpace": _on_image("DEPTH_TO_SPACE", lambda call: {"block_size": call.attributes["blocksize"]}),
    "SpaceToDepth": _on_image("SPACE_TO_DEPTH", lambda call: {"block_size": call.attributes["blocksize"]}),
    "LRN": _on_image("LOCAL_RESPONSE_NORMALIZATION", lambda call: {"radius": call.attributes["size"] // 2}),
    "Gemm": gemm,
    "MatMul": matmul,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda call, x, scale, shift: call.draft.apply("INSTANCE_NORM", x, scale, shift),
    "LayerNormalization": _layer_norm,
    "GroupNormalization": partial(Call.keep, spelled=_group_norm),
    **dict.fromkeys(("LSTM", "GRU"), _recurrent),
}
