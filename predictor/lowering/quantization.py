"""ONNX's quantisation: conversions around float operators, which a runtime merges into integer kernels."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Optional

from ..building import Value, fixed
from ..graph import ASYMMETRIC, NO_ID, PAIRED, SIGNED, UNSIGNED, Graph, Node, Operation, Shape, Tensor, graph_of
from ..operators import OPERATORS, row_of
from ..precision import ACTIVATION_SCALES, convert
from ..variants import ATTRIBUTES, as_variant, differences, quantized_source, stored_weights
from .draft import Draft, holds, rewrite
from .onnx_runtimes import OnnxRuntime

# Between a DEQUANTIZE and a QUANTIZE, these run as one integer kernel. Any other runs in float, as written.
INTEGER_KERNELS = frozenset(
    {
        *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "MUL", "LOGISTIC", "LEAKY_RELU"),
        *("SOFTMAX", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "GATHER"),
        *("RESHAPE", "TRANSPOSE", "SPLIT_V", "STRIDED_SLICE"),
    }
)
# What the reader puts around a kernel, or a runtime merges into it.
_AROUND = ("REORDER", "RESHAPE", "TRANSPOSE", "RELU", "RELU6")
_LONGEST_GROUP = 6
# The option of what the file spells as one QLinear operator, and the variant of that where it matters.
QOPERATOR = "QOperator"
_SIGNED_INPUT, _SIGNED_OUTPUT = "signed input", "signed output"
_RESCALING = ("AVERAGE_POOL_2D", "CONCATENATION")  # they keep the scale in TFLite, but compute in ONNX


def quantized(shape: Shape, dtype: str) -> Tensor:
    """An activation that the file has as int8 or uint8. Its scale does not change the time."""
    return Tensor(shape, "int8", None, ACTIVATION_SCALES["int8"]._replace(form=SIGNED if dtype == "int8" else ""))


def merge_qdq(graph: Graph) -> Graph:
    """Turns DEQUANTIZE, an operator and QUANTIZE into the integer kernel that they stand for."""
    done: dict[Operation, list[Value]] = {}

    def step(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
        if op.type != "QUANTIZE" or op.outputs[0].dtype != "int8":
            return None
        found = _integer(draft, operands[0], _Group(done, _form(op.outputs[0]), QOPERATOR in op.options), 0, True)
        return [found] if found else None

    if holds(graph, "QUANTIZE"):
        graph = rewrite(_with_pairs_marked(graph), step)
    has_stored_weights = any(quantized_source(tensor) for node in graph.nodes for tensor in node.op.inputs)
    return rewrite(graph, _with_stored_weights) if has_stored_weights else graph


def _form(tensor: Optional[Tensor]) -> str:
    return tensor.quantization.form if tensor and tensor.quantization else ""


def _in_form(tensor: Any, form: str) -> Any:
    is_8_bit = tensor is not None and tensor.dtype == "int8" and tensor.quantization is not None
    return tensor._replace(quantization=tensor.quantization._replace(form=form)) if is_8_bit else tensor


def _with_pairs_marked(graph: Graph) -> Graph:
    readers = graph.readers()
    signed = {
        node.outputs[0]
        for node in graph.nodes
        if node.op.type == "QUANTIZE" and QOPERATOR not in node.op.options and _form(node.op.outputs[0]) == SIGNED
    }
    widening = (node for node in graph.nodes if node.op.type == "DEQUANTIZE" and QOPERATOR not in node.op.options)
    read_once = {value for value, indices in readers.items() if len(indices) == 1}
    paired = signed.intersection(node.inputs[0] for node in widening if read_once >= {*node.inputs, *node.outputs})

    def marked(node: Node) -> Node:
        if paired.isdisjoint((*node.inputs, *node.outputs)):
            return node
        inputs, outputs = (tuple(_in_form(t, PAIRED) for t in side) for side in (node.op.inputs, node.op.outputs))
        return node._replace(op=node.op.replace(inputs=inputs, outputs=outputs))

    return graph._replace(nodes=tuple(map(marked, graph.nodes)))


class _Group(NamedTuple):
    """What lies between one QUANTIZE and the DEQUANTIZEs before it."""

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
    if value.tensor.dtype != "float32" or (computes and not (may_compute and op.type in INTEGER_KERNELS)):
        return None
    stored = [quantized_source(tensor) for tensor in op.inputs]
    if any(each and each.dtype not in ("int8", "uint8", "int32") for each in stored):
        return None
    if op not in group.done:
        inner: list[Any] = list(operands)
        for index, each in enumerate(operands):
            if each and not each.tensor.constant:
                inner[index] = _integer(draft, each, group, depth + 1, may_compute and not computes)
        if any(given and not found for given, found in zip(operands, inner)):
            return None
        ids = tuple(index if each and not each.tensor.constant else NO_ID for index, each in enumerate(operands))
        results = tuple(range(len(ids), len(ids) + len(op.outputs)))
        kernel = convert(graph_of(Node(op.replace(native={}), ids, results)), "int8").nodes[-1].op
        forms = [_operand_form(op, index, each, stored[index]) for index, each in enumerate(inner)]
        # What comes before the kernel passes on the form that reaches it.
        result_form = group.form if may_compute else forms[0]
        kernel = kernel.replace(
            inputs=tuple(map(_in_form, kernel.inputs, forms)),
            outputs=tuple(_in_form(tensor, result_form) for tensor in kernel.outputs),
            options={**kernel.options, QOPERATOR: True} if group.is_qoperator and computes else kernel.options,
        )
        placed = [t and (fixed(t) if t.constant else Value(each.id, t)) for each, t in zip(inner, kernel.inputs)]
        draft.name = draft.node_of(value).name
        group.done[op] = draft.append(kernel, placed)
    return group.done[op][draft.node_of(value).outputs.index(value.id)]


def _operand_form(op: Operation, index: int, value: Optional[Value], stored: Optional[Tensor]) -> str:
    """A constant that is not a layer's weights is stored as an activation is."""
    if stored is None:
        return _form(value and value.tensor)
    return _form(stored) if index in OPERATORS[op.type].weights else SIGNED if stored.dtype == "int8" else ""


