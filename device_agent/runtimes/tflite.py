"""TensorFlow Lite, from ai-edge-litert or its predecessor tflite-runtime."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import platform
import re
import sys
from typing import Any, Sequence

import numpy as np

from device_agent.hardware import ANDROID, arch
from device_agent.runtimes import Config, Input, cause_of, installed
from device_agent.runtimes._delegates import allowed_delegate
from protocol import RuntimeInfo, RuntimeOptions

_PACKAGES = {"ai_edge_litert": "ai-edge-litert", "tflite_runtime": "tflite-runtime"}

_CAUSES = {
    r"custom op: edgetpu": "the model is compiled for a Coral Edge TPU; use the file that it was compiled from",
    r"custom op: ethos-u": "the model is compiled by Vela for an Arm Ethos-U; use the file that it was compiled from",
    r"custom op: (Signal\w+|CIRCULAR_BUFFER)": r"the model uses \1, an operator that only TFLite Micro has",
    r"\(Flex(\w+)\)": r"the model uses the Flex operator \1, which needs TensorFlow; convert it with builtins only",
    r"custom op: (\S+?)\.?\s": r"the model uses the custom operator \1, which this runtime does not have",
    r"(quantized_dimension must.*?Was \d+)\.\s*Tensor (\d+)": r"tensor \2 has invalid quantisation parameters (\1); "
    "convert the model again",
    r"builtin opcode '(\w+)' version '(\d+)'": r"the model needs version \2 of \1; install a newer runtime",
    r"Failed to load delegate from (.*)\n(.*)": r"the delegate \1 did not start: \2",
    r"(\S+): undefined symbol: tflite_plugin": r"\1 is not an external TFLite delegate",
    r"num_input_elements != num_output_elements \(\d+ != \d+\)|XNNPack delegate failed to reshape runtime": "the "
    r"runtime refuses this input shape (\g<0>): the model fixes a shape inside, as a RESHAPE to a constant does; "
    "convert it again at the shape that you want",
    r"identifier|not a valid Flatbuffer|^silent ValueError": "the file is damaged or incomplete, or not a TFLite model",
    r"^silent RuntimeError": "the runtime failed without saying why, as it does when memory runs out",
    r"_ARRAY_API|multiarray failed to import": "tflite-runtime needs numpy older than 2",
}


def describe(config: Config) -> RuntimeInfo | None:
    module = _installed()
    return installed("tflite", "tflite", _PACKAGES[module]) if module else None


def probe(config: Config) -> RuntimeInfo:
    info = describe(config)
    if info is None:
        raise ImportError("neither ai-edge-litert nor tflite-runtime is installed")
    # Built against numpy 1, it imports under numpy 2 and only fails at its first model.
    if info.package == "tflite-runtime" and not ANDROID and int(np.__version__.split(".")[0]) >= 2:
        raise ImportError("tflite-runtime needs numpy older than 2")
    _library()
    return info


def load(model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> TfliteModel:
    library, settings = _library(), dict(options.settings)
    more: dict[str, Any] = {}
    if "xnnpack" in settings:
        if settings.pop("xnnpack") != "off":
            raise ValueError("xnnpack can only be set to off")
        more["experimental_op_resolver_type"] = library.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    if delegate := allowed_delegate(settings, config):
        more["experimental_delegates"] = [library.load_delegate(*delegate)]
    return TfliteModel(library.Interpreter(model_content=model, num_threads=options.threads, **more), signature)


def explain(message: str) -> str:
    return cause_of(message, _CAUSES)


def install_command() -> str:
    if ANDROID:
        return "pkg install python-numpy python-tflite-runtime"
    if sys.version_info >= (3, 10) and arch() != "armv7l":
        return "pip install --upgrade ai-edge-litert"
    # The ARM wheels of 2.14 need glibc 2.34, which Bullseye and JetPack 5 lack.
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    version = "2.13.0" if platform.machine() != "x86_64" and glibc < (2, 34) else "2.14.0"
    return f'pip install "numpy<2" tflite-runtime=={version}'


def _installed() -> str | None:
    return next((module for module in _PACKAGES if importlib.util.find_spec(module)), None)


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    return importlib.import_module(f"{_installed()}.interpreter")


class TfliteModel:
    """Talks to the interpreter's native wrapper: the public class can run a signature only by copying its inputs."""

    def __init__(self, interpreter: Any, signature: str | None) -> None:
        self._interpreter = interpreter  # owns the model's bytes and the delegates
        self._native = native = interpreter._interpreter
        signatures = native.GetSignatureDefs()
        if signature is not None and signature not in signatures:
            raise ValueError(f"the model has no signature {signature!r}; it has: {', '.join(signatures) or 'none'}")
        self._graph = 0 if signature is None else native.GetSubgraphIndexFromSignature(signature)
        own = (entry for key, entry in signatures.items() if native.GetSubgraphIndexFromSignature(key) == self._graph)
        unnamed: dict[str, dict[str, int]] = {"inputs": {}, "outputs": {}}
        self._signature = next(own, unnamed) if signature is None else signatures[signature]
        # The wrapper lists the inputs of the first subgraph only.
        self._indices = sorted(self._signature["inputs"].values()) if self._graph else native.InputIndices().tolist()
        if signature is None:
            self._outputs = [(native.TensorName(index, 0), index) for index in native.OutputIndices().tolist()]
        else:
            self._outputs = list(self._signature["outputs"].items())
        self.inputs: Sequence[Input] = self._ports(self._indices, "inputs")
        self.invoke: Any = functools.partial(native.Invoke, self._graph)
        # XNNPACK comes only with the first allocation, so until then every delegate node is the external one's.
        self._left_by_delegate = self._undelegated() if interpreter._delegates else None

    def _ports(self, indices: Sequence[int], side: str) -> list[Input]:
        native, graph = self._native, self._graph
        aliases = {index: name for name, index in self._signature[side].items()}
        ports: dict[str, Input] = {}
        for index in indices:
            name = native.TensorName(index, graph)
            name = f"{name}:{index}" if name in ports else name
            names = (name, aliases[index]) if index in aliases else (name,)
            dtype = _type_name(native.TensorType(index, graph))
            shape = tuple(native.TensorSizeSignature(index, graph).tolist())
            ports[name] = Input(names, dtype, shape, *native.TensorQuantization(index, graph))
        return list(ports.values())

    def output_ports(self) -> list[Input]:
        return self._ports([index for _, index in self._outputs], "outputs")

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        for index, declared, value in zip(self._indices, self.inputs, values):
            if value.shape != declared.shape:
                self._native.ResizeInputTensor(index, np.array(value.shape, np.int32), False, self._graph)
        # Only the call without a subgraph applies XNNPACK in tflite-runtime.
        self._native.AllocateTensors()
        if self._graph:
            self._native.AllocateTensors(self._graph)
        # TFLite's memory planner never reuses an input's bytes, so once is enough.
        for index, value in zip(self._indices, values):
            self._native.SetTensor(index, value, self._graph)

    def outputs(self) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for name, index in self._outputs:
            found[f"{name}:{index}" if name in found else name] = self._native.GetTensor(index, self._graph)
        return found

    def fallback_ops(self) -> int | None:
        return self._undelegated() if self._left_by_delegate is None else self._left_by_delegate

    def _undelegated(self) -> int | None:
        """Delegate nodes are appended to the original ones, and took all that lies between their inputs and outputs."""
        if self._graph:
            return None  # the wrapper shows the nodes of the first subgraph only
        native = self._native
        total = original = native.NumNodes()
        while original and native.NodeName(original - 1) == "DELEGATE":
            original -= 1
        if original == total:
            return original
        producers = {tensor: node for node in range(original) for tensor in native.NodeOutputs(node).tolist()}
        taken = set()
        for delegate in range(original, total):
            edge, pending = set(native.NodeInputs(delegate).tolist()), native.NodeOutputs(delegate).tolist()
            while pending:
                tensor = pending.pop()
                node = producers.get(tensor)
                if node is not None and node not in taken and tensor not in edge:
                    taken.add(node)
                    pending += native.NodeInputs(node).tolist()
        return original - len(taken)


@functools.lru_cache(maxsize=None)
def _type_name(kind: type) -> str:
    return "string" if kind is np.bytes_ else np.dtype(kind).name
