"""Reads a .tflite file into a graph. Weights stay in the file's buffer."""

from __future__ import annotations

import struct
from contextlib import contextmanager
from typing import Any, Iterator, Optional

import tflite
from flatbuffers import flexbuffers
from flatbuffers.number_types import Int32Flags

from ..errors import ModelError
from ..graph import NO_ID, UNKNOWN_FORM, Constant, Graph, Node, Operation, Port, Quantization, Tensor
from ..resolve import MAX_RANK, MAX_STEPS, MISFITS, replanned, resolve, with_computed_shapes
from .request import Request
from .tflite_options import (
    BLOCK_SIZE_FIELD,
    BLOCKWISE,
    DTYPES,
    LATER_TABLE_NAMES,
    NAMED,
    OPERATOR_NAMES,
    PAIRED,
    REDUCED_PRECISION,
    SUBGRAPHS,
    TABLE_NAMES,
    fields,
)
from .tflite_variants import with_variants

_BUILTIN_CODE_SLOT = 10  # of the fourth field of an operator code
_MOST_METADATA = 1000


def read(data: Any, request: Request) -> Graph:
    shapes, signature, _ = request
    graph, aliases = read_unresolved(data, signature)
    names = {aliases[port.id]: port.name for port in graph.inputs if port.id in aliases}
    resolved = resolve(graph, {names.get(name, name): shape for name, shape in (shapes or {}).items()})
    resolved = with_variants(resolved, _asks_for_float16(data))
    return with_computed_shapes(resolved) if replanned(graph) else resolved


def read_unresolved(data: Any, signature: Optional[str]) -> tuple[Graph, dict[int, str]]:
    """The entry point as the file has it, and the names that the signature gives its inputs, by their IDs."""
    with _refusing_damage():
        file = _File(data)
        index, aliases = file.entry_point(signature)
        return file.subgraph(index), aliases


def _asks_for_float16(data: Any) -> bool:
    """XNNPACK computes in float16, where the processor can, only if the model allows it for its sums too."""
    with _refusing_damage():
        model = tflite.Model.GetRootAs(data, 0)
        for entry in map(model.Metadata, range(min(model.MetadataLength(), _MOST_METADATA))):
            if entry.Name() == REDUCED_PRECISION:
                allowed = bytes(_ints(model.Buffers(entry.Buffer()).DataAsNumpy())[:64])
                return allowed.startswith(b"fp16") and b"accfp16" in allowed
    return False


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (struct.error, RecursionError, *MISFITS) as error:
        raise ModelError("it is a damaged or incomplete .tflite file\n  Copy or export it again.") from error


def _ints(vector: Any) -> tuple[int, ...]:
    """The schema package gives 0 for a vector that is absent."""
    return () if isinstance(vector, int) else tuple(vector.tolist())


def _text(raw: Optional[bytes]) -> str:
    return (raw or b"")[:500].decode(errors="replace")


