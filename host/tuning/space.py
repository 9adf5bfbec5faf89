"""A model's layers and their precisions, with quick estimates of any mix's latency, size and error.

A mix is a row of indices into PRECISIONS, one for each layer.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from predictor import Prediction, Predictor
from predictor.graph import NO_ID, Graph, Node, Operation, Quantization, Tensor, graph_of
from predictor.operators import precision, weights_of

PRECISIONS = FLOAT32, FLOAT16, DYNAMIC, INT8 = "float32", "float16", "dynamic", "int8"
LATENCY, SIZE = "latency", "size"
_INT8 = PRECISIONS.index(INT8)
_FIT_STEPS = 100

Layer = tuple[Node, ...]  # an operator and those that the runtime fuses into it, which splitting would only slow


def is_conversion(node: Node) -> bool:
    return node.op.type in ("QUANTIZE", "DEQUANTIZE")


def precision_of(node: Node) -> str:
    """One of PRECISIONS, or the type of an operator on other data, such as int32."""
    weights = weights_of(node.op)
    origin = weights and weights.constant and weights.constant.origin
    return FLOAT16 if origin and origin.inputs[0].dtype == "float16" else precision(node.op)


def layers_of(prediction: Prediction) -> list[Layer]:
    """Each starts with the operator that sets its time. A loop's repeats of a layer count as the one layer."""
    found = {k.node.name: (k.node, *(n for n in k.nodes if n is not k.node)) for k in prediction.kernels}
    return [layer for layer in found.values() if precision_of(layer[0]) == FLOAT32 and not is_conversion(layer[0])]


class Space:
    """Latency is the layers' sum plus conversions. Errors add as squares: each layer's own, and each int8 tensor's."""

    def __init__(self, predictor: Predictor, graph: Graph, layers: Sequence[Layer]) -> None:
        shape = len(layers), len(PRECISIONS)
        self.allowed = np.zeros(shape, bool)
        self.allowed[:, 0] = True
        self.extra_ms, self.extra_bytes = np.zeros(shape), np.zeros(shape)  # over float32
        owners = {node.name: index for index, layer in enumerate(layers) for node in layer}
        outside = len(layers)  # stands for the caller and for operators that stay as they are
        tensors = {value: tensor for value, tensor in graph.tensors() if tensor.dtype == "float32"}
        makers = {value: owners.get(node.name, outside) for node in graph.nodes for value in node.outputs}
        places = {NO_ID: outside, **{index: owners.get(node.name, outside) for index, node in enumerate(graph.nodes)}}
        readers = {value: {places[index] for index in indices} for value, indices in graph.readers().items()}
        crossing = [value for value in tensors if readers.get(value, set()) - {makers.get(value, outside)}]
        self._makers = np.array([makers.get(value, outside) for value in crossing], int)
        self._readers = np.zeros((outside + 1, len(crossing)), np.float32)
        for column, value in enumerate(crossing):
            self._readers[list(readers[value]), column] = 1
        self._quantize_ms, self._dequantize_ms = _conversions_ms(predictor, [tensors[value] for value in crossing])
        self._squares = np.zeros(self.allowed.size + len(crossing))

    def _tensor_states(self, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each tensor between layers: whether it is made as int8, read as int8, and read as float."""
        integer = np.pad(mixes == _INT8, ((0, 0), (0, 1))).astype(np.float32)
        return integer[:, self._makers] > 0, integer @ self._readers > 0, (1 - integer) @ self._readers > 0

    def extra(self, mixes: np.ndarray, goal: str) -> np.ndarray:
        """Each mix's milliseconds or bytes over those of float32."""
        rows = np.arange(mixes.shape[1])
        if goal == SIZE:
            return self.extra_bytes[rows, mixes].sum(1)
        made, read, read_float = self._tensor_states(mixes)
        conversions = (read & ~made) @ self._quantize_ms + (made & read_float) @ self._dequantize_ms
        return self.extra_ms[rows, mixes].sum(1) + conversions

    def _sources(self, mixes: np.ndarray) -> np.ndarray:
        """Which sources of error each mix has."""
        made, read, _ = self._tensor_states(mixes)
        own = (mixes[:, :, None] == np.arange(len(PRECISIONS))) & (mixes[:, :, None] > 0)
        return np.hstack([own.reshape(len(mixes), -1), made | read]).astype(np.float32)

    def error(self, mixes: np.ndarray) -> np.ndarray:
        return np.sqrt(self._sources(mixes) @ self._squares)

    def learn(self, mixes: np.ndarray, errors: np.ndarray) -> None:
        """Fits each source's share to the measured errors, in relative terms, by multiplicative updates."""
        sources, squares = self._sources(mixes).astype(float), np.square(errors) + 1e-18
        # The search is among mixes of many layers, so those count for more than the single layers.
        weights = np.sqrt(np.maximum((mixes > 0).sum(1), 1))
        even = squares / np.maximum(sources.sum(1), 1)
        shares = np.where(sources > 0, even[:, None], even.max()).min(0)
        for _ in range(_FIT_STEPS):
            fitted = sources @ shares + 1e-18
            shares *= np.sqrt(
                ((weights * squares / fitted**2) @ sources + 1e-30) / ((weights / fitted) @ sources + 1e-30)
            )
        self._squares = shares


def _conversions_ms(predictor: Predictor, tensors: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    graphs = []
    for tensor in tensors:
        integer = tensor._replace(dtype="int8", quantization=Quantization(1.0))
        for kind, source, result in (("QUANTIZE", tensor, integer), ("DEQUANTIZE", integer, tensor)):
            graphs.append(graph_of(Node(Operation(kind, (source,), (result,), {}), (0,), (1,))))
    times = np.array([each.latency_ms for each in predictor.predict_many(graphs, partial=True)])
    times = np.maximum(times - predictor.context.invoke_ms, 0)
    return times[0::2], times[1::2]
