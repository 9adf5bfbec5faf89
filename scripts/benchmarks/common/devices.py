"""Opens the devices and agents that benchmarks measure."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from host.backends import backend_of
from host.devices import Device, open_device
from host.measuring.bench import measure
from host.measuring.targets import require_target, target_of
from host.sweeping.runner import Clock
from host.sweeping.sweep import SweepSetup
from host.workspace import Series, open_database
from predictor import Graph, Predictor
from protocol import Job, RuntimeOptions
from tests.agents import RunningAgent


def measure_jobs(device: Device, options: RuntimeOptions, jobs: Sequence[Job]) -> list[float]:
    """In milliseconds. A job that cannot be measured ends the benchmark."""
    outcomes = measure(device, options, jobs)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [outcome.latency_ms for outcome in outcomes]


def measure_graphs(predictor: Predictor, graphs: Sequence[Graph]) -> list[float]:
    """In milliseconds, on the device that the predictor was swept on."""
    backend = backend_of(predictor.target)
    with open_device(predictor.target.device) as device:
        options = require_target(device, predictor.target, predictor.source)
        return measure_jobs(device, options, [backend.job(graph) for graph in graphs])


@contextmanager
def scratch_setup(devices: Sequence[Device], threads: int = 1, clock: Clock | None = None) -> Iterator[SweepSetup]:
    """For a sweep whose samples are thrown away. A simulated device brings its own `clock`."""
    options = devices[0].resolve(RuntimeOptions(threads=threads))
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as connection:
        yield SweepSetup(devices, options, Series(connection, target_of(devices[0], options)), clock or Clock())


@contextmanager
def running_agents(count: int = 1, **options: Any) -> Iterator[list[RunningAgent]]:
    """Agents on loopback, with which this process and its children pair. The user's own pairings are left alone."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        agents = [stack.enter_context(RunningAgent(Path(folder, f"agent{n}"), **options)) for n in range(count)]
        codes = ",".join(agent.code for agent in agents)
        with patch.dict(os.environ, LATHOST_PAIRING_CODE=codes, XDG_CONFIG_HOME=folder, LATHOST_INTERFACE="127.0.0.1"):
            yield agents
