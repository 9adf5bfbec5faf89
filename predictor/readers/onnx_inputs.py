"""Settles the shapes of an ONNX model's inputs, from those that the user gave and their dimensions' names."""

from __future__ import annotations

import re
import shlex
from typing import Mapping, Optional, Sequence

from ..errors import ModelError
from ..graph import UNKNOWN, Port, Shape, Tensor, format_shape
from ..resolve import fed_inputs, unknown_dimensions
from . import onnx_proto as proto
from .protobuf import Message

Given = Mapping[str, Sequence[int]]
_NAME = re.compile(r"[A-Za-z_][\w.]*")


def _inputs(graph: Message) -> dict[str, Message]:
    """Without the weights, which early files list as inputs too."""
    weights = {each.text(proto.TENSOR_NAME) for each in graph.messages(proto.GRAPH_INITIALIZER)}
    return {info.text(1): info for info in graph.messages(proto.GRAPH_INPUT) if info.text(1) not in weights}


def _terms(dimension: str) -> list[str]:
    """Exporters name a mask's length as a sum, such as `past_sequence_length + 1`. Empty for what is no name."""
    terms = [term.strip() for term in dimension.split("+")]
    return terms if all(_NAME.fullmatch(term) or term.isdecimal() for term in terms) else []


def _size_of(dimension: str, sizes: Mapping[str, int]) -> int:
    parts = [int(term[:12]) if term.isdecimal() else sizes.get(term, UNKNOWN) for term in _terms(dimension)]
    if not parts:
        return UNKNOWN
    return sizes.get(dimension, UNKNOWN) if UNKNOWN in parts else sum(parts)


def by_input(graph: Message, given: Given) -> dict[str, Shape]:
    """The shapes with each named dimension carried into every input that has it. Raises if a name has no size."""
    inputs = _inputs(graph)
    declared = {name: tensor.shape for name, info in inputs.items() if (tensor := proto.declared(info))}
    names = {name: proto.dimension_names(inputs[name]) for name in declared}
    terms = {term for listed in names.values() for each in listed for term in _terms(each)}
    shapes = {name: tuple(shape) for name, shape in given.items() if name in inputs or name not in terms}
    if len(inputs) == 1 and "" in shapes:
        shapes[next(iter(inputs))] = shapes.pop("")
    if not shapes.keys() <= inputs.keys():
        return shapes  # for the caller to refuse, with a list of the inputs

    sizes = _implied_sizes(names, shapes)
    sizes.update((name, _one_size(name, given[name])) for name in given if name in terms and name not in inputs)
    unnamed: dict[str, Shape] = {}
    missing: list[str] = []
    for name in [name for name in declared if name not in shapes and UNKNOWN in declared[name]]:
        shape = _settled(declared[name], names[name], sizes)
        lacking = [_terms(each) for size, each in zip(shape, names[name]) if size == UNKNOWN]
        missing += [term for listed in lacking for term in listed if _size_of(term, sizes) == UNKNOWN]
        (shapes if all(lacking) else unnamed)[name] = shape
    if missing:
        raise unknown_dimensions(unnamed, list(dict.fromkeys(missing)))
    return shapes


def _implied_sizes(names: Mapping[str, Sequence[str]], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """A name that only ever stands first is a batch, of 1. An input's whole shape settles the names in it."""
    later = {each for listed in names.values() for each in listed[1:]}
    sizes = {listed[0]: 1 for listed in names.values() if listed and listed[0] not in later}
    for name, shape in shapes.items():
        sizes.update((each, size) for each, size in zip(names.get(name, ()), shape) if _terms(each))
    return sizes


def _settled(declared: Shape, names: Sequence[str], sizes: Mapping[str, int]) -> Shape:
    shape = [_size_of(name, sizes) if size == UNKNOWN else size for size, name in zip(declared, names)]
    is_unnamed_batch = declared[0] == UNKNOWN and not _terms(names[0])
    return (1, *shape[1:]) if is_unnamed_batch else tuple(shape)


def _one_size(name: str, given: Sequence[int]) -> int:
    if len(given) != 1:
        example = shlex.quote(f"{name}=128")
        raise ModelError(f"{name} is one dimension, not {format_shape(tuple(given))}\n  Give it so: --shape {example}")
    return given[0]


def fed_ports(graph: Message, given: Given) -> dict[str, Tensor]:
    """Each input by name. One whose value was given is a constant."""
    shapes, ports = by_input(graph, given), []
    for name, info in _inputs(graph).items():
        tensor: Optional[Tensor] = proto.declared(info)
        if tensor is None:
            raise ModelError(f"input {name} is not a tensor of a known rank\n  Export it with shapes.", True)
        ports.append(Port(name, 0, tensor))
    return {port.name: tensor for port, tensor in fed_inputs(ports, shapes)}


def values_with_named_shapes(graph: Message) -> Optional[set[str]]:
    """Those whose every dimension the exporter has given a size or a name. None if the inputs leave nothing open."""
    if not any(any(proto.dimension_names(info)) for info in graph.messages(proto.GRAPH_INPUT)):
        return None
    annotated = ((info.text(1), proto.dimension_names(info)) for info in graph.messages(proto.GRAPH_VALUE_INFO))
    # Shape inference makes up names such as unk__12 for what it cannot work out.
    return {value for value, names in annotated if names and not any(name.startswith("unk__") for name in names)}
