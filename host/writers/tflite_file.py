"""Writes a graph as a .tflite file with no TensorFlow.

Weights and per-channel scales are ordinary flatbuffer vectors, but placed after the tables, so that they can travel
as fill instructions. Unlike `Buffer.offset`, that needs nothing that an older runtime lacks.
"""

from __future__ import annotations

import struct
from functools import partial

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

from host.writers import Unwritable, fill_for
from host.writers.tflite_tables import options_table, write_options, write_sparsity, write_table
from predictor.builder import Network
from predictor.graph import NO_ID, UNKNOWN, UNKNOWN_FORM, Constant, Graph, Operation, Quantization, Tensor, constant
from predictor.readers.tflite_options import (
    BLOCK_SCALES_FIELD,
    BLOCK_SIZE_FIELD,
    BLOCK_ZERO_POINTS_FIELD,
    BLOCKWISE,
    DTYPES,
    LATER_TABLE_NAMES,
    OPERATOR_NAMES,
    REDUCED_PRECISION,
    TABLE_NAMES,
)
from predictor.variants import FLOAT16_ARITHMETIC, differences
from protocol import Fill, Piece, piece_bytes

_DTYPE_CODES = {name: code for code, name in DTYPES.items()}
_OPERATOR_CODES = {name: code for code, name in OPERATOR_NAMES.items()}
_TABLE_CODES = {name: code for code, name in TABLE_NAMES.items()}
_LATER_TABLE_CODES = {name: code for code, name in LATER_TABLE_NAMES.items()}
_CUSTOM_OPERATORS = ("TFLite_Detection_PostProcess",)
_FIRST_VERSIONS = {"BROADCAST_TO": 2}  # the runtime registers it from a version above 1
_ALIGNMENT = 16  # what the schema asks of a buffer's data
_SCHEMA_VERSION = 3
_MOST_CUSTOM_BYTES = 1024  # those of a detector's post-processing take 250


def write(graph: Graph) -> tuple[Piece, ...]:
    computes_shape = any("computed_shapes" in node.op.options for node in graph.nodes)
    return _File().finish(_with_flatten(graph) if computes_shape else graph)


def _with_flatten(graph: Graph) -> Graph:
    """Beside the graph, a tiny tensor is flattened as converters do it for an unknown batch: by a computed shape."""
    net = Network()
    net.last_id = max(value for value, _ in graph.tensors())
    x = net.input(1, 2, 2)
    first = [constant([0]), constant([1]), constant([1])]
    batch = net.apply("STRIDED_SLICE", net.apply("SHAPE", x, out_type=2), *first, shrink_axis_mask=1)
    shape = net.apply("PACK", batch, constant(4), values_count=2)
    flat = net.place(Operation("RESHAPE", (x.tensor, shape.tensor), (Tensor((UNKNOWN, 4)),), {}), (x.id, shape.id))
    ports = (*graph.inputs, net.ports[0]._replace(name="flattened"))
    return Graph((*graph.nodes, *net.nodes), ports, (*graph.outputs, flat.id))


