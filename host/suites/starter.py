"""Writes a starter suite file, and records the outputs that a suite's models are expected to keep giving."""

from __future__ import annotations

import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from host.devices import open_device
from host.errors import UserError
from host.files import write_atomically
from host.suites.outcome import Outcome
from host.suites.runner import load_models
from host.suites.suite import VERSION, Reference, Suite
from host.suites.workload import USUAL_RUNTIMES, reference_outputs
from host.workspace.history import PREPARE
from predictor import ModelError
from predictor.readers import model_bytes, model_format

_MARK = b"recorded by lathost, format 1"
_OPTIONAL = """\
# inputs = "samples.npz"   # default: made-up values, the same every time
# max_error = "0.5%"
# max_latency_ms = 20
"""


def write_starter(path: Path, models: Sequence[Path]) -> None:
    if path.exists():
        raise UserError(f"{path} exists already", "Add the models to it, or choose another name.")
    names: dict[str, Path] = {}
    for model in dict.fromkeys(models):
        stem = name = re.sub(r"[^A-Za-z0-9_-]+", "_", model.stem).lower()
        while name in names:
            name = f"{stem}_{len(names)}" if name == stem else f"{name}_"
        names[name] = model
    runtimes = {name: _runtime(model) for name, model in names.items()}
    used = list(dict.fromkeys(runtimes.values()))
    targets = {runtime: "local" if len(used) == 1 else f"local-{runtime}" for runtime in used}
    parts = [f"# Run it: lathost check {_quoted(path.name)}\nversion = {VERSION}\n"]
    parts += [f'[targets.{name}]\ndevice = "local"\nruntime = "{key}"\nthreads = 1\n' for key, name in targets.items()]
    for name, model in names.items():
        same_drive = model.absolute().drive == path.absolute().drive
        place = Path(os.path.relpath(model, path.parent.resolve())) if same_drive else model.absolute()
        expected = _quoted(f"{path.stem}-expected/{name}.npz")
        skipped = [target for runtime, target in targets.items() if runtime != runtimes[name]]
        skip = f"skip = {json.dumps(skipped)}\n" if skipped else ""
        parts.append(f"[models.{name}]\npath = {_quoted(place.as_posix())}\nexpected = {expected}\n{skip}{_OPTIONAL}")
    write_atomically(path, "\n".join(parts))


def _runtime(model: Path) -> str:
    data = model_bytes(model)
    try:
        return USUAL_RUNTIMES.get(model_format(data), "tflite")
    except ModelError as error:
        raise ModelError(f"{model}: {error}") from error


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def record_expected(suite: Suite, replace: bool) -> Iterator[Outcome]:
    """Runs each model that has an `expected` file on the host and writes that file. Yields as each is done."""
    by_file = {cell.model.expected: cell for cell in reversed(suite.cells)}  # of models that share one, the first
    outcomes = {file: Outcome(cell) for file, cell in by_file.items() if file and (replace or not file.exists())}
    load_models(list(outcomes.values()), suite.path.parent)
    with open_device() as host:
        for file, outcome in outcomes.items():
            model = outcome.cell.model
            if not outcome.failed:
                with outcome.guarding(PREPARE):
                    _require_own(file)
                    arrays = reference_outputs(host, Reference(model.path, None, {}), model, outcome.loaded)
                    write_atomically(file, _saved(arrays, file))
            yield outcome


def _require_own(file: Path) -> None:
    """Outputs from elsewhere, such as the training framework, may be the only copy."""
    if file.exists() and not file.read_bytes().endswith(_MARK):
        raise UserError(f"{file} was not written by lathost, so it is left as it is", "Remove it to have it recorded.")


def _saved(arrays: Mapping[str, np.ndarray], file: Path) -> bytes:
    content = io.BytesIO()
    if file.suffix.lower() == ".npy":
        if len(arrays) > 1:
            raise UserError(f"{file} can hold one array, and the model has {len(arrays)} outputs", "Name a .npz file.")
        np.save(content, next(iter(arrays.values())))
        return content.getvalue()
    # Not numpy.savez: an output may be called `file`, and equal outputs should give an equal file for git.
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = _MARK
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED)
    return content.getvalue()
