"""The one graph type: kernels, fusion probes, generated networks and users' models are all of it.

Images are NHWC. Operators, their operands and their options go by TFLite's names, whatever file they came from.
"""

from __future__ import annotations

from collections import defaultdict
from math import prod
from typing import Any, DefaultDict, Iterator, Mapping, NamedTuple, Optional, Tuple

import numpy as np

Shape = Tuple[int, ...]
Options = Mapping[str, Any]

UNKNOWN = -1  # a dimension that the file leaves open
NO_ID = -1  # an operand that no node produces: a constant, a state, or one left out

ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}


class Constant:
    """A constant's values, by reference. Without `data`, any values from `low` to `high` serve."""

    __slots__ = ("data", "high", "low", "origin", "sparsity")

    def __init__(
        self,
        data: Any = None,
        low: float = -0.1,
        high: float = 0.1,
        origin: Optional[Operation] = None,
        sparsity: Any = None,
    ) -> None:
        self.data = data  # a buffer, often a view of a mapped file
        self.low = low
        self.high = high
        self.origin = origin  # the operation that the runtime runs once, at loading, to get the values
        self.sparsity = sparsity  # how `data` is compressed, as the reader found it


class Quantization(NamedTuple):
    """With an `axis`, every channel has its own scale; the first stands for all, as they do not change the time."""

    scale: float
    zero_point: int = 0
    axis: Optional[int] = None
    form: str = ""  # how the file stores the values, if not as a sweep does; one of the names below
    block_size: int = 0  # if each block of this many values along the depth has its own scale


# An 8-bit tensor from an ONNX file is int8 here, whatever its sign. A sweep writes unsigned activations and
# symmetric, signed weights; these are the other forms. PAIRED is signed, between one quantiser and its one reader.
SIGNED, PAIRED, UNSIGNED, ASYMMETRIC = "signed", "paired", "unsigned", "asymmetric"
UNKNOWN_FORM = "unknown"  # a .tflite describes it in a way that lathost does not read


class Tensor(NamedTuple):
    shape: Shape
    dtype: str = "float32"
    constant: Optional[Constant] = None
    quantization: Optional[Quantization] = None
    is_state: bool = False  # kept from one run to the next, as an LSTM's cell is

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES.get(self.dtype, 1)

    @property
    def is_known(self) -> bool:
        """Whether `values` can be asked for."""
        return self.constant is not None and self.constant.data is not None and self.constant.sparsity is None

    @property
    def values(self) -> np.ndarray:
        if self.constant is None or not self.is_known:
            raise ValueError("an operand that sets the output's shape is only known when the model runs")
        return np.frombuffer(self.constant.data, self.dtype, self.size).reshape(self.shape)

    @property
    def ints(self) -> list[int]:
        return self.values.ravel().tolist()


def constant(values: Any, dtype: str = "int32") -> Tensor:
    array = np.asarray(values, dtype)
    return Tensor(array.shape, dtype, Constant(array.tobytes()))


class Operation:
    """An operator with its operands' types and its options: all that decides its time. Never changed once made.

    Equal layers may share one Operation, within a graph and between graphs, and are then costed once.
    """

    __slots__ = ("inputs", "label", "native", "options", "outputs", "quantities", "type")

    def __init__(
        self,
        type: str,
        inputs: tuple[Any, ...],
        outputs: tuple[Tensor, ...],
        options: Options,
        native: Optional[Options] = None,
    ) -> None:
        self.type = type
        self.inputs = inputs  # Tensors, and None for an optional operand that is left out
        self.outputs = outputs
        self.options = options
        self.native = native  # what only the source format's writer needs in order to write it again
        self.label: Optional[str] = None  # filled in on first use, by operators.label
        self.quantities: Any = None  # filled in when it is first costed

    def replace(self, **changes: Any) -> Operation:
        fields = {name: getattr(self, name) for name in ("type", "inputs", "outputs", "options", "native")}
        return Operation(**{**fields, **changes})

    def __repr__(self) -> str:
        operands = ", ".join(format_shape(tensor.shape) for tensor in self.inputs if tensor is not None)
        return f"{self.type}({operands}) -> {', '.join(format_shape(tensor.shape) for tensor in self.outputs)}"


class Node(NamedTuple):
    """An operation's place in a graph: the IDs of the values that it reads and writes."""

    op: Operation
    inputs: Tuple[int, ...]
    outputs: Tuple[int, ...]
    name: str = ""


class Port(NamedTuple):
    name: str
    id: int
    tensor: Tensor


class Graph(NamedTuple):
    """Nodes in running order. A loop or a branch holds its subgraphs in its options."""

    nodes: Tuple[Node, ...]
    inputs: Tuple[Port, ...]
    outputs: Tuple[int, ...]
    repeated_weight_bytes: int = 0  # weights that the nodes list again because a loop was unrolled
    # `pixels`: images are NHWC. `planes`: NCHW, as ONNX has them, but for window operators, which stand between
    # REORDER nodes. `lowered`: the kernels that one ONNX runtime makes of it.
    form: str = "pixels"

    def tensors(self) -> Iterator[tuple[int, Tensor]]:
        """Every value that is fed or computed, with its ID."""
        for port in self.inputs:
            yield port.id, port.tensor
        for node in self.nodes:
            yield from zip(node.outputs, node.op.outputs)

    def readers(self) -> DefaultDict[int, list[int]]:
        """For each value, the indices of the nodes that read it. NO_ID stands for the caller, who reads the outputs."""
        readers = defaultdict(list, {value: [NO_ID] for value in self.outputs})
        for index, node in enumerate(self.nodes):
            for value in node.inputs:
                readers[value].append(index)
        return readers


def graph_of(*nodes: Node) -> Graph:
    """The nodes as a model of their own: what they read from outside is fed, what none of them reads comes out."""
    made = {value for node in nodes for value in node.outputs}
    read = {value: tensor for node in nodes for value, tensor in zip(node.inputs, node.op.inputs) if value != NO_ID}
    ports = tuple(Port(f"input{value}", value, tensor) for value, tensor in read.items() if value not in made)
    results = ((value, tensor) for node in nodes for value, tensor in zip(node.outputs, node.op.outputs))
    return Graph(nodes, ports, tuple(value for value, t in results if value not in read and t.dtype != "resource"))


def format_shape(shape: Shape) -> str:
    return "x".join("?" if size == UNKNOWN else str(size) for size in shape) or "scalar"
