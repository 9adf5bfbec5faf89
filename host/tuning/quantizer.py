"""All use of ai-edge-quantizer: makes a float .tflite fit for it, calibrates once, and writes any mix of precisions."""

from __future__ import annotations

import copy
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import calibrator, quantizer, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from host.models.samples import Sample
from host.system.errors import UserError
from host.tuning.space import DYNAMIC, FLOAT16, INT8

_ANY_OPERATOR = "*"
_SIGNATURE = b"serving_default"


class Quantizer:
    """Recipes find layers by their outputs' names, so in the working copy each has a short name of its own."""

    def __init__(self, data: bytes) -> None:
        with _quietly("read the model"):
            model = _unpacked(data)
            for code in model.operatorCodes:
                # Older files have only the deprecated field, and the quantizer reads only the new one.
                code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            graph = model.subgraphs[0]
            _widen_weights(model, graph)
            self._signature = _ensure_signature(model, graph)
            self._inputs = {graph.tensors[port.tensorIndex].name: port.name for port in self._signature.inputs}
            self._outputs = [graph.tensors[index].name for index in graph.outputs]
            self._names: dict[bytes, bytes] = {}
            for number, each in enumerate(model.subgraphs):
                for index, tensor in enumerate(each.tensors):
                    if number or index not in graph.inputs:
                        short = f"{number}.{index}#".encode()
                        self._names[short], tensor.name = tensor.name, short
            self.working_copy = _packed(model)
            self._tool = quantizer.Quantizer(self.working_copy)  # once: reading takes as long as quantising
        self._ranges: dict[str, Any] = {}

    def calibrate(self, samples: Sequence[Sample]) -> None:
        """Ranges span all that the samples reach. The library's moving average would clip half of them."""
        manager = recipe_manager.RecipeManager()
        manager.add_static_config(".*", _ANY_OPERATOR, 8, 8)
        fed = [{self._inputs[name.encode()].decode(): values for name, values in each.items()} for each in samples]
        with _quietly("calibrate the model"):
            observer = calibrator.Calibrator(self.working_copy, 1, qsv_update_func=qsv_utils.min_max_update)
            observer.calibrate({self._signature.signatureKey.decode(): fed}, manager)
        self._ranges = observer.get_model_qsvs()

    def quantize(self, precisions: Mapping[str, str]) -> bytes:
        """`precisions` goes by the working copy's names. Inputs and outputs stay float."""
        by_precision = {
            precision: f"^({'|'.join(names)});"
            for precision in (FLOAT16, DYNAMIC, INT8)
            if (names := [re.escape(name) for name, wanted in precisions.items() if wanted == precision])
        }
        if not by_precision:
            return self.working_copy
        with _quietly("quantise the model"):
            tool = self._tool
            tool.load_quantization_recipe([])
            for precision, pattern in by_precision.items():
                if precision == FLOAT16:
                    tool.add_weight_only_config(pattern, _ANY_OPERATOR, 16, algorithm_key="float_casting")
                elif precision == DYNAMIC:
                    tool.add_dynamic_config(pattern, _ANY_OPERATOR, 8)
                else:
                    tool.add_static_config(pattern, _ANY_OPERATOR, 8, 8)
            tool.update_quantization_recipe(".*", "OUTPUT", algorithm_key="no_quantize")
            ranges = copy.deepcopy(self._ranges) if INT8 in by_precision else None  # the library alters them
            return bytes(tool.quantize(ranges, enable_progress_bar=False, enable_progress_report=False).quantized_model)

    def restored(self, data: bytes) -> bytes:
        """With the original's names, those of its outputs above all, so that it can take the original's place."""
        model = _unpacked(data)
        graph = model.subgraphs[0]
        for code in model.operatorCodes:  # older tools read only this field, which the quantizer leaves at 0
            code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        for tensor in (tensor for each in model.subgraphs for tensor in each.tensors):
            tensor.name = self._names.get(tensor.name, tensor.name)
            if tensor.name in self._outputs and tensor.type == schema.TensorType.INT8:
                tensor.name += b"_int8"
        for index, name in zip(graph.outputs, self._outputs):
            graph.tensors[index].name = name
        return _packed(model)


def _unpacked(data: bytes) -> Any:
    """The library's own annotations do not describe what it reads: a name is bytes, and they call it text."""
    return flatbuffer_utils.read_model_from_bytearray(bytearray(data))


def _packed(model: Any) -> bytes:
    for buffer in model.buffers:
        if buffer.data is not None:  # anything but an array would be written byte by byte
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


@contextmanager
def _quietly(action: str) -> Iterator[None]:
    """It also hides the library's progress bars and warnings, which are about its own calls."""
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # the library raises whatever a model that it does not expect leads to
        raise UserError(f"ai-edge-quantizer cannot {action}: {str(error)[:300] or type(error).__name__}") from error


def _widen_weights(model: Any, graph: Any) -> None:
    """Float16 weights become float32 constants again, since the quantizer takes nothing else for weights."""
    kept = []
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.DEQUANTIZE:
            half, full = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
            stored = model.buffers[half.buffer].data
            if half.type == schema.TensorType.FLOAT16 and stored is not None and half.sparsity is None:
                full.buffer = len(model.buffers)
                model.buffers.append(schema.BufferT())
                model.buffers[-1].data = np.frombuffer(stored, np.float16).astype(np.float32).view(np.uint8)
                continue
        kept.append(operator)
    graph.operators = kept
    read = {*graph.outputs, *(index for operator in kept for index in operator.inputs)}
    for index, tensor in enumerate(graph.tensors):
        if tensor.type == schema.TensorType.FLOAT16 and index not in read:
            tensor.buffer, tensor.shape = 0, [0]
    used = {each.buffer for each in (*(t for sub in model.subgraphs for t in sub.tensors), *(model.metadata or ()))}
    for index, buffer in enumerate(model.buffers):
        if index not in used and index not in list(model.metadataBuffer if model.metadataBuffer is not None else ()):
            buffer.data = None


def _ensure_signature(model: Any, graph: Any) -> Any:
    """Calibration runs a model through a signature, which older files lack."""
    model.signatureDefs = list(model.signatureDefs or ())
    for signature in model.signatureDefs:
        if signature.subgraphIndex == 0:
            return signature
    inputs, outputs = (
        [schema.TensorMapT(graph.tensors[index].name, int(index)) for index in side]
        for side in (graph.inputs, graph.outputs)
    )
    model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, _SIGNATURE, 0))
    return model.signatureDefs[-1]
