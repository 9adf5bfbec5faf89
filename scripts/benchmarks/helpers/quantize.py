"""quantize.py RECIPE,... MODEL...: quantises float models with their runtime's own tool, into MODEL.RECIPE.FORMAT.

A recipe that a model's format lacks is skipped. Every setting that a recipe does not name is the tool's default.
It runs in an environment of its own: pip install ai-edge-quantizer onnxruntime onnx onnx-ir
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, recipe
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def made_up(shape, dtype):
    return (np.random.rand(*shape) if np.dtype(dtype).kind == "f" else np.ones(shape)).astype(dtype)


def for_litert(settings, source, result):
    quantizer, calibration = Quantizer(str(source), settings()), None
    if quantizer.need_calibration:
        interpreter = Interpreter(str(source))
        signature = next(iter(interpreter.get_signature_list()))
        ports = interpreter.get_signature_runner(signature).get_input_details()
        sample = {name: made_up(port["shape"], port["dtype"]) for name, port in ports.items()}
        calibration = quantizer.calibrate({signature: [sample]})
    result.write_bytes(quantizer.quantize(calibration).quantized_model)


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, source):
        ports = onnxruntime.InferenceSession(source).get_inputs()
        dtypes = [port.type[len("tensor(") : -1].replace("float", "float32") for port in ports]
        self.samples = iter([{port.name: made_up(port.shape, dtype) for port, dtype in zip(ports, dtypes)}])

    def get_next(self):
        return next(self.samples, None)


def without_shapes(source):
    """The tools infer shapes again, and refuse an export whose own annotations they disagree with."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    return model


def static(source, result, **settings):
    quantization.quantize_static(without_shapes(source), result, OneSample(source), **settings)


def dynamic(source, result, **settings):
    quantization.quantize_dynamic(without_shapes(source), result, **settings)


def in_blocks(source, result, **settings):
    quantizer = MatMulNBitsQuantizer(without_shapes(source), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, result)


UNSIGNED, AS_OPERATORS = quantization.QuantType.QUInt8, quantization.QuantFormat.QOperator
RECIPES = {
    ".tflite": {
        "int8": partial(for_litert, recipe.static_wi8_ai8),
        "int16": partial(for_litert, recipe.static_wi8_ai16),
        "dynamic": partial(for_litert, recipe.dynamic_wi8_afp32),
        "int4": partial(for_litert, recipe.dynamic_wi4_afp32),
        "int4-blocks": partial(for_litert, recipe.dynamic_wi4b32_afp32),
        "int8-weights": partial(for_litert, recipe.weight_only_wi8_afp32),
        "int4-weights": partial(for_litert, recipe.weight_only_wi4_afp32),
    },
    ".onnx": {
        "int8": static,
        "uint8": partial(static, activation_type=UNSIGNED),
        "int8-channels": partial(static, per_channel=True),
        "uint8-weights": partial(static, activation_type=UNSIGNED, weight_type=UNSIGNED),
        "int8-operators": partial(static, quant_format=AS_OPERATORS),
        "uint8-operators": partial(static, activation_type=UNSIGNED, quant_format=AS_OPERATORS, per_channel=True),
        "dynamic": dynamic,
        "dynamic-unsigned": partial(dynamic, weight_type=UNSIGNED),
        "int4": in_blocks,
        "int4-blocks": partial(in_blocks, block_size=32, is_symmetric=True, accuracy_level=4),
        "int4-weights": partial(in_blocks, quant_format=quantization.QuantFormat.QDQ),
    },
}

if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        for name in RECIPES[path.suffix].keys() & sys.argv[1].split(","):
            try:
                RECIPES[path.suffix][name](path, path.with_suffix(f".{name}{path.suffix}"))
            except Exception as error:
                print("could not quantise", path.name, name, type(error).__name__, str(error)[:200], flush=True)