def _with_stored_weights(draft: Draft, op: Operation, operands: list[Any]) -> Optional[list[Value]]:
    """For what is left in float. A product of two quantised operands is an integer kernel even with a float result."""
    found = list(stored_weights(op, row_of(op).weights))
    if not found:
        return None
    if op.type == "FULLY_CONNECTED" and (source := draft.source(operands[0], "DEQUANTIZE")):
        operands = [Value(source[1][0].id, source[0].inputs[0]), *operands[1:]]
        op, found = op.replace(inputs=(operands[0].tensor, *op.inputs[1:])), [*found, "float output"]
    return draft.append(as_variant(op, found), operands)


def with_forms_as_variants(graph: Graph, runtime: OnnxRuntime) -> Graph:
    """The graph as this runtime takes it, with each kernel in an unswept form of 8 bits as a variant."""
    if not any(_form(tensor) for node in graph.nodes for tensor in (*node.op.inputs, *node.op.outputs)):
        return graph
    pair_form = "" if runtime.prefers_unsigned else SIGNED

    def settled(tensor: Any, op: Operation) -> Any:
        if runtime.chooses_sign and QOPERATOR not in op.options and _form(tensor) in (PAIRED, SIGNED):
            return _in_form(tensor, "")
        return _in_form(tensor, pair_form) if _form(tensor) == PAIRED else tensor

    def variant(op: Operation) -> Operation:
        inputs, outputs = (tuple(settled(tensor, op) for tensor in side) for side in (op.inputs, op.outputs))
        op = op.replace(inputs=inputs, outputs=outputs)
        found = list(_unswept_forms(op))
        return as_variant(op, [*found, QOPERATOR] if found and QOPERATOR in op.options else found)

    return graph._replace(nodes=tuple(node._replace(op=variant(node.op)) for node in graph.nodes))


def _unswept_forms(op: Operation) -> Iterator[str]:
    if op.type in ("QUANTIZE", "DEQUANTIZE", "REORDER") or ATTRIBUTES in op.options:
        return
    arriving, leaving = ({_form(t) for t in side if t and t.dtype == "int8"} for side in (op.inputs, op.outputs))
    only_moves = row_of(op).keeps_scale and op.type not in _RESCALING
    if not (only_moves and arriving == leaving):
        yield from (name for name, forms in ((_SIGNED_INPUT, arriving), (_SIGNED_OUTPUT, leaving)) if SIGNED in forms)
    yield from (f"{form} weights" for form in (UNSIGNED, ASYMMETRIC) if form in arriving)


def stays_in_float(op: Operation, runtime: OnnxRuntime) -> bool:
    """Whether the runtime runs an integer kernel as the file spells it, in float and on plain planes."""
    found = differences(op)
    is_signed = _SIGNED_INPUT in found or _SIGNED_OUTPUT in found
    return is_signed and QOPERATOR not in found and runtime.prefers_unsigned
