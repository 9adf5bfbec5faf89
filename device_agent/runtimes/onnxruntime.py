"""ONNX Runtime, on the CPU or through its CUDA and TensorRT providers."""

from __future__ import annotations

import functools
import importlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from device_agent import hardware
from device_agent.runtimes import Config, Input, cause_of, installed, require
from device_agent.runtimes._onnx import DAMAGED, SMALLEST_MODEL, refuse_settings, require_self_contained
from protocol import ITEM_BYTES, RuntimeInfo, RuntimeOptions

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
    r"INVALID_PROTOBUF": DAMAGED,
    r"dimensions for input: (\S+) for the following indices\s+index: (\d+) Got: (\d+) Expected: (\d+)": r"the model "
    r"fixes dimension \2 of its input \1 at \4, so it cannot be \3; export it again with that dimension open",
    r"(Unsupported model IR version: \d+)": r"\1; install a newer runtime",
    r"Fatal error: (\S+) is not a registered": r"the model uses the operator \1, which this runtime does not have",
}


def describe(config: Config) -> RuntimeInfo | None:
    return installed("onnxruntime", "onnx", "onnxruntime-gpu", "onnxruntime")


def probe(config: Config) -> RuntimeInfo:
    info = require(describe(config))
    block, started = _channel_block(), ["cpu"]
    for provider in ("cuda", "tensorrt"):
        # A build lists providers whose libraries are missing, or that fail at their first kernel on this GPU.
        with suppress(Exception):
            model = load(SMALLEST_MODEL, None, RuntimeOptions(settings={"provider": provider}), config)
            model.set_inputs([np.ones((1, 1, 1, 1), np.float32)])
            model.invoke()
            started.append(provider)
    return replace(info, accelerators=tuple(started), channel_block=block)


def load(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> OnnxModel:
    refuse_settings("onnxruntime", options.settings, "provider")
    require_self_contained(model, signature)
    settings = _library().SessionOptions()
    settings.intra_op_num_threads = options.threads
    on_cpu = options.settings.get("provider", "cpu").lower() == "cpu"
    return OnnxModel(_session(model, options.settings, settings), "cpu" if on_cpu else "cuda")


def explain(message: str) -> str:
    return re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", cause_of(message, _CAUSES))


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
    """Inputs and outputs are bound once and stay on the device, so a run transfers and allocates nothing.

    An output with an open dimension may have another length after each run, so it is bound anew each time.
    """

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._device, self._binding = session, device, session.io_binding()
        self.inputs: Sequence[Input] = list(map(_port, session.get_inputs()))
        outputs = list(map(_port, session.get_outputs()))
        self._outputs = [port.names[0] for port in outputs]
        self._open_outputs = [port.names[0] for port in outputs if min(port.shape, default=1) < 1]
        # Strings, sequences and maps cannot be bound.
        self._binds = all(port.dtype in ITEM_BYTES for port in (*self.inputs, *outputs))
        self._run = functools.partial(session._sess.run_with_iobinding, self._binding._iobinding, None)
        self.invoke: Any = self._run if device == "cpu" and not self._open_outputs else self._bind_and_run

    def _bind_and_run(self) -> None:
        for name in self._open_outputs:
            self._binding.bind_output(name, self._device)
        self._run()
        self._binding.synchronize_outputs()

    def _run_unbound(self) -> None:
        self._results = self._session._sess.run(self._outputs, self._feeds, None)

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        named = {port.names[0]: value for port, value in zip(self.inputs, values)}
        if not self._binds:
            self._feeds = {name: _as_text(value) if value.dtype.kind == "S" else value for name, value in named.items()}
            self.invoke = self._run_unbound
            return
        for name, value in named.items():
            # In the runtime's own memory, an input is as well aligned as a tensor inside a model.
            bound = _library().OrtValue.ortvalue_from_shape_and_type(value.shape, value.dtype.type, self._device)
            if value.size:
                bound.update_inplace(value)
            self._binding.bind_ortvalue_input(name, bound)
        for name in self._outputs:
            self._binding.bind_output(name, self._device)
        self._binding.synchronize_inputs()

    def outputs(self) -> dict[str, np.ndarray]:
        """Without sequences and maps, which the wire does not carry."""
        results = self._binding.copy_outputs_to_cpu() if self._binds else self._results
        return {name: value for name, value in zip(self._outputs, results) if isinstance(value, np.ndarray)}

    def fallback_ops(self) -> int | None:
        return None  # a model that would fall back is refused


def _port(argument: Any) -> Input:
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in argument.shape)
    return Input((argument.name,), _dtype(argument.type), shape)


def _as_text(encoded: np.ndarray) -> np.ndarray:
    return np.array([item.decode() for item in encoded.flat], object).reshape(encoded.shape)


def _dtype(name: str) -> str:
    element = name[len("tensor(") : -1] if name.startswith("tensor(") else name
    return _DTYPES.get(element, element)
