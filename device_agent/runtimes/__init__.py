"""Each module here is a runtime, unless its name starts with an underscore. Only the worker process imports them."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import pkgutil
import re
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Protocol, Sequence, cast

from protocol import Port, RuntimeInfo, RuntimeOptions

if TYPE_CHECKING:
    import numpy as np

_PLUG_INS = "lathost.runtimes"  # the group of entry points through which other packages add runtimes

# The agent's own repeatable options, as name: (metavar, help). Runtimes get their values as `Config`, which no
# message can reach: this is the place for anything that loads a library or starts a program.
OWNER_OPTIONS = {
    "allow-delegate": ("PATH", "let hosts use this TFLite delegate library"),
    "allow-option": ("KEY=VALUE", "let hosts give this option to a delegate"),
    "command": ("'PROGRAM {model}'", "offer this program as the runtime `command`; {threads} is filled in too"),
    "command-format": ("FORMAT", "of the models that the program takes: tflite (the default) or onnx"),
    "command-times": ("'took {ms} ms'", "the text around each time that it prints, with {ns}, {us}, {ms} or {s}"),
}
Config = Mapping[str, Sequence[str]]


Input = Port  # the name by which runtimes and plug-ins know it


class Model(Protocol):
    """One loaded model. Dropping the last reference frees it.

    If its outputs are quantised or have several names, it also has a method `output_ports` that lists them.
    """

    inputs: Sequence[Input]
    # Runs the model to completion. This call alone is timed, unless it returns an int: its own count of nanoseconds.
    invoke: Callable[[], Any]

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        """One array for each of `inputs`; a different shape resizes. They must last for every later run."""

    def outputs(self) -> dict[str, np.ndarray]: ...

    def fallback_ops(self) -> int | None: ...


class Reported(NamedTuple):
    """Stands for a Model that was run and timed elsewhere, once and for all."""

    samples_ns: tuple[int, ...]


class Runtime(Protocol):
    """A runtime's module. It imports its library inside `probe` and `load`, so that listing it costs nothing.

    Only `describe` and `load` are required.
    """

    def describe(self, config: Config) -> RuntimeInfo | None:
        """None if it is not installed."""

    def probe(self, config: Config) -> RuntimeInfo:
        """Starts the library, or raises."""

    def load(
        self, model: bytes, signature: str | None, options: RuntimeOptions, config: Config
    ) -> Model | Reported: ...

    def load_once(
        self, model: bytes, signature: str | None, options: RuntimeOptions, config: Config
    ) -> Model | Reported:
        """As `load`, but it may return the model that it made earlier from the same arguments."""

    def explain(self, message: str) -> str:
        """The library's error in words that a user can act on."""

    def install_command(self) -> str:
        """What installs or mends it on this platform."""


def installed(name: str, model_format: str, *packages: str) -> RuntimeInfo | None:
    """A runtime's description, from the first of its packages that is installed."""
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            return RuntimeInfo(name, package, importlib.metadata.version(package), model_format)
    return None


def require(info: RuntimeInfo | None) -> RuntimeInfo:
    if info is None:
        raise ImportError("it is not installed")
    return info


def cause_of(message: str, causes: Mapping[str, str]) -> str:
    """`causes` has patterns for a library's errors, each with a template that says it in plain words."""
    for pattern, cause in causes.items():
        if found := re.search(pattern, message):
            return found.expand(cause)
    return message


def names() -> list[str]:
    return list(_modules())


def find(name: str) -> Runtime:
    module = importlib.import_module(_modules()[name])

    def probe(config: Config) -> RuntimeInfo:
        return require(module.describe(config))

    usual = {"probe": probe, "explain": str, "install_command": lambda: "python -m device_agent --check"}
    return cast(Runtime, SimpleNamespace(**{**usual, "load_once": module.load, **vars(module)}))


@functools.lru_cache(maxsize=None)
def _modules() -> dict[str, str]:
    """A plug-in cannot take the name of one of our own."""
    if sys.version_info >= (3, 10):
        points = importlib.metadata.entry_points(group=_PLUG_INS)
    else:
        points = importlib.metadata.entry_points().get(_PLUG_INS, ())
    found = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    own = {name: f"{__name__}.{name}" for name in (RuntimeOptions().runtime, *found)}  # the default comes first
    return {**own, **{point.name: point.value for point in points if point.name not in own}}
