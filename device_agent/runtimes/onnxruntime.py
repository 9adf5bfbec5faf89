"""ONNX Runtime, on the CPU or through its CUDA and TensorRT providers."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from device_agent import hardware
from device_agent.runtimes import Config, Input
from device_agent.runtimes.onnx_models import SMALLEST_MODEL, known_shape, refuse_settings, require_self_contained
from protocol import RuntimeInfo, RuntimeOptions

_PACKAGES = ("onnxruntime-gpu", "onnxruntime")
# TensorRT leaves what it cannot compile to CUDA, which is still the GPU.
_PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}
_DTYPES = {"float": "float32", "double": "float64"}
_CAUSES = {
    r"fallback to CPU EP has been explicitly disabled": "the provider cannot run all of the model, and the rest "
    "would run on the CPU",
    r"bad_alloc|Failed to allocate memory": "skipped: it needs more memory than the device has free",
    r"INVALID_PROTOBUF": "the file is damaged, or is not an ONNX model",
    r"(Unsupported model IR version: \d+)": r"\1; install a newer runtime",
    r"Fatal error: (\S+) is not a registered": r"the model uses the operator \1, which this runtime does not have",
}


def describe(config: Config) -> RuntimeInfo | None:
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            return RuntimeInfo("onnxruntime", package, importlib.metadata.version(package), "onnx")
    return None


def probe(config: Config) -> RuntimeInfo:
    info = describe(config)
    if info is None:
        raise ImportError("onnxruntime is not installed")
    block, started = _channel_block(), ["cpu"]
    for provider in ("cuda", "tensorrt"):
        # A build lists providers whose libraries are missing, or that fail at their first kernel on this GPU.
        with suppress(Exception):
            model = load(SMALLEST_MODEL, None, RuntimeOptions(settings={"provider": provider}), config)
            model.set_inputs([np.ones((1, 1, 1, 1), np.float32)])
            model.invoke()
            started.append(provider)
    return RuntimeInfo(info.name, info.package, info.version, info.format, tuple(started), block)


def load(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> OnnxModel:
    refuse_settings("onnxruntime", options.settings, "provider")
    require_self_contained(model, signature)
    settings = _library().SessionOptions()
    settings.intra_op_num_threads = options.threads
    on_cpu = options.settings.get("provider", "cpu").lower() == "cpu"
    return OnnxModel(_session(model, options.settings, settings), "cpu" if on_cpu else "cuda")


def explain(message: str) -> str:
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, message):
            return found.expand(cause)
    return re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)


def install_command() -> str:
    if hardware.read("etc/nv_tegra_release"):
        return "pip install FILE.whl, with NVIDIA's onnxruntime-gpu wheel for this JetPack (elinux.org/Jetson_Zoo)"
    return "pip install onnxruntime"


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    # The variable keeps the uploader from starting at all, and the call covers Windows' own tracing.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = importlib.import_module("onnxruntime")
    library.disable_telemetry_events()
    library.set_default_logger_severity(4)
    return library


def _session(model: bytes, settings: Mapping[str, str], options: Any) -> Any:
    name = settings.get("provider", "cpu").lower()
    if name not in _PROVIDERS:
        raise ValueError(f"onnxruntime has no provider named {name}; choose from {', '.join(_PROVIDERS)}")
    providers = _PROVIDERS[name]
    if providers[0] not in _library().get_available_providers():
        raise ValueError(f"this build of onnxruntime has no {name} provider; install onnxruntime-gpu")
    if name != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = _library().InferenceSession(model, options, providers)
    # A provider that fails to start is dropped with no more than a warning, and so is one that fails in a run.
    if session.get_providers()[0] != providers[0]:
        raise RuntimeError(f"the {name} provider did not start; check that its libraries match onnxruntime's build")
    session.disable_fallback()
    return session


def _channel_block() -> int:
    """How far the optimiser pads the one filter of the smallest model, or 0 if it leaves the layout alone."""
    with tempfile.TemporaryDirectory() as folder:
        options = _library().SessionOptions()
        options.intra_op_num_threads = 1
        options.optimized_model_filepath = os.path.join(folder, "optimized.onnx")
        _session(SMALLEST_MODEL, {}, options)
        padded = re.search(
            rb"\x08([\x04\x08\x10\x20])(\x08\x01){3}", Path(options.optimized_model_filepath).read_bytes()
        )
    return padded[1][0] if padded else 0


class OnnxModel:
    """Inputs and outputs are bound once and stay on the device, so a run transfers and allocates nothing."""

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._device, self._binding = session, device, session.io_binding()
        self.inputs: Sequence[Input] = [
            Input((port.name,), _dtype(port.type), known_shape([s if isinstance(s, int) else -1 for s in port.shape]))
            for port in session.get_inputs()
        ]
        self._outputs = [port.name for port in session.get_outputs()]
        for name in self._outputs:
            self._binding.bind_output(name, device)
        self._run = functools.partial(session._sess.run_with_iobinding, self._binding._iobinding, None)
        self.invoke: Any = self._run if device == "cpu" else self._run_and_wait

    def _run_and_wait(self) -> None:
        self._run()
        self._binding.synchronize_outputs()

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        for port, value in zip(self.inputs, values):
            # In the runtime's own memory, an input is as well aligned as a tensor inside a model.
            bound = _library().OrtValue.ortvalue_from_shape_and_type(value.shape, value.dtype.type, self._device)
            bound.update_inplace(value)
            self._binding.bind_ortvalue_input(port.names[0], bound)
        self._binding.synchronize_inputs()

    def outputs(self) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._binding.copy_outputs_to_cpu()))

    def fallback_ops(self) -> int | None:
        return None  # a model that would fall back is refused


def _dtype(name: str) -> str:
    element = name[len("tensor(") : -1] if name.startswith("tensor(") else name
    return _DTYPES.get(element, element)
