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
from host.models.files import usual_runtime
from host.suites.cell_result import CellResult
from host.suites.runner import load_models
from host.suites.suite import VERSION, Reference, Suite
from host.suites.workload import describe_by_runtime, load_workload, quoted, reference_outputs
from host.system.errors import UserError
from host.system.files import NOTHING, FileKind, require_replaceable, write_output
from host.workspace.history import PREPARE
from predictor.readers import models_at
from protocol import RuntimeOptions

_MARK = b"recorded by lathost, format 1"
# Outputs from elsewhere, such as the training framework, may be the only copy.
_RECORDED = FileKind("outputs that lathost recorded", b"PK", _MARK)
_STARTER = FileKind("empty", NOTHING)  # it is edited by hand, so none is ever replaced
_OPTIONAL = """\
# inputs = "samples.npz"   # default: made-up values, the same every time
# max_error = "0.5%"
# max_latency_ms = 20
"""


def write_starter(path: Path, models: Sequence[Path]) -> None:
    require_replaceable(path, _STARTER)
    names: dict[str, Path] = {}
    for model in dict.fromkeys(Path(inner) for given in models for inner in models_at(given)):
        stem = name = re.sub(r"[^A-Za-z0-9_-]+", "_", model.stem).lower()
        while name in names:
            name = f"{stem}_{len(names)}" if name == stem else f"{name}_"
        names[name] = model
    runtimes = {name: usual_runtime(model) for name, model in names.items()}
    used = list(dict.fromkeys(runtimes.values()))
    targets = {runtime: "local" if len(used) == 1 else f"local-{runtime}" for runtime in used}
    parts = [f"# Run it: lathost check {quoted(path.name)}\nversion = {VERSION}\n"]
    parts += [f'[targets.{name}]\ndevice = "local"\nruntime = "{key}"\nthreads = 1\n' for key, name in targets.items()]
    for name, model in names.items():
        same_drive = model.absolute().drive == path.absolute().drive
        place = Path(os.path.relpath(model, path.parent.resolve())) if same_drive else model.absolute()
        expected = quoted(f"{path.stem}-expected/{name}.npz")
        skipped = [target for runtime, target in targets.items() if runtime != runtimes[name]]
        skip = f"skip = {json.dumps(skipped)}\n" if skipped else ""
        parts.append(f"[models.{name}]\npath = {quoted(place.as_posix())}\nexpected = {expected}\n{skip}{_OPTIONAL}")
    write_output(path, _STARTER, "\n".join(parts))


def record_expected(suite: Suite, replace: bool) -> Iterator[CellResult]:
    """Runs each model that has an `expected` file on the host and writes that file. Yields as each is done."""
    by_file = {cell.model.expected: cell for cell in reversed(suite.cells)}  # of models that share one, the first
    cells = [cell for file, cell in by_file.items() if file and (replace or not file.exists())]
    with open_device() as host:
        for outcome in load_models(cells, suite.path.parent):
            model = outcome.cell.model
            if not outcome.failed and model.expected:
                with outcome.guarding(PREPARE):
                    require_replaceable(model.expected, _RECORDED)
                    workload = load_workload(
                        model, describe_by_runtime(host, RuntimeOptions(usual_runtime(model.path)))
                    )
                    arrays = reference_outputs(host, Reference(model.path, None, {}), model, workload)
                    write_output(model.expected, _RECORDED, _saved(arrays, model.expected))
            yield outcome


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
