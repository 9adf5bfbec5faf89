"""One sweep's predictor beside the measured times of sets of models that the sweep did not time."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from host.devices import Device, open_device
from host.measuring.validation import ValidationRow, validate, well_known
from host.system.errors import UserError
from host.system.terminal import format_duration, say
from predictor import Graph, LathostError, Predictor, read_model
from predictor.readers import Shapes
from scripts.benchmarks.common import corpus
from scripts.benchmarks.common.processes import start_lathost
from scripts.benchmarks.common.scores import row_of

FRESH, EVERYDAY, HARD, PUBLISHED, GENERATED = "Fresh", "Everyday", "Hard", "Published", "Generated"
# Files that leave a dimension open are in their own set as they stand, which is a refusal, and in this one as well.
SHAPED = "Shaped"
_TFLITE_SHAPES = {"dilated_conv_dynamic_shape": {"": (1, 224, 224, 3)}}

Times = Mapping[str, float]  # milliseconds by a model's key; one that is missing was refused or did not run


class Model(NamedTuple):
    group: str
    name: str
    source: Path | Graph
    shapes: Shapes = None

    @property
    def key(self) -> str:
        return f"{self.group}/{self.name}"


@contextmanager
def stage(name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    say(f"[{name}: {format_duration(time.monotonic() - started)}]")


def fresh_models(folder: Path, predictor: Predictor) -> list[Model]:
    ending = predictor.target.model_format
    models = [Model(FRESH, path.stem, path) for path in sorted(folder.glob(f"*.{ending}"))]
    if not models:
        raise UserError(f"{folder} holds no .{ending} files", "Give --fresh a folder of models that the runtime loads.")
    return models


def published_models(predictor: Predictor) -> list[Model]:
    if predictor.target.model_format == "onnx":
        paths = corpus.models("onnx", "onnx")
        return [Model(PUBLISHED, path.stem, path, corpus.ONNX_SHAPES.get(path.stem)) for path in paths]
    models = [Model(group, path.stem, path) for group in (EVERYDAY, HARD) for path in corpus.models(group.lower())]
    with_open_inputs = [model for model in models if model.name in _TFLITE_SHAPES]
    return models + [model._replace(group=SHAPED, shapes=_TFLITE_SHAPES[model.name]) for model in with_open_inputs]


def generated_models(predictor: Predictor) -> list[Model]:
    return [Model(GENERATED, name, graph) for name, graph in well_known(predictor).items()]


class Study:
    """What it measures is kept in `folder`, and whatever is there already is not measured again."""

    def __init__(self, predictor: Predictor, models: Sequence[Model], folder: Path, passes: int = 1) -> None:
        if any(kernel.corrections for kernel in predictor.kernels.values()):
            cause = f"{predictor.source} was extended with --for, so it may have seen these models"
            raise UserError(cause, "Give a predictor from one plain sweep.")
        self.predictor, self.models, self._folder, self._passes = predictor, models, folder, passes

    def of(self, *groups: str) -> list[Model]:
        return [model for model in self.models if model.group in groups]

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        """By key, for the models that lathost can read."""
        graphs = {}
        for model in self.models:
            try:
                is_graph = isinstance(model.source, Graph)
                graphs[model.key] = model.source if is_graph else read_model(model.source, model.shapes)
            except LathostError as error:
                say(f"Refused: {str(error).splitlines()[0]}")
        return graphs

    @cached_property
    def measured(self) -> list[Times]:
        """One for each pass. Predictions are scored against the first, and a second shows how well it repeats."""
        path, target = self._folder / "measured.json", str(self.predictor.target)
        kept = {"version": 2, "target": target, "passes": [{} for _ in range(self._passes)]}
        if path.exists():
            stored = json.loads(path.read_text())
            if (stored["version"], stored["target"]) != (kept["version"], target):
                raise UserError(f"{path} is of another target or an older benchmark", "Give --keep another folder.")
            kept = stored
        with stage("measuring the models"), open_device(self.predictor.target.device) as device:
            for times in kept["passes"]:
                times.update(self._measure(device, [model for model in self.models if model.key not in times]))
                path.write_text(json.dumps(kept, indent=1))
        return kept["passes"]

    def _measure(self, device: Device, models: Sequence[Model]) -> Times:
        rows = []
        for batch in _batches(models):
            rows += validate(self.predictor, device, [(model.key, model.source) for model in batch], batch[0].shapes)
        for row in rows:
            if row.measured_ms is None:
                say(f"Not measured: {row.error.splitlines()[0]}")
        return {row.model: row.measured_ms for row in rows if row.measured_ms}

    def extended_for(self, models: Sequence[Model]) -> Predictor:
        """After `sweep --for`, on a copy and in a workspace of its own, so that nothing else sees these models."""
        identity = " ".join([self.predictor.to_json(), *(model.key for model in models)])
        path = self._folder / f"extended-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.json"
        if not path.exists():
            with stage(f"sweep --for the {models[0].group.lower()} models"), tempfile.TemporaryDirectory() as scratch:
                copy = shutil.copyfile(self.predictor.source, Path(scratch, "predictor.json"))
                for batch in _batches([model for model in models if model.key in self.graphs]):
                    _sweep_for(batch, copy, Path(scratch))
                shutil.copyfile(copy, path)
        return Predictor.load(path)

    def rows(self, models: Sequence[Model], predictor: Predictor | None = None) -> list[ValidationRow]:
        """lathost's predictions, from the swept predictor unless another is given."""
        predictor, rows = predictor or self.predictor, []
        for model in models:
            try:
                graph = self.graphs.get(model.key)
                prediction = None if graph is None else predictor.predict(graph, partial=True)
            except LathostError:
                prediction = None
            rows.append(row_of(model.key, self.measured[0].get(model.key), prediction))
        return rows

    def rows_from(self, models: Sequence[Model], times: Times) -> list[ValidationRow]:
        """For a method that gives a time and no interval."""
        return [ValidationRow(model.key, self.measured[0].get(model.key), times.get(model.key)) for model in models]


def _batches(models: Sequence[Model]) -> list[list[Model]]:
    """Shapes apply to all the models of a call, so a model that has some goes alone. So does each set."""
    batches: dict[str, list[Model]] = {}
    for model in models:
        batches.setdefault(model.key if model.shapes else model.group, []).append(model)
    return list(batches.values())


def _sweep_for(models: Sequence[Model], predictor: Path, workspace: Path) -> None:
    shapes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in (models[0].shapes or {}).items()]
    files = [model.source for model in models]
    if start_lathost("sweep", "-o", predictor, "--workspace", workspace, *shapes, "--for", *files).wait():
        # The command still stores what it could time, and a model that needs more is then counted as refused.
        say("`sweep --for` did not time everything. The models are scored with what it added.")
