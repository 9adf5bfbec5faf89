"""The table of runtimes, and what each one's module provides. Only the worker process imports those modules."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Protocol, Sequence, cast

from protocol import RuntimeInfo, RuntimeOptions

if TYPE_CHECKING:
    import numpy as np

RUNTIMES = {
    "tflite": "device_agent.runtimes.tflite",
}

# The agent's own repeatable options, as name: (metavar, help). Runtimes get their values as `Config`, which no
# message can reach: this is the place for anything that loads a library or starts a program.
OWNER_OPTIONS: dict[str, tuple[str, str]] = {}
Config = Mapping[str, Sequence[str]]


class Input(NamedTuple):
    names: tuple[str, ...]  # a job may use any of them; messages use the first
    dtype: str  # numpy's name, or "string"
    shape: tuple[int, ...]


class Model(Protocol):
    """One loaded model. Dropping the last reference frees it."""

    inputs: Sequence[Input]
    # Runs the model to completion. This call alone is timed, unless it returns an int: its own count of nanoseconds.
    invoke: Callable[[], Any]

    def set_inputs(self, values: Sequence[np.ndarray]) -> None:
        """One array for each of `inputs`; a different shape resizes. They must last for every later run."""

    def outputs(self) -> dict[str, np.ndarray]: ...

    def fallback_ops(self) -> int | None: ...


class Runtime(Protocol):
    """A runtime's module. It imports its library inside `probe` and `load`, so that listing it costs nothing."""

    def describe(self, config: Config) -> RuntimeInfo | None:
        """None if it is not installed."""

    def probe(self, config: Config) -> RuntimeInfo:
        """Starts the library, or raises."""

    def load(self, model: bytes, signature: str | None, options: RuntimeOptions, config: Config) -> Model: ...

    def explain(self, message: str) -> str:
        """The library's error in words that a user can act on."""

    def install_command(self) -> str:
        """What installs or mends it on this platform."""


def names() -> list[str]:
    return list(RUNTIMES)


def find(name: str) -> Runtime:
    return cast(Runtime, importlib.import_module(RUNTIMES[name]))
