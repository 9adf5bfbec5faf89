"""The ONNX spelling of windows, products, norms and recurrent layers."""

from __future__ import annotations

from typing import Any

from host.writers.onnx_nodes import File, Operand
from host.writers.onnx_operators import Spelling
from predictor.building import factors
from predictor.graph import Operation, Shape
from predictor.operators import precision
from predictor.readers.onnx_proto import TYPE_CODES

_ONE = (1, 1)


def _reorder(file: File, op: Operation, x: Operand) -> str:
    """The file holds planes throughout. Only a line, which is written as an image of height 1, changes its shape."""
    source, result = op.inputs[0].shape, op.outputs[0].shape
    planes, (batch, height, width, channels) = (source, result) if op.options["packs"] else (result, source)
    shape = (batch, channels, height, width) if op.options["packs"] else planes
    return x.name if len(planes) == 4 else file.add("Reshape", x, file.literal(shape))


def _placement(op: Operation, window: Shape) -> dict[str, Any]:
    stride, dilation = op.options.get("stride", _ONE), op.options.get("dilation", _ONE)
    totals = [
        max((out - 1) * step + (taps - 1) * gap + 1 - size, 0)
        for size, out, taps, step, gap in zip(
            op.inputs[0].shape[1:3], op.outputs[0].shape[1:3], window, stride, dilation
        )
    ]
    given = op.options.get("pads") or [total // 2 for total in totals]
    before = [min(margin, total) for margin, total in zip(given, totals)]
    pads = (*before, *(total - margin for total, margin in zip(totals, before)))
    return {
        "kernel_shape": window,
        "strides": stride,
        "pads": pads,
        **({"dilations": dilation} if dilation != _ONE else {}),
    }


def _matrix(file: File, operand: Operand, shape: Shape, axis: int = 0) -> str:
    if not operand.name:
        return file.weight(operand.tensor, shape, axis)
    return operand.name if operand.tensor.shape == shape else file.add("Reshape", operand, file.literal(shape))


def _bias(file: File, bias: Operand | None) -> str | None:
    return bias and _matrix(file, bias, bias.tensor.shape)


def _dynamic(file: File, type: str, x: Operand, weights: Operand, shape: Shape, **attributes: Any) -> str:
    integers, scale, zero = file.add_all("DynamicQuantizeLinear", 3, x)
    stored, weight_zero = file.integer_weights(weights.tensor, shape)
    product = file.add(
        type, integers, stored, zero, file.literal(weight_zero.item(), weight_zero.dtype.name), **attributes
    )
    scales = file.add("Mul", scale, file.literal(0.002, "float32"))
    return file.add("Mul", file.add("Cast", product, to=TYPE_CODES["float32"]), scales)


def _conv(file: File, op: Operation, x: Operand, kernel: Operand, bias: Operand | None = None) -> str:
    _, height, width, depth = kernel.tensor.shape
    filters, depth = op.outputs[0].shape[3], 1 if "DEPTHWISE" in op.type else depth
    shape = filters, depth, height, width
    attributes = {**_placement(op, (height, width)), "group": x.tensor.shape[3] // depth}
    # As an image of height 1, a line would take a faster path than it does, unless its weights can be replaced.
    file.overridable |= "line" in op.options and precision(op) == "float32"
    if precision(op) == "dynamic":
        result = _dynamic(file, "ConvInteger", x, kernel, shape, **attributes)
        return file.add("Add", result, _matrix(file, bias, (filters, 1, 1))) if bias else result
    return file.add("Conv", x, _matrix(file, kernel, shape), _bias(file, bias), **attributes)


def _transpose_conv(
    file: File, op: Operation, _: Operand, kernel: Operand, x: Operand, bias: Operand | None = None
) -> str:
    (filters, height, width, depth), stride = kernel.tensor.shape, op.options.get("stride", _ONE)
    groups = x.tensor.shape[3] // depth
    excess = [
        (size - 1) * step + taps - out
        for size, step, taps, out in zip(x.tensor.shape[1:3], stride, (height, width), op.outputs[0].shape[1:3])
    ]
    pads = [*(max(each, 0) // 2 for each in excess), *((max(each, 0) + 1) // 2 for each in excess)]
    weights = _matrix(file, kernel, (depth * groups, filters // groups, height, width), 1)
    more = [max(-each, 0) for each in excess]
    return file.add(
        "ConvTranspose", x, weights, _bias(file, bias), strides=stride, pads=pads, output_padding=more, group=groups
    )


def _pool(file: File, op: Operation, x: Operand) -> str:
    type, window = "MaxPool" if "MAX" in op.type else "AveragePool", op.options["window"]
    if window == x.tensor.shape[1:3] and op.outputs[0].shape[1:3] == _ONE:
        return file.add(f"Global{type}", x)
    placement, (batch, _, width, channels) = _placement(op, window), x.tensor.shape
    if "line" not in op.options:
        return file.add(type, x, **placement)
    line = file.add("Reshape", x, file.literal((batch, channels, width)))
    pooled = file.add(type, line, **{name: values[1::2] for name, values in placement.items()})
    return file.add("Reshape", pooled, file.literal((batch, channels, 1, -1)))


def _resize(file: File, op: Operation, x: Operand, _: Operand) -> str:
    (batch, height, width, channels), source = op.outputs[0].shape, x.tensor.shape
    if "NEAREST" in op.type:
        sampling = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    else:
        named = "half_pixel" if op.options.get("half_pixel_centers") else "asymmetric"
        sampling = {
            "mode": "linear",
            "coordinate_transformation_mode": "align_corners" if op.options.get("align_corners") else named,
        }
    if height % source[1] == 0 and width % source[2] == 0:
        return file.add(
            "Resize", x, None, file.literal((1, 1, height / source[1], width / source[2]), "float32"), **sampling
        )
    return file.add("Resize", x, None, None, file.literal((batch, channels, height, width)), **sampling)


def _dense(file: File, op: Operation, x: Operand, matrix: Operand, bias: Operand | None = None) -> str:
    (units, depth), out = matrix.tensor.shape, op.outputs[0].shape
    if x.tensor.shape != (*out[:-1], depth):
        x = x._replace(name=file.add("Reshape", x, file.literal((*out[:-1], depth))))
    if precision(op) == "dynamic":
        product = _dynamic(file, "MatMulInteger", x, matrix, (depth, units))
    elif len(out) == 2 and "as_matmul" not in op.options:
        return file.add("Gemm", x, _matrix(file, matrix, (units, depth)), _bias(file, bias), transB=1)
    elif op.outputs[0].quantization:  # an Add after it would keep the product from being an integer kernel
        return file.add("MatMul", x, _matrix(file, matrix, (depth, units), 1))
    else:
        product = file.add("MatMul", x, _matrix(file, matrix, (depth, units), 1))
    return file.add("Add", product, _bias(file, bias)) if bias else product


def _matmul(file: File, op: Operation, x: Operand, y: Operand) -> str:
    def side(operand: Operand, flipped: bool) -> str | Operand:
        *batch, rows, columns = shape = operand.tensor.shape
        if not operand.name:
            return file.weight(operand.tensor, (*batch, columns, rows) if flipped else shape)
        return (
            file.add("Transpose", operand, perm=(*range(len(batch)), len(batch) + 1, len(batch)))
            if flipped
            else operand
        )

    return file.add("MatMul", side(x, bool(op.options.get("adj_x"))), side(y, bool(op.options.get("adj_y"))))


def _batch_norm(file: File, op: Operation, x: Operand, *_: Operand) -> str:
    values = Operand("", factors(x.tensor.shape[1])._replace(dtype=x.tensor.dtype))
    return file.add("BatchNormalization", x, *[values] * 4)


def _recurrent(
    file: File, op: Operation, x: Operand, first: Operand, again: Operand, bias: Any = None, *states: Any
) -> list[str]:
    directions, _, units = again.tensor.shape
    attributes: dict[str, Any] = {"hidden_size": units, "direction": "bidirectional" if directions > 1 else "forward"}
    attributes.update({"linear_before_reset": 1} if op.type == "GRU" else {})
    return file.add_all(op.type, len(op.outputs), x, first, again, bias, None, *states, **attributes)


def _blocks(type: str) -> Spelling:
    return lambda file, op, x: file.add(type, x, blocksize=op.options["block_size"])


LAYERS: dict[str, Spelling] = {
    "REORDER": _reorder,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    "TRANSPOSE_CONV": _transpose_conv,
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), _pool),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    "DEPTH_TO_SPACE": _blocks("DepthToSpace"),
    "SPACE_TO_DEPTH": _blocks("SpaceToDepth"),
    "LOCAL_RESPONSE_NORMALIZATION": lambda file, op, x: file.add("LRN", x, size=2 * op.options["radius"] + 1),
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matmul,
    "BATCH_NORM": _batch_norm,
    "INSTANCE_NORM": lambda file, op, *operands: file.add("InstanceNormalization", *operands),
    "LAYER_NORM": lambda file, op, *operands: file.add("LayerNormalization", *operands, axis=op.options["axis"]),
    **dict.fromkeys(("LSTM", "GRU"), _recurrent),
}
