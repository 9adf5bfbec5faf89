"""Reads a table of `model,latency_ms` rows, as people type it or a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from host.system.errors import UserError
from host.system.terminal import printable, say

MOST_MODELS = 5000
_MOST_BYTES = 16 << 20
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines: a title and a few notes may stand above it
# Column names without their case, spaces and punctuation.
_COLUMNS = {"model": "model", "latencyms": "latency_ms", "shape": "shape"}
_LEAST_MS, _MOST_MS = 1e-4, 1e8

# Cells without their case, spaces and punctuation: what stands for no value, and what heads a row of sums.
_NO_VALUE = {"", "na", "nan", "none", "null"}
_SUMMARIES = {"total", "totals", "grandtotal", "subtotal", "sum", "average", "avg", "mean", "median"}
_MILLISECONDS = {"ms", "msec", "inms", "millisecond", "milliseconds"}
_OTHER_UNITS = r"(in)?((n|u|\u00b5|\u03bc)?s(ec)?|(nano|micro)?seconds?|fps)"
_MOST_NAMED = 10  # of the rows that are left out

_PLAIN = r"(\d+{0}?\d*|{0}\d+)(e[+-]?\d+)?"
_GROUPED = r"[1-9]\d{{0,2}}({1}\d{{3}})+({0}\d*)?"


Row = tuple[str, dict[str, str]]  # the file and line, and the cells by their columns' names


class Timing(NamedTuple):
    model: Path
    shape: str  # as `--shape` takes them, between spaces
    latency_ms: float
    where: str  # the file and line, for messages


def read_timings(path: Path) -> list[Timing]:
    """One for each model, with the median of its rows."""
    separator, rows = _rows(path)
    rows = _timed_rows(rows, path.parent)
    if not rows:
        raise UserError(
            f"{path} has no rows with a model and its time", "Add one for each model, such as: model.tflite,12.5"
        )
    marks = _decimal_marks([row["latency_ms"] for _, row in rows], separator)
    found: dict[tuple[Path, str], list[Timing]] = {}
    for where, row in rows:
        if "\0" in row["model"]:
            raise UserError(f"{where}: the model's path is missing", "Fill it in, or remove the row.")
        model = path.parent / row["model"].replace("\\", "/")
        shape = "" if _bare(row.get("shape", "")) in _NO_VALUE else row["shape"]
        timing = Timing(model, shape, _milliseconds(row["latency_ms"], marks, where), where)
        found.setdefault((model.resolve(), timing.shape), []).append(timing)
        if len(found) > MOST_MODELS:
            raise UserError(f"{path} lists more than {MOST_MODELS:,} models", "Keep a varied few hundred of them.")
    return [same[0]._replace(latency_ms=statistics.median(t.latency_ms for t in same)) for same in found.values()]


def _timed_rows(rows: list[Row], folder: Path) -> list[Row]:
    """Without the rows that time no model, which are named on the terminal."""
    reasons = [_why_left_out(where, cells, folder) for where, cells in rows]
    notes = [f"{where} is left out: {reason}" for (where, _), reason in zip(rows, reasons) if reason]
    for note in notes[:_MOST_NAMED]:
        say(printable(note))
    if unnamed := [where.rpartition(" ")[2] for (where, _), reason in zip(rows, reasons) if reason][_MOST_NAMED:]:
        say(f"So are lines {', '.join(unnamed)}.")
    return [row for row, reason in zip(rows, reasons) if not reason]


def _why_left_out(where: str, cells: dict[str, str], folder: Path) -> str | None:
    model, latency = cells["model"], _bare(cells["latency_ms"])
    if latency in _MILLISECONDS:
        return "it gives units"
    if re.fullmatch(_OTHER_UNITS, latency):
        raise UserError(f"{where}: it gives the times in {cells['latency_ms']}", "Convert them to milliseconds.")
    if _bare(model) in _NO_VALUE:
        return "it names no model"
    if _bare(model) in _SUMMARIES and not (folder / model).is_file():
        return f"{model} is not a model"
    return f"{model[:200]} has no time" if latency in _NO_VALUE else None


def _bare(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UserError(f"{path} is larger than {_MOST_BYTES >> 20} MiB", "Check the path.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text", 'Save it again as "CSV UTF-8".') from error


def _rows(path: Path) -> tuple[str, list[Row]]:
    """The separator is the one that makes a header of one of the first lines."""
    lines = io.StringIO(_text(path), newline=None).readlines()
    try:
        for start, line in enumerate(lines[:_HEADER_WITHIN], 1):
            for separator in _SEPARATORS:
                names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
                if "model" in names and "latency_ms" in names:
                    return separator, list(_below(path, lines, start, separator, names))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV table: {error}", "Check its quotation marks.") from error
    raise UserError(
        f"{path} has no header with the columns model and latency_ms",
        "Start it with the line: model,latency_ms  (times in other units must be converted)",
    )


def _names(cells: list[str]) -> list[str]:
    return [_COLUMNS.get(_bare(cell), cell.strip()) for cell in cells]


def _below(path: Path, lines: list[str], start: int, separator: str, names: list[str]) -> Iterator[Row]:
    for name in _COLUMNS.values():
        if names.count(name) > 1:
            raise UserError(f"{path} has more than one column named {name}", "Remove or rename the others.")
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells, where = [cell.strip() for cell in row], f"{path}, line {start + reader.line_num}"
        if not any(cells) or (cells[0].startswith("#") and cells[0] != "#N/A") or _names(cells) == names:
            continue
        if any(cells[len(names) :]) or _spills(names, cells, separator):
            raise UserError(
                f"{where}: it has more cells than the header has names",
                f"Write decimals with a point, and put quotation marks around a path that holds {separator!r}.",
            )
        yield where, dict(zip(names, cells + [""] * len(names)))


def _spills(names: list[str], cells: list[str], separator: str) -> bool:
    """Whether the decimals of `12,5` seem to have landed in a column with no name."""
    after = names.index("latency_ms") + 1
    return separator == "," and names[after : after + 1] == [""] and "".join(cells[after : after + 1]).isdigit()


def _reading(text: str, mark: str) -> float | None:
    """The number if its decimal mark is `mark`, and any other mark groups thousands."""
    text = re.sub(r"\s*ms$", "", text.lower()).removeprefix("+")
    grouping = rf"[{'.' if mark == ',' else ','}\s'\u2019]"
    patterns = (pattern.format(re.escape(mark), grouping) for pattern in (_PLAIN, _GROUPED))
    if len(text) > 40 or not re.fullmatch("|".join(patterns), text):
        return None
    return float(re.sub(grouping, "", text).replace(",", "."))


def _decimal_marks(texts: list[str], separator: str) -> set[str]:
    """The marks that the column may be using. `1.234` alone is a decimal unless semicolons hint at another custom."""
    readable = [[mark for mark in ".," if _reading(text, mark) is not None] for text in texts]
    certain = {marks[0] for marks in readable if len(marks) == 1}
    return certain or ({"."} if separator != ";" and not any("," in text for text in texts) else {".", ","})


def _milliseconds(text: str, marks: set[str], where: str) -> float:
    readings = sorted({ms for mark in marks if (ms := _reading(text, mark)) is not None})
    if len(readings) > 1:
        raise UserError(
            f"{where}: {printable(text)} could be {readings[0]:g} ms or {readings[1]:g} ms",
            "Write it with no thousands mark and, if it has three decimals, add a fourth.",
        )
    if not readings or not _LEAST_MS <= readings[0] <= _MOST_MS:
        raise UserError(
            f"{where}: {text[:40]!r} is not a latency", "Give milliseconds above 0, such as 12.5, or remove the row."
        )
    return readings[0]
