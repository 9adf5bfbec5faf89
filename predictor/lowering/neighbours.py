"""Marks the kernels whose time depends on which kernel ran just before them."""

from __future__ import annotations

from ..graph import Graph, Node, Operation
from ..operators import label, precision
from ..operators.windows import AFTER_PRODUCT

# These do no arithmetic of their own, so the kernel before them still counts.
_PASSED_OVER = ("PAD", "RESHAPE", "RELU", "RELU6")


def with_neighbours_marked(graph: Graph) -> Graph:
    """A dynamic-range depthwise layer runs outside XNNPACK.

    On x86 it takes three times as long straight after XNNPACK's dynamic-range 1x1 convolution as it does alone. A sweep
    times it both ways, so other processors get their own figures.
    """
    nodes = graph.nodes
    depthwise = [index for index, node in enumerate(nodes) if node.op.type == "DEPTHWISE_CONV_2D"]
    # A label is worked out once for an operation that many graphs share.
    dynamic = (index for index in depthwise if label(nodes[index].op) == "DEPTHWISE_CONV_2D/dynamic")
    marked = {index for index in dynamic if _is_after_product(graph, index)}
    if not marked:
        return graph
    return graph._replace(nodes=tuple(_marked(node) if index in marked else node for index, node in enumerate(nodes)))


def _is_after_product(graph: Graph, index: int) -> bool:
    earlier = (graph.nodes[position].op for position in reversed(range(index)))
    previous = next((op for op in earlier if op.type not in _PASSED_OVER), None)
    return previous is not None and _is_dynamic_product(previous)


def _is_dynamic_product(op: Operation) -> bool:
    return op.type == "CONV_2D" and precision(op) == "dynamic" and op.inputs[1].shape[1:3] == (1, 1)


def _marked(node: Node) -> Node:
    return node._replace(op=node.op.replace(options={**node.op.options, AFTER_PRODUCT: True}))
