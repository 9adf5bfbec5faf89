"""ONNX's windows, products, norms, recurrent layers and quantised operators, as the graph's own.

The graph describes a window operator in NHWC, so each stands between two REORDER nodes, which lowering resolves.
"""

from __future__ import annotations

from math import prod
from typing import Any, Callable, Optional, Sequence

from ..building import Value, fixed, ints, made_up, operation, weights
from ..graph import ASYMMETRIC, NO_ID, UNSIGNED, Constant, Quantization, Shape, Tensor
from ..lowering.quantization import QOPERATOR, quantized
from ..lowering.transposes import to_pixels, to_planes
from ..precision import WEIGHT_SCALE
from ..variants import dequantized, quantized_source, reshaped_weights
from . import onnx_operators
from .onnx_operators import Call, softmax
from .onnx_proto import dtype_of


def _pair(values: Optional[Sequence[int]], default: int = 1) -> tuple[int, int]:
    """A line is an image of height 1."""
    height, width = (default, *values)[-2:] if values else (default, default)
    if min(height, width) < default:
        raise ValueError("its window, stride, dilation or padding is too small")
    return height, width


def _margins(call: Call) -> tuple[int, ...]:
    pads = call.get("pads") or ()
    return (*_pair(pads[: len(pads) // 2], 0), *_pair(pads[len(pads) // 2 :], 0))


def _slide(call: Call, image: Shape, window: Shape, channels: int) -> dict[str, Any]:
    """The options and the output's shape. `pads` is only given for margins that neither padding's name stands for."""
    stride, dilation, pads = _pair(call.get("strides")), _pair(call.get("dilations")), list(_margins(call))
    sizes, same = [], [0] * 4
    for axis, size in enumerate(image[1:3]):
        reach, step = (window[axis] - 1) * dilation[axis] + 1, stride[axis]
        total = max((-(-size // step) - 1) * step + reach - size, 0)
        same[axis::2] = total // 2, total - total // 2
        if str(call.get("auto_pad")).startswith("SAME"):
            pads[axis::2] = same[axis::2]
        room = size + sum(pads[axis::2]) - reach
        if call.get("ceil_mode") and room % step and (room // step + 1) * step < size + pads[axis]:
            pads[axis + 2] += -room % step
            room += -room % step
        if room < 0:
            raise ValueError(f"its window of {reach} is larger than its input of {size}")
        sizes.append(room // step + 1)
    options = {"stride": stride, "dilation": dilation, "padding": "same" if any(pads) else "valid"}
    explicit = {"pads": tuple(pads)} if any(pads) and pads != same else {}
    return {**options, **explicit, "shapes": [(image[0], *sizes, channels)]}


def _filter(call: Call, kernel: Value, shape: Shape, channel_axis: int = 0) -> Value:
    """The weights with their axes in the graph's order."""
    if kernel.id != NO_ID:
        return Value(kernel.id, kernel.tensor._replace(shape=shape))
    if call.type.endswith("Integer"):
        form = UNSIGNED if kernel.tensor.dtype == "uint8" else ""
        return fixed(Tensor(shape, "int8", Constant(low=-127, high=127), Quantization(WEIGHT_SCALE, form=form)))
    if stored := quantized_source(kernel.tensor):
        return fixed(dequantized(reshaped_weights(stored, shape, channel_axis), kernel.tensor.dtype))
    return fixed(weights(*shape, fan_in=prod(shape[1:]))._replace(dtype=kernel.tensor.dtype))


def _notes(call: Call, x: Value) -> dict[str, bool]:
    return {name: True for name, holds in (("overridable", call.overridable), ("line", len(x.shape) == 3)) if holds}


def _conv(call: Call, x: Value, kernel: Value, bias: Optional[Value] = None) -> Value:
    image, (filters, depth, *taps) = to_pixels(call.draft, x), kernel.shape
    window, groups = _pair(taps), call.get("group", 1)
    if depth * groups != image.channels or filters % groups:
        raise ValueError(f"its weights take {depth * groups} channels, not {image.channels}")
    options = {**_slide(call, image.shape, window, filters), **_notes(call, x)}
    if depth == 1 and groups > 1:
        type, shape = "DEPTHWISE_CONV_2D", (1, *window, filters)
        options["depth_multiplier"] = filters // groups
    else:
        type, shape = "CONV_2D", (filters, *window, depth)
    kernel = _filter(call, kernel, shape, 0 if type == "CONV_2D" else 3)
    return to_planes(call.draft, call.draft.apply(type, image, kernel, bias, **options), len(x.shape))


def _transpose_conv(call: Call, x: Value, kernel: Value, bias: Optional[Value] = None) -> Value:
    image, (depth, filters, *taps), groups = to_pixels(call.draft, x), kernel.shape, call.get("group", 1)
    window, stride, dilation, pads = (
        _pair(taps),
        _pair(call.get("strides")),
        _pair(call.get("dilations")),
        _margins(call),
    )
    more, same = _pair(call.get("output_padding"), 0), str(call.get("auto_pad")).startswith("SAME")
    sizes = [
        size * stride[i]
        if same
        else (size - 1) * stride[i] + (window[i] - 1) * dilation[i] + 1 + more[i] - sum(pads[i::2])
        for i, size in enumerate(image.shape[1:3])
    ]
    out = (image.shape[0], *(_pair(call.get("output_shape")) if call.get("output_shape") else sizes), filters * groups)
    kernel = _filter(call, kernel, (filters * groups, *window, depth // groups))
    result = call.draft.apply("TRANSPOSE_CONV", ints(out), kernel, image, bias, stride=stride, padding="same")
    return to_planes(call.draft, result, len(x.shape))


def _pool(call: Call, x: Value) -> Value:
    image, whole = to_pixels(call.draft, x), "Global" in call.type
    window = image.shape[1:3] if whole else _pair(call.attributes["kernel_shape"])
    options = {
        **_slide(call, image.shape, window, image.channels),
        **_notes(call, x),
        **({"whole": True} if whole else {}),
    }
    del options["dilation"]
    type = "MAX_POOL_2D" if "Max" in call.type else "AVERAGE_POOL_2D"
    return to_planes(call.draft, call.draft.apply(type, image, window=window, **options), len(x.shape))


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


def _gemm(call: Call, x: Value, matrix: Value, bias: Optional[Value] = None) -> Value:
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
    x = draft.apply("FULLY_CONNECTED", x, _filter(call, matrix, (units, depth)), own, **options)
    return draft.apply("ADD", x, bias) if bias and not own else x


def _matmul(call: Call, x: Value, y: Value) -> Value:
    draft = call.draft
    if len(y.shape) == 2 and y.id == NO_ID:
        return _gemm(call, x, y)
    if call.type == "MatMulInteger":
        raise ValueError("lathost has no rule for a dynamic-range product with anything but a matrix of weights")
    left = draft.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    product = draft.apply("BATCH_MATMUL", left, draft.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y)
    *batch, rows, columns = product.shape
    kept = [size for size, side in ((rows, x), (columns, y)) if len(side.shape) > 1]  # a vector's added axis goes
    return draft.reshape(product, (*batch, *kept))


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
    x = _gemm(
        call, _dequantize(call, *given[:3]), _dequantize(call, *given[3:6]), bias and _dequantize(call, bias, given[1])
    )
    return _quantize(call, x, *result) if any(result) else x


def _linear_concat(call: Call, scale: Value, zero: Value, *given: Value) -> Value:
    parts = [_dequantize(call, *given[i : i + 3]) for i in range(0, len(given), 3)]
    return _quantize(call, onnx_operators.OPERATORS["Concat"](call, *parts), scale, zero)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _transpose_conv,
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "DepthToSpace": _on_image("DEPTH_TO_SPACE", lambda call: {"block_size": call.attributes["blocksize"]}),
    "SpaceToDepth": _on_image("SPACE_TO_DEPTH", lambda call: {"block_size": call.attributes["blocksize"]}),
    "LRN": _on_image("LOCAL_RESPONSE_NORMALIZATION", lambda call: {"radius": call.attributes["size"] // 2}),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "BatchNormalization": lambda call, x, scale, *_: call.draft.apply("BATCH_NORM", x, scale, axis=1),
    "InstanceNormalization": lambda call, x, scale, shift: call.draft.apply("INSTANCE_NORM", x, scale, shift),
    "LayerNormalization": lambda call, x, *given: call.draft.apply("LAYER_NORM", x, *given, axis=call.axis(x, -1)),
    "GroupNormalization": _group_norm,
    **dict.fromkeys(("LSTM", "GRU"), _recurrent),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    # A dynamic-range kernel quantises its own input and gives floats, so the nodes around it fall away.
    "DynamicQuantizeLinear": lambda call, x: [x, made_up(x), made_up(x)],
    "ConvInteger": lambda call, x, kernel, *_: _conv(call, x, kernel),
    "MatMulInteger": lambda call, x, y, *_: _matmul(call, x, y),
    "QLinearConv": _linear(_conv, 2),
    "QLinearMatMul": _linear(_matmul, 2),
    **{f"QLinear{name}": _linear(onnx_operators.OPERATORS[name], 2) for name in ("Add", "Mul")},
    **{f"QLinear{name}": _linear(onnx_operators.OPERATORS[name], 1) for name in ("Sigmoid", "LeakyRelu")},
    **{f"QLinear{name}": _linear(_pool, 1) for name in ("AveragePool", "GlobalAveragePool")},
    "QLinearSoftmax": _linear(softmax, 1),
    "QLinearConcat": _linear_concat,
    "QGemm": _linear_gemm,
}
