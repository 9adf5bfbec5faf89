"""Makes one operation of a user's model into a model of its own, with none of the user's weights in it."""

from __future__ import annotations

import numpy as np

from host.catalog import entries
from predictor.graph import ITEM_BYTES, NO_ID, Constant, Graph, Node, Operation, Tensor, graph_of
from predictor.operators import row_of
from predictor.variants import MOST_INDICES

_INDEX_TYPES = ("int32", "int64")
# These take a few floats that set the size of their output.
_SCALED = ("Resize", "Upsample")
# Some runtimes have kernels for weights of which at least this share is zero.
_SPARSE_SHARE = 0.5


def alone(op: Operation) -> Graph:
    operands = tuple(tensor and _made_up(tensor, op, index) for index, tensor in enumerate(op.inputs))
    fed = (tensor is not None and tensor.constant is None and not tensor.is_state for tensor in operands)
    inputs = tuple(index if is_fed else NO_ID for index, is_fed in enumerate(fed))
    return graph_of(Node(op.replace(inputs=operands), inputs, tuple(range(len(inputs), len(inputs) + len(op.outputs)))))


def can_run_alone(op: Operation) -> bool:
    """Views, variables and loops only have a cost among other operators, which is how the general sweep times them."""
    entry = entries().get(op.type)
    return op.type != "WHILE" and (entry is None or entry.without is None)


def _made_up(tensor: Tensor, op: Operation, index: int) -> Tensor:
    """Only what describes the operation is kept: its shapes, its axes, and single numbers such as an exponent."""
    if tensor.constant is None:
        return tensor
    is_weight = index in (*row_of(op).weights, row_of(op).bias)
    is_index = tensor.dtype in _INDEX_TYPES and not tensor.quantization
    describes = tensor.size <= 1 or (tensor.size <= MOST_INDICES and (is_index or op.type in _SCALED))
    if describes and not is_weight and tensor.constant.origin is None:
        return tensor
    return _with_other_values(tensor, signed=is_weight)


def _with_other_values(tensor: Tensor, signed: bool) -> Tensor:
    values = tensor.constant
    assert values is not None
    if values.origin is not None:  # the runtime works it out from what the file stores
        stored, *rest = values.origin.inputs
        origin = values.origin.replace(inputs=(_with_other_values(stored, signed), *rest))
        return tensor._replace(constant=Constant(origin=origin))
    if values.data is None:
        return tensor
    low, high = _value_range(tensor, signed)
    if values.sparsity is not None:  # the pattern is stored apart from the values
        kept = np.ones(memoryview(values.data).nbytes // ITEM_BYTES.get(tensor.dtype, 1), bool)
    elif tensor.dtype in ITEM_BYTES and tensor.dtype != "bfloat16" and _is_mostly_zero(tensor, signed):
        kept = tensor.values.ravel() != 0
    else:
        return tensor._replace(constant=Constant(low=low, high=high))
    dtype = tensor.dtype if tensor.dtype in ITEM_BYTES else "uint8"
    others = (np.random.default_rng(0).uniform(high / 2, high, len(kept)) * kept).astype(dtype)
    return tensor._replace(constant=Constant(others.tobytes(), sparsity=values.sparsity))


def _is_mostly_zero(tensor: Tensor, is_weight: bool) -> bool:
    is_filter = is_weight and len(tensor.shape) > 1
    return is_filter and int(np.count_nonzero(tensor.values)) < (1 - _SPARSE_SHARE) * tensor.size


def _value_range(tensor: Tensor, signed: bool) -> tuple[float, float]:
    """Operands other than weights stay above zero, since they may be divisors or scales."""
    if "float" in tensor.dtype:
        return (-0.1, 0.1) if signed else (0.5, 1.0)
    if tensor.dtype == "bool":
        return 0, 1
    if tensor.dtype in _INDEX_TYPES and not tensor.quantization and tensor.is_known and not signed:
        return 0, max(int(tensor.values.max()), 0)  # indices, which must stay within what they index
    return (-100, 100) if signed and not tensor.dtype.startswith("u") else (1, 100)