class _File:
    def __init__(self, data: Any) -> None:
        self.data = memoryview(data)
        self.model = tflite.Model.GetRootAs(data, 0)
        self.graphs: dict[int, Graph] = {}
        self.codes: dict[int, tuple[str, dict[str, Any]]] = {}
        self.buffer_count = self.model.BuffersLength()
        self.operands_left = 8 * MAX_STEPS

    def entry_point(self, signature: Optional[str]) -> tuple[int, dict[int, str]]:
        """The subgraph to run, by default the first as in the runtime, and the signature's names for its inputs."""
        definitions = [self.model.SignatureDefs(i) for i in range(self.model.SignatureDefsLength())]
        for entry in definitions:
            if entry.SubgraphIndex() == 0 if signature is None else _text(entry.SignatureKey()) == signature:
                inputs = (entry.Inputs(i) for i in range(entry.InputsLength()))
                return entry.SubgraphIndex(), {port.TensorIndex(): _text(port.Name()) for port in inputs}
        if signature is not None:
            known = ", ".join(_text(entry.SignatureKey()) for entry in definitions) or "none"
            raise ModelError(f"it has no signature named {signature}\n  Its signatures are: {known}")
        return 0, {}

    def subgraph(self, index: int) -> Graph:
        if index not in self.graphs:
            self.graphs[index] = self._subgraph(self.model.Subgraphs(_within(index, self.model.SubgraphsLength())))
        return self.graphs[index]

    def _subgraph(self, source: Any) -> Graph:
        count = source.TensorsLength()
        if max(count, source.OperatorsLength()) > min(3 * MAX_STEPS, len(self.data)):
            raise ValueError("more tensors or operators than the file can hold")
        tables = [source.Tensors(i) for i in range(count)]
        tensors = [self._tensor(table) for table in tables]
        fed = [_within(i, count) for i in _ints(source.InputsAsNumpy())]
        computed = set(fed)
        nodes = []
        for position in range(source.OperatorsLength()):
            operator = source.Operators(position)
            inputs, outputs = _ints(operator.InputsAsNumpy()), _ints(operator.OutputsAsNumpy())
            self.operands_left -= 1 + len(inputs) + len(outputs)
            if self.operands_left < 0:
                raise ModelError(f"it has more operators than the limit of {MAX_STEPS:,}")
            name, native = self._code(operator.OpcodeIndex())
            options, more = self._options(operator, name, tensors)
            operands = tuple(None if i == -1 else tensors[_within(i, count)] for i in inputs)
            results = tuple(tensors[_within(i, count)]._replace(constant=None) for i in outputs)
            op = Operation(name, operands, results, options, {**native, **more})
            ids = tuple(i if i in computed else NO_ID for i in inputs)
            nodes.append(Node(op, ids, outputs, _text(tables[outputs[0]].Name()) if outputs else ""))
            computed.update(outputs)
        ports = tuple(Port(_text(tables[i].Name()), i, tensors[i]._replace(constant=None)) for i in fed)
        return Graph(tuple(nodes), ports, _ints(source.OutputsAsNumpy()))

    def _code(self, index: int) -> tuple[str, dict[str, Any]]:
        if index not in self.codes:
            code = self.model.OperatorCodes(_within(index, self.model.OperatorCodesLength()))
            # Not `BuiltinCode()`: below 127 it gives the deprecated field, which ai-edge-quantizer leaves at 0.
            number = max(code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags), code.DeprecatedBuiltinCode())
            builtin = OPERATOR_NAMES.get(number, f"BUILTIN_{number}")
            name = _text(code.CustomCode()) if builtin == "CUSTOM" else builtin
            self.codes[index] = name, {"code": number, "version": code.Version()}
        return self.codes[index]

    def _tensor(self, table: Any) -> Tensor:
        values = self._constant(table)
        shape = _ints(table.ShapeAsNumpy())
        if values is None:
            shape = _ints(table.ShapeSignatureAsNumpy()) or shape
        if len(shape) > MAX_RANK:
            raise ValueError("a tensor's rank is past the limit")
        quantization, scales = None, table.Quantization()
        channels = 0 if scales is None else scales.ScaleLength()
        if channels:
            zero_point = scales.ZeroPoint(0) if scales.ZeroPointLength() else 0
            quantization = Quantization(
                scales.Scale(0), zero_point, scales.QuantizedDimension() if channels > 1 else None
            )
        if scales is not None and scales.DetailsType() == BLOCKWISE:
            block_size = scales.Details().GetSlot(4 + 2 * BLOCK_SIZE_FIELD, 0, Int32Flags)
            quantization = Quantization(1.0, block_size=block_size, form="" if block_size > 0 else UNKNOWN_FORM)
        elif scales is not None and scales.DetailsType():
            quantization = Quantization(1.0, form=UNKNOWN_FORM)
        dtype = table.Type()
        return Tensor(shape, DTYPES.get(dtype, f"type{dtype}"), values, quantization, table.IsVariable())

    def _constant(self, table: Any) -> Optional[Constant]:
        index = table.Buffer()
        if index == 0:
            return None
        buffer = self.model.Buffers(_within(index, self.buffer_count))
        data = buffer.DataAsNumpy()
        if isinstance(data, int) or not data.size:
            offset, size = buffer.Offset(), buffer.Size()
            if offset <= 1:
                return None
            data = self.data[offset : _within(offset + size, len(self.data) + 1)]
        return Constant(data, sparsity=table.Sparsity())

    def _options(self, operator: Any, name: str, tensors: list[Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options, and what else a writer needs to reproduce the operator."""
        options: dict[str, Any] = {}
        native: dict[str, Any] = {}
        if operator.IntermediatesLength():
            native["intermediates"] = [tensors[i] for i in _ints(operator.IntermediatesAsNumpy())[:32]]
        if operator.CustomOptionsLength():
            native["custom_options"] = operator.CustomOptionsAsNumpy()
            if name == "TFLite_Detection_PostProcess":
                options = _flexbuffer_numbers(native["custom_options"][:4096].tobytes())
        table_name, union = TABLE_NAMES.get(operator.BuiltinOptionsType(), "NONE"), operator.BuiltinOptions()
        if table_name == "NONE":
            table_name, union = (
                LATER_TABLE_NAMES.get(operator.BuiltinOptions2Type(), "NONE"),
                operator.BuiltinOptions2(),
            )
        if table_name != "NONE" and union is not None:
            native["table"] = table_name
            table = getattr(tflite, table_name)()
            table.Init(union.Bytes, union.Pos)
            for field, accessor in fields(table_name).items():
                vector = getattr(table, f"{accessor}AsNumpy", None)
                options[field] = _ints(vector()) if vector else getattr(table, accessor)()
            for option, (field, names) in NAMED.items():
                if field in options:
                    options[option] = names[options.pop(field)]
            for option, pair in PAIRED.items():
                if pair[0] in options:
                    options[option] = tuple(options.pop(field) for field in pair)
            for option, field in SUBGRAPHS.items():
                if field in options:
                    options[option] = self.subgraph(options.pop(field))
        return options, native


def _flexbuffer_numbers(raw: bytes) -> dict[str, Any]:
    entries = flexbuffers.GetRoot(raw).AsMap
    keys = [entries.Keys[i].AsKey for i in range(min(len(entries), 32))]
    return {key: entries[key].Value for key in keys if entries[key].IsNumeric or entries[key].IsBool}


def _within(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise IndexError(index)
    return index
