"""Writes the tables of a .tflite file by their names in the schema, an operator's options among them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
import tflite

from predictor import Graph
from predictor.graph import Operation
from predictor.operators import row_of
from predictor.operators.row import Kind
from predictor.readers.tflite_options import NAMED, PAIRED, SUBGRAPHS, TABLE_NAMES, fields

# Each other operator's options table, if it has one, has the operator's own name.
_TABLES_BY_KIND = {Kind.POOL: "Pool2DOptions", Kind.REDUCTION: "ReducerOptions"}
_TABLES_BY_NAME = {name.removesuffix("Options").upper(): name for name in TABLE_NAMES.values()}
_TABLES_BY_NAME.update(L2NORMALIZATION="L2NormOptions", L2POOL2D="Pool2DOptions", CONV3DTRANSPOSE="Conv3DOptions")
_TABLES_BY_NAME.update(dict.fromkeys(("RANDOMUNIFORM", "RANDOMSTANDARDNORMAL", "MULTINOMIAL"), "RandomOptions"))
# The vectors among options are of 32-bit integers, but for these, and for those of StableHLO, which have 64.
_VECTOR_TYPES = {"boundaries": "float32", "composite_attributes": "uint8"}
_NUMBERS = {option: {name: number for number, name in names.items()} for option, (_, names) in NAMED.items()}
_INDEX_VECTORS = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}  # the union SparseIndexVector


@cache
def _functions(table: str) -> tuple[Callable, dict[str, Callable]]:
    """The schema package's functions that start the table and that add each of its fields."""
    adders = {field: getattr(tflite, f"{table}Add{accessor}") for field, accessor in fields(table).items()}
    return getattr(tflite, f"{table}Start"), adders


def write_table(builder: flatbuffers.Builder, table: str, /, **values: Any) -> int:
    """Returns its offset. An offset of 0 leaves its field out."""
    start, adders = _functions(table)
    start(builder)
    for field, value in values.items():
        adders[field](builder, value)
    return builder.EndObject()


def options_table(op: Operation) -> str | None:
    by_name = _TABLES_BY_NAME.get(op.type.replace("_", "")) or _TABLES_BY_KIND.get(row_of(op).kind)
    return op.native.get("table") if op.native and "code" in op.native else by_name


def write_options(builder: flatbuffers.Builder, op: Operation, table: str, index_of: Callable[[Graph], int]) -> int:
    values: dict[str, Any] = {"stride_h": 1, "stride_w": 1}
    whole = "int64" if table.startswith("Stablehlo") else "int32"
    for option, value in op.options.items():
        if option in NAMED:
            values[NAMED[option][0]] = _NUMBERS[option][value]
        elif option in PAIRED:
            values.update(zip(PAIRED[option], value))
        elif option in SUBGRAPHS:
            values[SUBGRAPHS[option]] = index_of(value)
        elif isinstance(value, tuple):
            if value:
                values[option] = builder.CreateNumpyVector(np.array(value, _VECTOR_TYPES.get(option, whole)))
        elif value is not None:
            values[option] = builder.CreateString(value) if isinstance(value, bytes | str) else value
    return write_table(builder, table, **{field: values[field] for field in fields(table) if field in values})


def write_sparsity(builder: flatbuffers.Builder, source: Any) -> int:
    """Copies a compressed tensor's layout from the file that it was read from."""

    def indices(kind: int, union: Any) -> int:
        vector = getattr(tflite, _INDEX_VECTORS[kind])()
        vector.Init(union.Bytes, union.Pos)
        return write_table(builder, _INDEX_VECTORS[kind], values=builder.CreateNumpyVector(vector.ValuesAsNumpy()))

    def dimension(each: Any) -> int:
        values = {"format": each.Format(), "dense_size": each.DenseSize()}
        if each.Format() == tflite.DimensionType.SPARSE_CSR:
            values.update(array_segments_type=each.ArraySegmentsType(), array_indices_type=each.ArrayIndicesType())
            values["array_segments"] = indices(each.ArraySegmentsType(), each.ArraySegments())
            values["array_indices"] = indices(each.ArrayIndicesType(), each.ArrayIndices())
        return write_table(builder, "DimensionMetadata", **values)

    dimensions = [dimension(source.DimMetadata(index)) for index in range(source.DimMetadataLength())]
    return write_table(
        builder,
        "SparsityParameters",
        dim_metadata=builder.CreateVectorOfTables(dimensions),
        traversal_order=builder.CreateNumpyVector(source.TraversalOrderAsNumpy()),
        block_map=builder.CreateNumpyVector(source.BlockMapAsNumpy()) if source.BlockMapLength() else 0,
    )
