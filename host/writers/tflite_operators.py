"""The .tflite spelling of each operator that lathost generates: its options table, and writing that table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flatbuffers
import numpy as np
import tflite

from predictor.graph import Graph, Operation
from predictor.readers.tflite_options import NAMED, PAIRED, SUBGRAPHS, fields

_OPERATORS_BY_TABLE = {
    "Conv2D": "CONV_2D",
    "DepthwiseConv2D": "DEPTHWISE_CONV_2D",
    "TransposeConv": "TRANSPOSE_CONV",
    "Pool2D": "MAX_POOL_2D AVERAGE_POOL_2D",
    "ResizeBilinear": "RESIZE_BILINEAR",
    "ResizeNearestNeighbor": "RESIZE_NEAREST_NEIGHBOR",
    "DepthToSpace": "DEPTH_TO_SPACE",
    "SpaceToDepth": "SPACE_TO_DEPTH",
    "FullyConnected": "FULLY_CONNECTED",
    "BatchMatMul": "BATCH_MATMUL",
    "UnidirectionalSequenceLSTM": "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "Add": "ADD",
    "Sub": "SUB",
    "Mul": "MUL",
    "Div": "DIV",
    "LeakyRelu": "LEAKY_RELU",
    "Gelu": "GELU",
    "Reducer": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "ArgMax": "ARG_MAX",
    "ArgMin": "ARG_MIN",
    "Cumsum": "CUMSUM",
    "Softmax": "SOFTMAX",
    "L2Norm": "L2_NORMALIZATION",
    "LocalResponseNormalization": "LOCAL_RESPONSE_NORMALIZATION",
    "Squeeze": "SQUEEZE",
    "Concatenation": "CONCATENATION",
    "Pack": "PACK",
    "Unpack": "UNPACK",
    "Split": "SPLIT",
    "SplitV": "SPLIT_V",
    "MirrorPad": "MIRROR_PAD",
    "StridedSlice": "STRIDED_SLICE",
    "Gather": "GATHER",
    "OneHot": "ONE_HOT",
    "Shape": "SHAPE",
    "While": "WHILE",
    "VarHandle": "VAR_HANDLE",
}
TABLES = {name: f"{table}Options" for table, names in _OPERATORS_BY_TABLE.items() for name in names.split()}

# The runtime registers these from a version above 1.
FIRST_VERSIONS = {"BROADCAST_TO": 2}

_NUMBERS = {option: {name: number for number, name in names.items()} for option, (_, names) in NAMED.items()}


def options_table(op: Operation) -> str | None:
    return (op.native or {}).get("table") or TABLES.get(op.type)


def write_options(builder: flatbuffers.Builder, op: Operation, table: str, index_of: Callable[[Graph], int]) -> int:
    values: dict[str, Any] = {"stride_h": 1, "stride_w": 1}
    for option, value in op.options.items():
        if option in NAMED:
            values[NAMED[option][0]] = _NUMBERS[option][value]
        elif option in PAIRED:
            values.update(zip(PAIRED[option], value))
        elif option in SUBGRAPHS:
            values[SUBGRAPHS[option]] = index_of(value)
        elif isinstance(value, tuple):
            if value:
                values[option] = builder.CreateNumpyVector(np.array(value, np.int32))
        elif value is not None:
            values[option] = builder.CreateString(value) if isinstance(value, bytes | str) else value
    getattr(tflite, f"{table}Start")(builder)
    for field, accessor in fields(table).items():
        if field in values:
            getattr(tflite, f"{table}Add{accessor}")(builder, values[field])
    return builder.EndObject()


def write_sparsity(builder: flatbuffers.Builder, source: Any) -> int:
    """Copies a compressed tensor's layout from the file that it was read from."""

    def indices(kind: int, union: Any) -> int:
        name = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}[kind]
        table = getattr(tflite, name)()
        table.Init(union.Bytes, union.Pos)
        values = builder.CreateNumpyVector(table.ValuesAsNumpy())
        getattr(tflite, f"{name}Start")(builder)
        getattr(tflite, f"{name}AddValues")(builder, values)
        return builder.EndObject()

    dimensions = []
    for dimension in map(source.DimMetadata, range(source.DimMetadataLength())):
        compressed = dimension.Format() == tflite.DimensionType.SPARSE_CSR
        if compressed:
            segments = indices(dimension.ArraySegmentsType(), dimension.ArraySegments())
            positions = indices(dimension.ArrayIndicesType(), dimension.ArrayIndices())
        tflite.DimensionMetadataStart(builder)
        tflite.DimensionMetadataAddFormat(builder, dimension.Format())
        tflite.DimensionMetadataAddDenseSize(builder, dimension.DenseSize())
        if compressed:
            tflite.DimensionMetadataAddArraySegmentsType(builder, dimension.ArraySegmentsType())
            tflite.DimensionMetadataAddArraySegments(builder, segments)
            tflite.DimensionMetadataAddArrayIndicesType(builder, dimension.ArrayIndicesType())
            tflite.DimensionMetadataAddArrayIndices(builder, positions)
        dimensions.append(builder.EndObject())
    metadata = builder.CreateVectorOfTables(dimensions)
    order = builder.CreateNumpyVector(source.TraversalOrderAsNumpy())
    blocks = builder.CreateNumpyVector(source.BlockMapAsNumpy()) if source.BlockMapLength() else 0
    tflite.SparsityParametersStart(builder)
    tflite.SparsityParametersAddTraversalOrder(builder, order)
    tflite.SparsityParametersAddBlockMap(builder, blocks)
    tflite.SparsityParametersAddDimMetadata(builder, metadata)
    return builder.EndObject()
