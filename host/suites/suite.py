"""Reads a suite file into its cells: one for each model on each target."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from host.scoring.outputs import Limits
from host.suites.keys import MODEL_KEYS, SUITE_KEYS, TARGET_KEYS, Misfit, nearest, read_table
from host.system.errors import UserError
from host.system.terminal import printable
from protocol import RuntimeOptions

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
# A thousand models take 200 KB, and ten thousand cells take hours.
MAX_FILE_BYTES = 1 << 20
MAX_CELLS = 10_000


@dataclass(frozen=True)
class TargetEntry:
    name: str
    device: str
    options: RuntimeOptions
    predictor: Path | None = None  # in place of the device


@dataclass(frozen=True)
class Reference:
    """Run on the host, for the outputs that the device should give."""

    model: Path
    runtime: str | None  # by default, the usual one for the model's format
    settings: Mapping[str, str] = field(hash=False)


@dataclass(frozen=True)
class ModelEntry:
    """Equal on all targets, unless its paths or command hold `{target}`."""

    name: str
    path: Path
    convert: tuple[str, ...]
    signature: str | None
    shapes: Mapping[str, tuple[int, ...]] = field(hash=False)
    inputs: Path | None
    expected: Path | None
    reference: Reference | None
    limits: Limits
    warmup: int
    runs: int


@dataclass(frozen=True)
class Cell:
    model: ModelEntry
    target: TargetEntry
    max_latency_ms: float | None


@dataclass(frozen=True)
class Suite:
    path: Path
    cells: tuple[Cell, ...]


def read_suite(path: Path) -> Suite:
    if not path.is_file():
        raise UserError(f"there is no suite file {path}", f"Start one: lathost check {path} --init MODEL...")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of 1 MiB for a suite file", "Name the .toml file, or split it.")
    try:
        return Suite(path, _cells(tomllib.loads(path.read_text("utf-8-sig")), path.parent))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text", "Save the suite file with the encoding UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        shown = path.read_text("utf-8-sig").split("\n")[int(line[1]) - 1].strip()[:100] if line else ""
        hint = 'Text goes in "straight quotes", paths take /, decimals take a point and comments start with #.'
        raise UserError(printable(f"{path} is not valid TOML: {error}{shown and f': {shown!r}'}"), hint) from error
    except Misfit as error:
        raise UserError(printable(f"{path}: {error.args[0]}"), printable(error.args[1])) from error


def _cells(document: dict[str, Any], folder: Path) -> tuple[Cell, ...]:
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise Misfit(f"it has format version {version}, and this lathost reads up to {VERSION}", "Upgrade lathost.")
    top = read_table(document, SUITE_KEYS, "the top of the file")
    if not top.get("models"):
        raise Misfit("it lists no model", 'Add a table such as [models.detector] with path = "detector.tflite".')
    listed = top.get("targets") or {"local": {}}
    if len(listed) * len(top["models"]) > MAX_CELLS:
        raise Misfit(f"it has more cells than the limit of {MAX_CELLS:,}", "Split it into several suites.")
    tables = {name: read_table(table, TARGET_KEYS, f"[targets.{name}]") for name, table in listed.items()}
    targets = [_target(name, keys, folder) for name, keys in tables.items()]
    skipped = {
        (model, name)
        for name, keys in tables.items()
        for model in _known(keys.get("skip", ()), top["models"], f"[targets.{name}] skips the unknown model")
    }
    cells = []
    for name, table in top["models"].items():
        keys = _with_defaults(read_table(table, MODEL_KEYS, f"[models.{name}]"), top.get("defaults", {}))
        unknown = f"[models.{name}] names the unknown target"
        skipped |= {(name, target) for target in _known(keys.get("skip", ()), tables, unknown)}
        typed = keys.get("max_latency_ms", {})
        most = dict(zip(_known(filter(None, typed), tables, unknown), typed.values()))
        for target in targets:
            if (name, target.name) not in skipped:
                cells.append(
                    Cell(_model(name, keys, target.name, folder), target, most.get(target.name, typed.get("")))
                )
    if not cells:
        raise Misfit("its skip lists leave no cell to check", "Shorten them.")
    return tuple(cells)


def _with_defaults(keys: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A model's own `expected` or `reference` replaces either in the defaults."""
    overridden = ("expected", "reference") if keys.keys() & {"expected", "reference"} else ()
    return {key: value for key, value in defaults.items() if key not in overridden} | keys


def _known(names: Iterable[str], known: Collection[str], complaint: str) -> list[str]:
    spellings = {name.lower(): name for name in known}
    found = []
    for name in names:
        if name.lower() not in spellings:
            raise Misfit(f"{complaint} `{name}`", nearest(name, known))
        found.append(name if name in known else spellings[name.lower()])
    return found


def _exclude(keys: Mapping[str, Any], key: str, others: Iterable[str], where: str) -> None:
    for other in others:
        if key in keys and other in keys:
            raise Misfit(f"{where} has both `{key}` and `{other}`", "Remove one.")


def _target(name: str, keys: dict[str, Any], folder: Path) -> TargetEntry:
    _exclude(keys, "cores", ["taskset"], f"[targets.{name}]")
    _exclude(keys, "predictor", ["device", "runtime", "threads", "cores", "taskset", "options"], f"[targets.{name}]")
    cores = keys.get("cores") or keys.get("taskset", ())
    options = RuntimeOptions(keys.get("runtime", "tflite"), keys.get("threads", 1), cores, keys.get("options", {}))
    device = keys.get("device", name)
    predictor = folder / keys["predictor"] if "predictor" in keys else None
    return TargetEntry(name, "local" if device.lower() == "local" else device, options, predictor)


def _model(name: str, keys: dict[str, Any], target: str, folder: Path) -> ModelEntry:
    if "path" not in keys:
        raise Misfit(f"[models.{name}] has no `path`", 'Add one, such as path = "models/detector.tflite".')
    _exclude(keys, "expected", ["reference"], f"[models.{name}]")
    if (unused := keys.keys() & {"max_error", "min_cosine", "min_top1"}) and not keys.keys() & {
        "expected",
        "reference",
    }:
        raise Misfit(
            f"[models.{name}] has `{min(unused)}` and nothing to compare with", "Add `expected` or `reference`."
        )

    def filled(text: str, **more: str) -> str:
        values = {"model": name, "target": target, **more}
        return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)

    path, given = filled(keys["path"]), keys.get("reference")
    reference = None
    if given is not None:
        reference = Reference(folder / filled(given.get("model", path)), given.get("runtime"), given.get("options", {}))
    return ModelEntry(
        name=name,
        path=folder / path,
        convert=tuple(filled(word, path=path) for word in keys.get("convert", ())),
        signature=keys.get("signature"),
        shapes=keys.get("shapes", {}),
        inputs=folder / filled(keys["inputs"]) if "inputs" in keys else None,
        expected=folder / filled(keys["expected"]) if "expected" in keys else None,
        reference=reference,
        limits=Limits(keys.get("max_error"), keys.get("min_cosine"), keys.get("min_top1")),
        warmup=keys.get("warmup", 1),
        runs=keys.get("runs", 3),
    )
