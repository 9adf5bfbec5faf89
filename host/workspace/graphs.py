"""Graphs as the workspace stores them: msgpack, with every operand that sets a shape but no weights."""

from __future__ import annotations

from typing import Any

import msgpack

from predictor.graph import Constant, Graph, Node, Operation, Port, Quantization, Tensor

_LARGEST_KEPT_BYTES = 512
_SUBGRAPH = 1  # msgpack extension type


def pack_graphs(graphs: tuple[Graph, ...]) -> bytes:
    return msgpack.packb([_graph(graph) for graph in graphs])


def _graph(graph: Graph) -> tuple:
    nodes = [
        (op.type, [*map(_tensor, op.inputs)], [*map(_tensor, op.outputs)], _options(op), inputs, outputs)
        for op, inputs, outputs, _ in graph.nodes
    ]
    ports = [(port.name, port.id, _tensor(port.tensor)) for port in graph.inputs]
    return nodes, ports, graph.outputs, graph.form


def _options(op: Operation) -> dict[str, Any]:
    return {
        name: msgpack.ExtType(_SUBGRAPH, pack_graphs((value,))) if isinstance(value, Graph) else value
        for name, value in op.options.items()
    }


def _tensor(tensor: Tensor | None) -> tuple | None:
    if tensor is None:
        return None
    values: Any = tensor.constant
    if values is not None:
        kept = tensor.is_known and tensor.dtype in ("int32", "int64") and tensor.nbytes <= _LARGEST_KEPT_BYTES
        values = bytes(values.data) if kept else (values.low, values.high, values.sparsity is not None)
    return tensor.shape, tensor.dtype, values, tensor.quantization, tensor.is_state


def unpack_graphs(packed: bytes) -> tuple[Graph, ...]:
    """Good for fitting and exporting. They cannot be run again, since weights and native options are gone."""
    graphs = msgpack.unpackb(packed, use_list=False, ext_hook=lambda _, inner: unpack_graphs(inner)[0])
    return tuple(
        Graph(
            tuple(
                Node(Operation(type, tuple(map(_read, operands)), tuple(map(_read, results)), options), inputs, outputs)
                for type, operands, results, options, inputs, outputs in nodes
            ),
            tuple(Port(name, value, _read(tensor)) for name, value, tensor in ports),
            graph_outputs,
            form=form[0] if form else "pixels",  # version 1 has no form
        )
        for nodes, ports, graph_outputs, *form in graphs
    )


def _read(stored: tuple | None) -> Any:
    if stored is None:
        return None
    shape, dtype, values, quantization, is_state = stored
    if isinstance(values, bytes):
        values = Constant(values)
    elif values is not None:
        values = Constant(None, values[0], values[1], None, values[2] or None)
    return Tensor(shape, dtype, values, quantization and Quantization(*quantization), is_state)
