"""ONNX's protobuf messages: their field numbers, and the tensors and attributes in them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple, Optional

import numpy as np

from ..errors import ModelError
from ..graph import ITEM_BYTES, PAIRED, SIGNED, UNKNOWN, Constant, Tensor, constant
from ..resolve import MAX_RANK
from .checked import MAX_KNOWN_VALUES
from .protobuf import Damaged, Message

DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "string", 9: "bool"},
    **{10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16"},
    **{17: "float8_e4m3fn", 19: "float8_e5m2", 21: "uint4", 22: "int4"},
}

TYPE_CODES = {name: code for code, name in DTYPES.items()}
DAMAGED = "it is a damaged or incomplete ONNX file\n  Copy or export it again."

# Field numbers, from onnx.proto.
MODEL_IR_VERSION, MODEL_GRAPH, MODEL_OPSET, MODEL_FUNCTION = 1, 7, 8, 25
GRAPH_NODE, GRAPH_NAME, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = 1, 2, 5, 11, 12, 13
FUNCTION_NAME, FUNCTION_INPUT, FUNCTION_OUTPUT, FUNCTION_NODE, FUNCTION_DOMAIN = 1, 4, 5, 7, 10
NODE_INPUT, NODE_OUTPUT, NODE_NAME, NODE_TYPE, NODE_ATTRIBUTE, NODE_DOMAIN = 1, 2, 3, 4, 5, 7
ATTRIBUTE_NAME, ATTRIBUTE_TYPE, ATTRIBUTE_REFERENCE = 1, 20, 21
# An attribute's types. Each one's field is the next number.
FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = range(1, 9)
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_RAW, TENSOR_EXTERNAL, TENSOR_LOCATION = 1, 2, 8, 9, 13, 14
_TYPED_DATA = {"float32": 4, "int64": 7, "float64": 10, "uint32": 11, "uint64": 11}  # any other type is in 5


def dtype_of(code: int) -> str:
    return DTYPES.get(code, f"type{code}")


def type_in_file(tensor: Tensor) -> str:
    """A graph has every 8-bit activation as int8, and notes which of them are signed."""
    if tensor.dtype != "int8" or tensor.quantization is None:
        return tensor.dtype
    return "int8" if tensor.quantization.form in (SIGNED, PAIRED) else "uint8"


def declared(info: Message) -> Optional[Tensor]:
    """The type in a ValueInfoProto; None unless it is a tensor of a known rank."""
    tensor = info.message(2).message(1)
    if 2 not in tensor:
        return None
    sizes = tuple(dim.integer(1) if 1 in dim else UNKNOWN for dim in tensor.message(2).messages(1))
    return Tensor(tuple(size if size > 0 else UNKNOWN for size in sizes), dtype_of(tensor.integer(1)))


def dimension_names(info: Message) -> list[str]:
    """For each dimension in a ValueInfoProto, its name, which may be empty."""
    return [dim.text(2) for dim in info.message(2).message(1).message(2).messages(1)]


class Extent(NamedTuple):
    """Where in another file a tensor's bytes are."""

    path: Path
    offset: int
    size_bytes: int

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.size_bytes)


def external_data(proto: Message, folder: Optional[Path], size_bytes: Optional[int] = None) -> Extent:
    """The file that the model names must lie in the model's folder."""
    entries = {entry.text(1): entry.text(2) for entry in proto.messages(TENSOR_EXTERNAL)}
    location = entries.get("location", "")
    try:
        if folder is None or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ValueError
        offset, path = int(entries.get("offset", 0)), folder / location
        left = path.stat().st_size - offset
        size_bytes = int(entries.get("length", left)) if size_bytes is None else size_bytes
        if not path.is_file() or not os.access(path, os.R_OK) or offset < 0 or not 0 <= size_bytes <= left:
            raise ValueError
    except (OSError, ValueError, OverflowError) as error:
        raise ModelError(
            f"it keeps weights in {location[:200]!r}, which is missing, cut short or outside its folder\n"
            "  Put that file beside the model, and give the model by its path."
        ) from error
    return Extent(path, offset, size_bytes)


def stored(proto: Message, folder: Optional[Path]) -> Tensor:
    """A TensorProto, with its values only if they are few."""
    shape, dtype = tuple(proto.ints(TENSOR_DIMS)), dtype_of(proto.integer(TENSOR_TYPE))
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Damaged
    tensor = Tensor(shape, dtype, Constant() if "float" in dtype else Constant(low=0, high=0))
    if tensor.size > MAX_KNOWN_VALUES or dtype not in ITEM_BYTES or dtype == "bfloat16":
        return tensor
    number = _TYPED_DATA.get(dtype, 5)
    if proto.integer(TENSOR_LOCATION):
        try:
            data = external_data(proto, folder, tensor.nbytes).read()
        except ModelError:
            if "float" not in dtype:
                raise
            return tensor  # a prediction needs no weights
    elif TENSOR_RAW in proto or dtype in ("float32", "float64"):
        views = proto.views(TENSOR_RAW) or proto.views(number)
        data = b"".join(view[: tensor.nbytes + 1] for view in views[:MAX_KNOWN_VALUES])
    else:
        data = np.array(proto.ints(number), np.int64).astype("uint16" if dtype == "float16" else dtype).tobytes()
    if len(data) != tensor.nbytes:
        raise Damaged
    return tensor._replace(constant=Constant(data))


def attribute(proto: Message, folder: Optional[Path]) -> Any:
    """Its value; None if it is of a type that no operator here takes."""
    kind = proto.integer(ATTRIBUTE_TYPE)
    if kind in (FLOAT, FLOATS):
        values = proto.floats(kind + 1)
        return values if kind == FLOATS else (values or [0.0])[0]
    if kind == TENSOR:
        return stored(proto.message(kind + 1), folder)
    readers = {INT: proto.integer, STRING: proto.text, GRAPH: proto.message, INTS: proto.ints, STRINGS: proto.texts}
    read = readers.get(kind)
    return read and read(kind + 1)


def literal(value: Any) -> Tensor:
    """A Constant node's attribute."""
    if isinstance(value, Tensor):
        return value
    return constant(value, "float32" if np.asarray(value).dtype.kind == "f" else "int64")
