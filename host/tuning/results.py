"""What tuning leaves in its folder: the models, a JSON file and a page with the table and the plots."""

from __future__ import annotations

import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from host.pages.charts import Axis, Point, Series, chart
from host.pages.markup import folded, grid, note, page, section, table, tag
from host.scoring.outputs import format_share
from host.system.errors import UserError
from host.system.files import ANYTHING, NOTHING, FileKind, require_replaceable, write_atomically
from host.system.terminal import format_bytes, format_ms
from host.tuning.space import LATENCY, PRECISIONS
from host.tuning.tune import Tuned, Variant
from predictor import Target

VERSION = 1
JSON_NAME, PAGE_NAME = "tune.json", "tune.html"
RIGHT = range(1, 10)


def earlier_results(folder: Path, model: Path) -> list[Path]:
    """The models that the last tuning of this one wrote here. Raises if any other file would be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file", "Name a folder with -o.")
    listed: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError):
        earlier = json.loads((folder / JSON_NAME).read_bytes())
        if earlier["original"]["file"] == model.name:
            listed = {JSON_NAME, PAGE_NAME, *(each["file"] for each in earlier["models"])}
    numbered = rf"{re.escape(model.stem)}-\d+\.tflite"
    models = [path for path in folder.glob("*.tflite") if re.fullmatch(numbered, path.name)]
    for path in (folder / JSON_NAME, folder / PAGE_NAME, *models):
        # The earlier JSON vouches for the files that it lists, whatever they hold.
        kind = FileKind(f"from an earlier tuning of {model.name}", ANYTHING if path.name in listed else NOTHING)
        require_replaceable(path, kind)
    return models


def _named(tuned: Tuned, model: Path) -> dict[str, Variant]:
    return {model.name: tuned.original} | {f"{model.stem}-{n}.tflite": v for n, v in enumerate(tuned.variants, 1)}


def header(tuned: Tuned) -> tuple[str, ...]:
    error = "error" if tuned.accuracy is None else "top-1 loss"
    return ("file", "measured", "predicted", "speed", "size", error, *PRECISIONS)


def rows(tuned: Tuned, model: Path) -> list[list[object]]:
    """The last columns count operators."""
    found: list[list[object]] = []
    for name, each in _named(tuned, model).items():
        counts = Counter(layer.precision for layer in each.layers)
        times = [format_ms(each.measured_ms), format_ms(each.predicted_ms)]
        speed = f"{tuned.original.measured_ms / each.measured_ms:.2f}x"
        error = "original" if each is tuned.original else format_share(round(each.error, 6))
        found.append([name, *times, speed, format_bytes(len(each.model)), error, *(counts[p] for p in PRECISIONS)])
    return found


def conclusion(tuned: Tuned, model: Path) -> str:
    budget, best, original = tuned.budget, tuned.best, tuned.original
    limits = f"{format_share(budget.max_error)} {header(tuned)[5]}"
    limits += f" and {format_bytes(budget.max_bytes)}" if budget.max_bytes < float("inf") else ""
    if best:
        speed, size = original.measured_ms / best.measured_ms, len(best.model) / len(original.model)
        return (
            f"Best within {limits}: {model.stem}-1.tflite, at {speed:.2f} times the speed and {size:.0%} of the size."
        )
    if len(original.model) > budget.max_bytes:
        return f"No mix stays within {limits}. Allow more error or a larger file."
    wanted, other = ("faster", "smaller") if budget.goal == LATENCY else ("smaller", "faster")
    consolation = f" The files written are only {other}." if tuned.variants else ""
    return f"Nothing beats the original: no mix within {limits} is {wanted}.{consolation}"


def method(tuned: Tuned) -> str:
    calibration, search, held_out = tuned.samples
    accuracy = "" if tuned.accuracy is None else f", where the original's top-1 accuracy is {tuned.accuracy:.1%}"
    if tuned.accuracy is not None and held_out * tuned.budget.max_error < 3:  # the rule of three
        accuracy += f"; so few cannot rule out a loss of up to {min(3 / held_out, 1):.1%}"
    return (
        f"{calibration} samples calibrated and {search} guided a search of {len(tuned.tried)} mixes. "
        f"Errors are from {held_out} others{accuracy}."
    )


def as_json(tuned: Tuned, model: Path, target: Target) -> dict[str, Any]:
    original, *variants = (
        {
            "file": name,
            **{key: getattr(each, key) for key in ("measured_ms", "predicted_ms", "error")},
            "size_bytes": len(each.model),
            "layers": [layer._asdict() for layer in each.layers],
        }
        for name, each in _named(tuned, model).items()
    )
    return {
        "version": VERSION,
        "runtime": target.runtime,
        "goal": tuned.budget.goal,
        "metric": "mean relative error" if tuned.accuracy is None else "top-1 loss",
        "max_error": tuned.budget.max_error,
        "samples": dict(zip(("calibration", "search", "held_out"), tuned.samples)),
        "best": variants[0]["file"] if tuned.best else None,
        "original": original,
        "models": variants,
    }


def as_page(tuned: Tuned, model: Path, target: Target) -> str:
    named = _named(tuned, model)
    error_axis = Axis(f"{header(tuned)[5]} (%)", zero=True)
    near = [trial for trial in tuned.tried if trial.error.value <= 2 * tuned.budget.max_error]

    def plot(title: str, unit: str, goal: str, scale: float) -> object:
        original, *written = (
            Point(100 * each.error, each.cost(goal) * scale, name, str(number or ""))
            for number, (name, each) in enumerate(named.items())
        )
        tried = [Point(100 * trial.error.value, trial.cost(goal) * scale) for trial in near]
        heights = [point.y for point in (original, *written, *tried)]
        limit = [Point(100 * tuned.budget.max_error, height) for height in (0, max(heights))]
        series = [
            Series("tried (predicted)" if goal == LATENCY else "tried", tried, colour="muted"),
            Series("budget", limit, "dashed", "bad"),
            Series("original", [original], colour="c1"),
            Series("written", written, colour="c0"),
        ]
        return chart(title, series, error_axis, Axis(unit, zero=True))

    by_layer = (
        [tag("span", layers[0].name, class_="name"), layers[0].operator, *(layer.precision for layer in layers)]
        for layers in zip(*(each.layers for each in named.values()))
    )
    columns = ("layer", "operator", "original", *range(1, len(named)))
    return page(
        f"Precisions for {model.name}",
        note(f"On {target}"),
        section(
            "The Pareto set",
            tag("p", conclusion(tuned, model)),
            table(header(tuned), rows(tuned, model), RIGHT),
            note(f"The last four columns count operators. {method(tuned)}"),
            grid(plot("Latency", "ms", LATENCY, 1), plot("Size", "KiB", "size", 1 / 1024)),
            folded("Each layer's precision", table(columns, by_layer)),
        ),
    )


def write_results(tuned: Tuned, model: Path, target: Target, folder: Path) -> bool:
    """Whether they were written. A tuning that found no model leaves those of an earlier one in place."""
    earlier = earlier_results(folder, model)
    if earlier and not tuned.variants:
        return False
    models = {folder / name: variant.model for name, variant in list(_named(tuned, model).items())[1:]}
    described = json.dumps(as_json(tuned, model, target), indent=1)
    write_atomically({**models, folder / JSON_NAME: described, folder / PAGE_NAME: as_page(tuned, model, target)})
    for path in set(earlier) - set(models):  # it was made for another budget
        path.unlink()
    return True
