"""What `fit --from` and `adapt --from` share: the models of a table, and the target that it stands for."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from host.fitting.timing_table import read_timings
from host.system.errors import UserError
from host.system.units import named_shape
from predictor import Graph, ModelError, Target, read_model
from predictor.predictor import let_go_of_file
from predictor.readers import model_bytes, model_format
from predictor.target import FROM_TABLE


class TimedModels(NamedTuple):
    graphs: list[Graph]
    measured_ms: list[float]
    places: list[str]  # the table's line and the model, for messages
    formats: set[str]


def timed_models(table: Path) -> TimedModels:
    found = TimedModels([], [], [], set())
    for timing in read_timings(table):
        try:
            graph = read_model(timing.model, dict(map(named_shape, timing.shape.split())))
        except ValueError as error:
            raise UserError(f"{timing.where}: {timing.shape!r} is not {error}") from error
        except ModelError as error:
            cause = str(error).replace("--shape ", "a column named shape, holding ")
            raise UserError(f"{timing.where}: {cause}") from error
        let_go_of_file(graph)
        found.graphs.append(graph)
        found.measured_ms.append(timing.latency_ms)
        found.places.append(f"{timing.where}: {timing.model}")
        found.formats.add(model_format(model_bytes(timing.model)))
    return found


def target_named(table: Path, like: Target) -> Target:
    """It goes by the table's name and equals no device, so it is never validated against one by accident."""
    unknown = {"cpu": "", "arch": "", "power_mode": None, "max_frequency_khz": None, "cores": ()}
    return replace(like, device=table.stem, board=FROM_TABLE + table.name, **unknown)  # type: ignore[arg-type]