def _block_scales(weights: Tensor, block_size: int) -> Tensor:
    *rows, depth = weights.shape
    return Tensor((*rows, -(-depth // block_size)), "float16", Constant(low=0.002, high=0.02))


class _File:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder(2048)
        self.builder.Prep(_ALIGNMENT, 0)
        self.tail: list[Piece] = []
        self.tail_bytes = 0
        self.subgraphs: list[int] = []
        self.codes: dict[tuple[str, int, int], int] = {}
        self._table = partial(write_table, self.builder)
        self.buffers = [self._table("Buffer")]
        # Equal things are written once, which halves the time for a network.
        self.vectors: dict[tuple[int, ...], int] = {}
        self.scales: dict[tuple[Quantization, int], int] = {}
        self.activations: dict[Tensor, int] = {}

    def finish(self, graph: Graph) -> tuple[Piece, ...]:
        builder = self.builder
        self.subgraph(graph)
        in_float16 = any(FLOAT16_ARITHMETIC in differences(node.op) for node in graph.nodes)
        metadata = self._metadata(REDUCED_PRECISION, b"fp16accfp16") if in_float16 else 0
        model = self._table(
            "Model",
            version=_SCHEMA_VERSION,
            operator_codes=builder.CreateVectorOfTables([self._code(*key) for key in self.codes]),
            subgraphs=builder.CreateVectorOfTables(self.subgraphs),
            buffers=builder.CreateVectorOfTables(self.buffers),
            metadata=metadata,
        )
        builder.Finish(model, b"TFL3")
        # XNNPACK's kernels may read a little past the end of a tensor.
        return (bytes(builder.Output()), *self.tail, bytes(128))

    def subgraph(self, graph: Graph) -> int:
        builder, position = self.builder, len(self.subgraphs)
        self.subgraphs.append(0)
        tensors = [self._tensor(port.tensor, port.name) for port in graph.inputs]
        index_of = {port.id: index for index, port in enumerate(graph.inputs)}
        operators: list[int] = []

        def add(tensor: Tensor, name: str = "") -> int:
            block_size = tensor.quantization.block_size if tensor.quantization else 0
            blocks = self._blocks(add(_block_scales(tensor, block_size)), block_size) if block_size else 0
            tensors.append(self._tensor(tensor, name, blocks))
            return len(tensors) - 1

        def fixed(tensor: Tensor | None) -> int:
            if tensor is None:
                return -1
            origin = tensor.constant and tensor.constant.origin
            if not origin:
                return add(tensor)
            source, result = fixed(origin.inputs[0]), add(origin.outputs[0])
            operators.append(self._operator(origin, (source,), (result,), ()))
            return result

        for op, inputs, outputs, _ in graph.nodes:
            read = tuple(fixed(t) if i == NO_ID else index_of[i] for i, t in zip(inputs, op.inputs))
            written = tuple(add(t, f"output{i}" if i in graph.outputs else "") for i, t in zip(outputs, op.outputs))
            index_of.update(zip(outputs, written))
            operators.append(
                self._operator(op, read, written, tuple(map(add, (op.native or {}).get("intermediates", ()))))
            )

        self.subgraphs[position] = self._table(
            "SubGraph",
            tensors=builder.CreateVectorOfTables(tensors),
            inputs=self._ints(tuple(range(len(graph.inputs)))),
            outputs=self._ints(tuple(index_of[value] for value in graph.outputs)),
            operators=builder.CreateVectorOfTables(operators),
        )
        return position

    def _ints(self, values: tuple[int, ...]) -> int:
        if values not in self.vectors:
            self.vectors[values] = self.builder.CreateNumpyVector(np.array(values, np.int32))
        return self.vectors[values]

    def _in_tail(self, piece: Piece, length: int) -> int:
        """Offsets count back from the end of the tables, so a vector after them has a negative one."""
        gap = -(self.tail_bytes + 4) % _ALIGNMENT
        offset = -(self.tail_bytes + gap)
        self.tail += [bytes(gap) + struct.pack("<I", length), piece]
        self.tail_bytes += gap + 4 + piece_bytes(piece)
        return offset

    def _buffer(self, tensor: Tensor) -> int:
        values = tensor.constant
        if values is None:
            return 0
        made_up = values.data is None
        return self._buffer_of(fill_for(tensor, tensor.dtype, len(self.buffers)) if made_up else bytes(values.data))

    def _buffer_of(self, piece: Piece) -> int:
        self.buffers.append(self._table("Buffer", data=self._in_tail(piece, piece_bytes(piece))))
        return len(self.buffers) - 1

    def _scales(self, quantization: Quantization, count: int) -> int:
        if (quantization, count) not in self.scales:
            scale, zero_point, axis, *_ = quantization
            if count > 1:
                scales = self._in_tail(Fill(count, "float32", scale, scale), count)
                zero_points = self._in_tail(Fill(count, "int64", zero_point, zero_point), count)
            else:
                scales = self.builder.CreateNumpyVector(np.array([scale], np.float32))
                zero_points = self.builder.CreateNumpyVector(np.array([zero_point], np.int64))
            self.scales[quantization, count] = self._table(
                "QuantizationParameters", scale=scales, zero_point=zero_points, quantized_dimension=axis or 0
            )
        return self.scales[quantization, count]

    def _blocks(self, scales_index: int, block_size: int) -> int:
        """Quantisation parameters whose scales are a tensor of their own. The schema package predates the table."""
        builder = self.builder
        builder.StartObject(3)
        builder.PrependInt32Slot(BLOCK_SCALES_FIELD, scales_index, 0)
        builder.PrependInt32Slot(BLOCK_ZERO_POINTS_FIELD, -1, 0)
        builder.PrependInt32Slot(BLOCK_SIZE_FIELD, block_size, 0)
        return self._table("QuantizationParameters", details_type=BLOCKWISE, details=builder.EndObject())

    def _metadata(self, name: bytes, content: bytes) -> int:
        entry = self._table("Metadata", buffer=self._buffer_of(content), name=self.builder.CreateString(name))
        return self.builder.CreateVectorOfTables([entry])

    def _tensor(self, tensor: Tensor, name: str, blocks: int = 0) -> int:
        """`blocks` are its quantisation parameters, if it has a scale for each block."""
        if tensor.dtype not in _DTYPE_CODES or (tensor.quantization and tensor.quantization.form == UNKNOWN_FORM):
            raise Unwritable(f"lathost cannot write this kind of {tensor.dtype} tensor for TFLite")
        anonymous = not name and tensor.constant is None
        if anonymous and tensor in self.activations:
            return self.activations[tensor]
        builder, quantization = self.builder, tensor.quantization
        known = tuple(map(abs, tensor.shape))  # the schema has 1 for an unknown dimension here, and -1 in the signature
        scales = blocks
        if quantization and not blocks:
            scales = self._scales(quantization, 1 if quantization.axis is None else tensor.shape[quantization.axis])
        sparsity = tensor.constant and tensor.constant.sparsity
        table = self._table(
            "Tensor",
            shape=self._ints(known),
            shape_signature=0 if known == tensor.shape else self._ints(tensor.shape),
            type=_DTYPE_CODES[tensor.dtype],
            buffer=self._buffer(tensor),
            name=builder.CreateString(name) if name else 0,
            quantization=scales,
            sparsity=write_sparsity(builder, sparsity) if sparsity else 0,
            is_variable=tensor.is_state,
        )
        if anonymous:
            self.activations[tensor] = table
        return table

    def _operator(
        self, op: Operation, inputs: tuple[int, ...], outputs: tuple[int, ...], inner: tuple[int, ...]
    ) -> int:
        builder, native = self.builder, op.native or {}
        generated_custom = op.type in _CUSTOM_OPERATORS and "custom_options" not in native
        number = native.get("code", _OPERATOR_CODES.get("CUSTOM" if op.type in _CUSTOM_OPERATORS else op.type))
        if number is None:
            raise Unwritable(f"TFLite has no operator {op.type}")
        key = op.type, number, native.get("version", _FIRST_VERSIONS.get(op.type, 1))
        custom = flexbuffers.Dumps(dict(op.options)) if generated_custom else native.get("custom_options")
        if custom is not None and len(custom) > _MOST_CUSTOM_BYTES:
            raise Unwritable(f"{op.type} has so large options that they may hold weights, which are never sent")
        return self._table(
            "Operator",
            opcode_index=self.codes.setdefault(key, len(self.codes)),
            inputs=self._ints(inputs),
            outputs=self._ints(outputs),
            intermediates=self._ints(inner) if inner else 0,
            **self._options(op),
            custom_options=0 if custom is None else builder.CreateByteVector(bytes(custom)),
        )

    def _options(self, op: Operation) -> dict[str, int]:
        """The two fields of whichever union holds the operator's table of options."""
        table = options_table(op)
        if table is None:
            return {}
        union = "builtin_options" if table in _TABLE_CODES else "builtin_options2"
        code = {**_TABLE_CODES, **_LATER_TABLE_CODES}[table]
        return {f"{union}_type": code, union: write_options(self.builder, op, table, self.subgraph)}

    def _code(self, name: str, number: int, version: int) -> int:
        custom = self.builder.CreateString(name) if number == tflite.BuiltinOperator.CUSTOM else 0
        numbers = {"builtin_code": number, "deprecated_builtin_code": min(number, 127)}
        return self._table("OperatorCode", **numbers, custom_code=custom, version=version)
