"""An ONNX file under construction: the nodes and constants that an operator's spelling adds to it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from host.writers import Unwritable, fill_for
from host.writers import onnx_messages as encode
from predictor.graph import ASYMMETRIC, UNSIGNED, Constant, Shape, Tensor
from predictor.readers import onnx_proto as proto
from predictor.variants import quantized_source
from protocol import Piece

# The oldest with layer norm as one operator. ONNX Runtime has read it since 1.13, before JetPack 5's wheels.
OPSET, IR_VERSION = 17, 8
# The first with 4-bit types and with scales for blocks.
BLOCKS_OPSET, BLOCKS_IR_VERSION = 21, 10


class Operand(NamedTuple):
    name: str  # empty for a constant, which is only stored if the spelling reads it
    tensor: Tensor


class File:
    def __init__(self, opset: int = OPSET) -> None:
        self.nodes: list[encode.Node] = []
        self.weights: list[Piece] = []
        self.inputs: list[bytes] = []
        self._literals: dict[tuple, str] = {}
        self.opsets = {"": opset}
        self._count = itertools.count()
        self.overridable = False  # whether the weights that are added next are also inputs

    def new_name(self) -> str:
        return f"v{next(self._count)}"

    def add_all(
        self, type: str, count: int, *inputs: str | Operand | None, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [each if isinstance(each, str) else self.operand(each) for each in inputs]
        outputs = [self.new_name() for _ in range(count)]
        encoded = [encode.attribute(name, value) for name, value in attributes.items()]
        while names and not names[-1]:
            names.pop()
        self.nodes.append(encode.Node(type, names, outputs, encoded, domain))
        self.opsets.setdefault(domain, 1)
        return outputs

    def add(self, type: str, *inputs: str | Operand | None, **attributes: Any) -> str:
        return self.add_all(type, 1, *inputs, **attributes)[0]

    def literal(self, values: Any, dtype: str = "int64") -> str:
        array = np.asarray(values, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._literals:
            self._literals[key] = self.new_name()
            self.weights += encode.initializer(self._literals[key], *key)
        return self._literals[key]

    def number(self, value: float, like: Tensor) -> str:
        """A scalar of the type that `like` is computed in."""
        return self.literal(value, "float32" if like.quantization else like.dtype)

    def stored(self, tensor: Tensor, shape: Shape, dtype: str) -> str:
        values, name = tensor.constant, self.new_name()
        assert values is not None
        content = bytes(values.data) if tensor.is_known else fill_for(tensor, dtype, len(self.weights))
        self.weights += encode.initializer(name, dtype, shape, content)
        if self.overridable:
            self.inputs.append(encode.value_info(name, dtype, shape))
        return name

    def weight(self, tensor: Tensor, shape: Shape, axis: int = 0) -> str:
        """A layer's weights or bias, in ONNX's order of axes. Their values do not follow, as none changes the time."""
        source = quantized_source(tensor) or tensor
        scales = source.quantization
        if scales is None:
            return self.stored(tensor, shape, tensor.dtype)
        if source.dtype not in ("int8", "uint8", "int32") or scales.block_size:
            return self._narrow_weight(source, shape, axis, tensor.dtype)
        name, zero = self.integer_weights(source, shape)
        each = () if scales.axis is None else shape[axis : axis + 1]
        scale = self.literal(np.full(each, scales.scale), "float32" if source is tensor else tensor.dtype)
        return self.add("DequantizeLinear", name, scale, self.literal(np.full(each, zero), zero.dtype.name), axis=axis)

    def integer_weights(self, tensor: Tensor, shape: Shape) -> tuple[str, np.ndarray]:
        """Their name and their zero point, in the form that the model had."""
        assert tensor.quantization is not None
        form, zero_point = tensor.quantization.form, tensor.quantization.zero_point
        if form == UNSIGNED:
            unsigned = tensor._replace(constant=Constant(low=1, high=255))
            return self.stored(unsigned, shape, "uint8"), np.array(128, "uint8")
        zero = np.array(3 if form == ASYMMETRIC else zero_point).astype(tensor.dtype)
        return self.stored(tensor, shape, tensor.dtype), zero

    def _narrow_weight(self, stored: Tensor, shape: Shape, channel_axis: int, dtype: str) -> str:
        """Weights in a type or with blocks that only later opsets have. Blocks lie along the depth."""
        assert stored.quantization is not None
        self.opsets[""] = max(self.opsets[""], BLOCKS_OPSET)
        axis, block_size = channel_axis, stored.quantization.block_size
        each = () if stored.quantization.axis is None else shape[axis : axis + 1]
        if block_size:
            axis = int(channel_axis == 0 and len(shape) > 1)
            each = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
        scales = self.stored(Tensor(each, dtype, Constant(low=0.002, high=0.02)), each, dtype)
        zeros = Tensor(each, stored.dtype, Constant(low=1, high=3))
        zero = self.stored(zeros, each, stored.dtype) if stored.quantization.form else None
        values = self.stored(stored, shape, stored.dtype)
        return self.add("DequantizeLinear", values, scales, zero, axis=axis, block_size=block_size)

    def operand(self, operand: Operand | None) -> str:
        if operand is None or operand.name:
            return operand.name if operand else ""
        tensor = operand.tensor
        if tensor.constant is None:
            raise Unwritable("ONNX keeps no state between runs")
        if stored := quantized_source(tensor):
            return self.weight(tensor, tensor.shape, (stored.quantization and stored.quantization.axis) or 0)
        name = self.stored(tensor, tensor.shape, proto.type_in_file(tensor))
        return self.dequantized(Operand(name, tensor)).name

    def _scale(self, tensor: Tensor) -> tuple[str, str]:
        assert tensor.quantization is not None
        scale, zero_point, *_ = tensor.quantization
        dtype = proto.type_in_file(tensor)
        if dtype != tensor.dtype:  # it is written as unsigned
            zero_point = min(zero_point + 128, 255)
        return self.literal(scale, "float32"), self.literal(zero_point, dtype)

    def dequantized(self, operand: Operand) -> Operand:
        if operand.tensor.quantization is None:
            return operand
        return operand._replace(name=self.add("DequantizeLinear", operand.name, *self._scale(operand.tensor)))

    def quantized(self, name: str, tensor: Tensor) -> str:
        return self.add("QuantizeLinear", name, *self._scale(tensor)) if tensor.quantization else name

    def activate(self, name: str, activation: str, tensor: Tensor) -> str:
        if activation in ("relu", "tanh"):
            return self.add(activation.title(), name)
        low, high = {"relu6": (0, 6), "relu_0_to_1": (0, 1)}.get(activation, (-1, 1))
        return self.add("Clip", name, self.number(low, tensor), self.number(high, tensor))
