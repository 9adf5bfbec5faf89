"""ONNX's quantisation: conversions around float operators, which a runtime merges into integer kernels."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional

from ..building import Value, fixed
from ..graph import NO_ID, PAIRED, SIGNED, Graph, Node, Operation, Shape, Tensor, graph_of
from ..operators import OPERATORS, row_of
from ..precision import ACTIVATION_SCALES, convert
from ..variants import as_variant, differences, quantized_source, stored_weights, without_variant
from .draft import Draft, holds, rewrite

# Between a DEQUANTIZE and a QUANTIZE, these run as one integer kernel. Any other runs in float, as written.
_INTEGER_KERNELS = frozenset(
    {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "MUL", "LOGISTIC", "LEAKY_RELU"),
        *("SOFTMAX", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "GATHER"),
        *("RESHAPE", "TRANSPOSE", "SPLIT_V", "STRIDED_SLICE"),
    }
)
# So do these, but they are merged only for a predictor whose sweep timed them that way.
_NEWER_KERNELS = frozenset({"SLICE", "SELECT_V2", "Softmax"})
INTEGER_KERNELS = _INTEGER_KERNELS | _NEWER_KERNELS
# What the reader puts around a kernel, or a runtime merges into it.
_AROUND = ("REORDER", "RESHAPE", "TRANSPOSE", "RELU", "RELU6")
_LONGEST_GROUP = 6
# The option of what the file spells as one QLinear operator.
QOPERATOR = "QOperator"


def quantized(shape: Shape, dtype: str) -> Tensor:
    """An activation that the file has as int8 or uint8. Its scale does not change the time."""
    return Tensor(shape, "int8", None, ACTIVATION_SCALES["int8"]._replace(form=SIGNED if dtype == "int8" else ""))


def merge_qdq(graph: Graph) -> Graph:
    """Turns DEQUANTIZE, an operator and QUANTIZE into the integer kernel that they stand for."""
    if holds(graph, "QUANTIZE"):
        graph = _merged(_with_pairs_marked(graph), _INTEGER_KERNELS)
    has_stored_weights = any(quantized_source(tensor) for node in graph.nodes for tensor in node.op.inputs)
    return rewrite(graph, _with_stored_weights) if has_stored_weights else graph


def merge_newer_kernels(graph: Graph) -> Graph:
    """Finishes what `merge_qdq` began, in a graph that came from an ONNX file."""
    has_any = graph.form == "planes" and holds(graph, "QUANTIZE") and holds(graph, *_NEWER_KERNELS)
    return _merged(graph, _NEWER_KERNELS) if has_any else graph


def _merged(graph: Graph, kernels: frozenset[str]) -> Graph:
    done: dict[Operation, list[Value]] = {}

    def step(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
        if op.type != "QUANTIZE" or op.outputs[0].dtype != "int8":
            return None
        group = _Group(kernels, done, form_of(op.outputs[0]), QOPERATOR in op.options)
        found = _integer(draft, operands[0], group, 0, True)
        return [found] if found else None

    return rewrite(graph, step)


def form_of(tensor: Optional[Tensor]) -> str:
    return tensor.quantization.form if tensor and tensor.quantization else ""


def in_form(tensor: Any, form: str) -> Any:
    is_8_bit = tensor is not None and tensor.dtype == "int8" and tensor.quantization is not None
    return tensor._replace(quantization=tensor.quantization._replace(form=form)) if is_8_bit else tensor


def _with_pairs_marked(graph: Graph) -> Graph:
    readers = graph.readers()
    signed = {
        node.outputs[0]
        for node in graph.nodes
        if node.op.type == "QUANTIZE" and QOPERATOR not in node.op.options and form_of(node.op.outputs[0]) == SIGNED
    }
    widening = (node for node in graph.nodes if node.op.type == "DEQUANTIZE" and QOPERATOR not in node.op.options)
    read_once = {value for value, indices in readers.items() if len(indices) == 1}
    paired = signed.intersection(node.inputs[0] for node in widening if read_once >= {*node.inputs, *node.outputs})

    def marked(node: Node) -> Node:
        if paired.isdisjoint((*node.inputs, *node.outputs)):
            return node
        inputs, outputs = (tuple(in_form(t, PAIRED) for t in side) for side in (node.op.inputs, node.op.outputs))
        return node._replace(op=node.op.replace(inputs=inputs, outputs=outputs))

    return graph._replace(nodes=tuple(map(marked, graph.nodes)))


class _Group(NamedTuple):
    """What lies between one QUANTIZE and the DEQUANTIZEs before it."""

    kernels: frozenset[str]  # the operators that it may hold
    done: dict[Operation, list[Value]]  # the operations of any group that have been placed already
    form: str  # of its result
    is_qoperator: bool


def _integer(draft: Draft, value: Value, group: _Group, depth: int, may_compute: bool) -> Optional[Value]:
    """`value` as an integer tensor, if at most one kernel lies between it and DEQUANTIZEs."""
    source = draft.source(value)
    if not source or depth > _LONGEST_GROUP:
        return None
    op, operands = source
    if op.type == "DEQUANTIZE":
        return Value(operands[0].id, op.inputs[0]) if op.inputs[0].dtype == "int8" else None
    computes = op.type not in _AROUND
    if value.tensor.dtype != "float32" or (computes and not (may_compute and op.type in group.kernels)):
        return None
    stored = [quantized_source(tensor) for tensor in op.inputs]
    if any(each and each.dtype not in ("int8", "uint8", "int32") for each in stored):
        return None
    if op not in group.done:
        inner: list[Any] = list(operands)
        for index, each in enumerate(operands):
            if each and each.id != NO_ID and each.tensor.dtype == "float32":
                inner[index] = _integer(draft, each, group, depth + 1, may_compute and not computes)
        if any(given and not found for given, found in zip(operands, inner)):
            return None
        ids = tuple(index if each and not each.tensor.constant else NO_ID for index, each in enumerate(operands))
        results = tuple(range(len(ids), len(ids) + len(op.outputs)))
        merged = _without_stored_weights(op).replace(native=op.native or {})
        kernel = convert(graph_of(Node(merged, ids, results)), "int8").nodes[-1].op
        forms = [_operand_form(op, index, each, stored[index]) for index, each in enumerate(inner)]
        # What comes before the kernel passes on the form that reaches it.
        result_form = group.form if may_compute else forms[0]
        kernel = kernel.replace(
            inputs=tuple(map(_with_scales_of, map(in_form, kernel.inputs, forms), stored)),
            outputs=tuple(in_form(tensor, result_form) for tensor in kernel.outputs),
            options={**kernel.options, QOPERATOR: True} if group.is_qoperator and computes else kernel.options,
        )
        placed = [t and (fixed(t) if t.constant else Value(each.id, t)) for each, t in zip(inner, kernel.inputs)]
        draft.name = draft.node_of(value).name
        group.done[op] = draft.append(kernel, placed)
    return group.done[op][draft.node_of(value).outputs.index(value.id)]


def _without_stored_weights(op: Operation) -> Operation:
    """An integer kernel reads its constants as they are stored, so they make no variant of it."""
    stored = set(stored_weights(op, row_of(op).weights))
    return as_variant(without_variant(op), (each for each in differences(op) if each not in stored))


def _with_scales_of(tensor: Any, stored: Optional[Tensor]) -> Any:
    """Weights have a scale for each channel only if the file gives them one."""
    if stored is None or stored.quantization is None or tensor.quantization is None:
        return tensor
    return tensor._replace(quantization=tensor.quantization._replace(axis=stored.quantization.axis))


def _operand_form(op: Operation, index: int, value: Optional[Value], stored: Optional[Tensor]) -> str:
    """A constant that is not a layer's weights is stored as an activation is."""
    if stored is None:
        return form_of(value and value.tensor)
    return form_of(stored) if index in OPERATORS[op.type].weights else SIGNED if stored.dtype == "int8" else ""


def _with_stored_weights(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """For what is left in float. A product of two quantised operands is an integer kernel even with a float result."""
    found = list(stored_weights(op, row_of(op).weights))
    if not found:
        return None
    if op.type == "FULLY_CONNECTED" and (source := draft.source(operands[0], "DEQUANTIZE")):
        group = _Group(_INTEGER_KERNELS, {}, form_of(source[0].inputs[0]), QOPERATOR in source[0].options)
        if product := _integer(draft, draft.append(op, operands)[0], group, 0, True):
            return [draft.apply("DEQUANTIZE", product, dtype="float32")]
    return draft.append(as_variant(op, found), operands)
