"""OpenVINO, on the CPU or on another of its devices by name. It loads ONNX files."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from device_agent.runtimes import Config, Input, cause_of, installed, require
from device_agent.runtimes._onnx import DAMAGED, SMALLEST_MODEL, refuse_settings, require_self_contained
from protocol import RuntimeInfo, RuntimeOptions

_CAUSES = {
    r"No conversion rule found for operations: (.*)": r"the model uses \1, which this runtime does not have",
    r"Unable to read the model|can't be parsed|Error during import of ONNX": DAMAGED,
}
_MOST_KEPT = 256  # enough for all of a sweep's fusion probes, which take turns
_kept: dict[tuple, OpenvinoModel] = {}  # the one that was used longest ago comes first


def describe(config: Config) -> RuntimeInfo | None:
    return installed("openvino", "onnx", "openvino")


def probe(config: Config) -> RuntimeInfo:
    info = require(describe(config))
    started = []
    for device in _devices():
        with suppress(RuntimeError):
            _core().compile_model(_core().read_model(SMALLEST_MODEL), device)
            started.append(device)
    if not started:
        raise RuntimeError("none of its devices starts")
    return replace(info, accelerators=tuple(started))


def load(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> OpenvinoModel:
    refuse_settings("openvino", options.settings, "device")
    require_self_contained(model, signature)
    device = options.settings.get("device", "CPU").upper()
    # That rules out AUTO and HETERO, which would put some or all of a model on the CPU without a word.
    if device not in _devices() and f"{device}.0" not in _devices():
        raise ValueError(f"openvino has no device named {device} here; it has: {', '.join(_devices())}")
    properties = {"PERFORMANCE_HINT": "LATENCY"}
    if device == "CPU":
        # Left alone, it computes float32 models in 16 bits on some processors, and picks its own cores.
        properties.update(INFERENCE_PRECISION_HINT="f32", ENABLE_CPU_PINNING="NO")
        properties.update(NUM_STREAMS="1", INFERENCE_NUM_THREADS=str(options.threads))
    return OpenvinoModel(_core().read_model(model), device, properties)


def load_once(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> OpenvinoModel:
    """Compiling even the smallest model takes many times as long as timing it. An idle model uses no processor."""
    key = model, signature, repr(options)
    _kept[key] = _kept.pop(key) if key in _kept else load(model, signature, options, config)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key]


def explain(message: str) -> str:
    return re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:", "", cause_of(message, _CAUSES))


def install_command() -> str:
    return "pip install openvino"


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    # Importing its converter reports to Intel. The package does without both modules if they cannot be imported.
    sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]
    return importlib.import_module("openvino")


@functools.lru_cache(maxsize=None)
def _core() -> Any:
    return _library().Core()


@functools.lru_cache(maxsize=None)
def _devices() -> list[str]:
    return _core().available_devices


class OpenvinoModel:
    """It is compiled once its inputs' shapes are known, since fixed shapes get faster kernels."""

    def __init__(self, model: Any, device: str, properties: dict[str, str]) -> None:
        self._model, self._device, self._properties = model, device, properties
        self.inputs: Sequence[Input] = [
            Input(
                tuple(sorted(port.get_names())),
                "string" if port.get_element_type().get_type_name() == "string" else port.element_type.to_dtype().name,
                tuple(size.get_length() if size.is_static else -1 for size in port.get_partial_shape()),
            )
            for port in model.inputs
        ]
        self.invoke: Any = None
        self._shapes: list[tuple[int, ...]] | None = None  # for which it is compiled

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        # On a GPU the request no longer holds tensors that the host can write, so there it is made anew.
        if self._device != "CPU" or [value.shape for value in values] != self._shapes:
            self._compile(values)
        for tensor, value in zip(self._request.input_tensors, values):
            if value.dtype.kind == "S":
                tensor.bytes_data = value
            else:
                tensor.data[...] = value
        if self._device.startswith("GPU"):
            self._move_to_device()

    def _compile(self, values: Sequence[np.ndarray]) -> None:
        library, model = _library(), self._model
        self._shapes = [value.shape for value in values]
        if model.is_dynamic() or any(value.shape != port.shape for value, port in zip(values, self.inputs)):
            model.reshape({index: library.PartialShape(list(value.shape)) for index, value in enumerate(values)})
        self._compiled = _core().compile_model(model, self._device, self._properties)
        self._request = request = self._compiled.create_infer_request()
        # Both return when the device has finished. The public `infer` would copy the outputs.
        native = library._pyopenvino.InferRequest
        on_cpu = self._device == "CPU"
        self.invoke = functools.partial(native.infer, request, {}, True, False) if on_cpu else self._run_and_wait

    def _move_to_device(self) -> None:
        context = _core().get_default_context(self._device)
        self._remote = {}
        for port in (*self._compiled.inputs, *self._compiled.outputs):
            if port.get_partial_shape().is_static:
                self._remote[port] = context.create_tensor(port.get_element_type(), port.get_shape(), {})
                self._remote[port].copy_from(self._request.get_tensor(port))
                self._request.set_tensor(port.get_any_name(), self._remote[port])

    def _run_and_wait(self) -> None:
        self._request.start_async()
        self._request.wait()

    def outputs(self) -> dict[str, np.ndarray]:
        found = {}
        for port in self._compiled.outputs:
            tensor = self._request.get_tensor(port)
            copy = _library().Tensor(tensor.get_element_type(), tensor.get_shape())
            tensor.copy_to(copy)
            found[port.get_any_name()] = copy.data.copy()
        return found

    def fallback_ops(self) -> int | None:
        return None  # a named device runs all of a model, or refuses it
