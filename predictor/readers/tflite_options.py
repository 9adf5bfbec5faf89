"""How an operator's options are spelled in a .tflite file and in a graph. The reader and the writer share it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import tflite


def enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


OPERATOR_NAMES = enum_names(tflite.BuiltinOperator)
TABLE_NAMES = enum_names(tflite.BuiltinOptions)
LATER_TABLE_NAMES = enum_names(tflite.BuiltinOptions2)  # the first union is full, so newer operators use this one
DTYPES = {value: name.lower() for value, name in enum_names(tflite.TensorType).items()}

# From LiteRT's schema.fbs, which is ahead of the schema package: four more types, and scales for blocks of weights.
DTYPES.update({19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"})
BLOCKWISE = 2  # in the union QuantizationDetails
BLOCK_SCALES_FIELD, BLOCK_ZERO_POINTS_FIELD, BLOCK_SIZE_FIELD = range(3)

REDUCED_PRECISION = b"reduced_precision_support"  # the metadata in which a model allows 16-bit arithmetic

# Options with a name in place of a number: the graph's option, the schema's field, and the names.
NAMED: dict[str, tuple[str, dict[int, Any]]] = {
    "padding": ("padding", {0: "same", 1: "valid"}),
    "activation": (
        "fused_activation_function",
        {0: None, 1: "relu", 2: "relu_n1_to_1", 3: "relu6", 4: "tanh", 5: "sign_bit"},
    ),
}
# Options that are a (height, width) pair in a graph and two fields in the schema.
PAIRED = {
    "stride": ("stride_h", "stride_w"),
    "dilation": ("dilation_h_factor", "dilation_w_factor"),
    "window": ("filter_height", "filter_width"),
}
# Options that are a subgraph in a graph and an index in the schema.
SUBGRAPHS = {
    name: f"{name}_subgraph_index"
    for name in ("cond", "body", "then", "else", "init", "decomposition", "update_computation", "comparator")
}


@lru_cache(maxsize=None)
def fields(table: str) -> dict[str, str]:
    """A table's fields: each snake-case name with the name of its accessor."""
    prefix = f"{table}Add"
    module = vars(__import__(f"tflite.{table}", fromlist=[table]))
    accessors = [name[len(prefix) :] for name in module if name.startswith(prefix)]
    return {re.sub("(?<!^)(?=[A-Z])", "_", accessor).lower(): accessor for accessor in accessors}
