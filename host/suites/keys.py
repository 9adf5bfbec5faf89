"""The keys of a suite file, each with the function that reads its value or says, as a ValueError, what it must be."""

from __future__ import annotations

import difflib
import math
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

from host.system.units import core_list, percentage
from protocol.limits import MAX_RUNS

Keys = Mapping[str, Callable[[Any], Any]]


class Misfit(Exception):
    """A fault in a suite file: its cause and the next step."""


def nearest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, 1, 0.6)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(known)}."


def read_table(table: object, keys: Keys, where: str) -> dict[str, Any]:
    """Letter case does not matter in a key, nor does `-` for `_`."""
    if not isinstance(table, dict):
        raise Misfit(f"{where} must be a table of keys", f"Its keys are: {', '.join(keys)}.")
    values = {}
    for typed, value in table.items():
        key = typed.strip().lower().replace("-", "_")
        if key not in keys:
            raise Misfit(f"{where} has the unknown key `{typed}`", nearest(key, keys))
        if key in values:
            raise Misfit(f"{where} has the key `{key}` twice", "Remove one.")
        try:
            values[key] = keys[key](value)
        except ValueError as error:
            raise Misfit(f"`{typed}` in {where} is {str(value)[:80]!r}", f"It must be {error}.") from error
    return values


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text in quotes")
    if not value.isprintable():
        raise ValueError("written with / or in 'single quotes', since \\ starts an escape in \"double quotes\"")
    return value.strip()


def _path(value: object) -> str:
    return _text(value).replace("\\", "/")


def _names(value: object) -> tuple[str, ...]:
    names = re.split("[,;]", value) if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError('a list of names, such as ["a", "b"]')
    return tuple(name.strip() for name in names if name.strip())


def _count(value: object) -> int:
    if not re.fullmatch(r"\d{1,7}", str(value)) or int(str(value)) > MAX_RUNS:
        raise ValueError(f"a whole number from 0 to {MAX_RUNS}")
    return int(str(value))


def _number(value: object, most: float, wanted: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?(e[-+]?\d+)?", str(value)) or not 0 < float(str(value)) <= most:
        raise ValueError(wanted)
    return float(str(value))


def _milliseconds(value: object) -> dict[str, float]:
    """By target. The name "" stands for every target."""
    wanted = "a number of milliseconds, or one for each target, such as { pi4 = 30, local = 2.5 }"
    return {
        name: _number(ms, math.inf, wanted) for name, ms in (value if isinstance(value, dict) else {"": value}).items()
    }


def _cores(value: object) -> tuple[int, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).replace(" ", "")
    try:
        return core_list(text)
    except ValueError as error:
        raise ValueError('a list of cores, such as [2, 3] or "4-7"') from error


def _mask(value: object) -> tuple[int, ...]:
    """In quotes only: to taskset 10 is hexadecimal, and to TOML it is not."""
    if not isinstance(value, str) or not re.fullmatch(r"(0x)?[0-9a-f]{1,256}", value.lower()) or not int(value, 16):
        raise ValueError('a hexadecimal mask in quotes, such as "f0"')
    return tuple(core for core in range(4 * len(value)) if int(value, 16) >> core & 1)


def _settings(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or any(isinstance(each, (dict, list, bool)) for each in value.values()):
        raise ValueError('the runtime\'s settings as text, such as { xnnpack = "off" }')
    return {name: str(each).lower() if name == "xnnpack" else str(each) for name, each in sorted(value.items())}


def _shapes(value: object) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, sizes in (value if isinstance(value, dict) else {"": value}).items():
        text = "x".join(map(str, sizes)) if isinstance(sizes, list) else str(sizes).lower()
        if not re.fullmatch(r"\d{1,9}(x\d{1,9})*", text) or math.prod(map(int, text.split("x"))) > 2**30:
            raise ValueError("a shape of up to 2^30 values for each input, such as { input = [1, 224, 224, 3] }")
        shapes[name] = tuple(map(int, text.split("x")))
    return shapes


def _command(value: object) -> tuple[str, ...]:
    wanted = 'one program and its arguments, such as ["python", "export.py", "{path}"]; there is no shell'
    if isinstance(value, str):
        words = shlex.shlex(value, posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""  # a backslash is part of a path
        try:
            value = list(words)
        except ValueError as error:
            raise ValueError(wanted) from error
        if {"&&", "||", "|", ";", ">", ">>", "<"} & set(value):
            raise ValueError(wanted)
    if not isinstance(value, list) or not value or not all(isinstance(w, str) and "\0" not in w for w in value):
        raise ValueError(wanted)
    return tuple(value)


def _reference(value: object) -> dict[str, Any]:
    keys: Keys = {"model": _path, "runtime": lambda name: _text(name).lower(), "options": _settings}
    return read_table({"model": value} if isinstance(value, str) else value, keys, "a `reference`")


def _named_tables(value: object) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(each, dict) for each in value.values()):
        raise ValueError("tables with names, each headed like [models.detector] or [targets.pi4]")
    return value


TARGET_KEYS: Keys = {
    "device": _text,
    "predictor": _path,
    "runtime": lambda name: _text(name).lower(),
    "threads": _count,
    "cores": _cores,
    "taskset": _mask,
    "options": _settings,
    "skip": _names,
}
MODEL_KEYS: Keys = {
    "path": _path,
    "convert": _command,
    "signature": _text,
    "shapes": _shapes,
    "inputs": _path,
    "expected": _path,
    "reference": _reference,
    "max_error": percentage,
    "min_cosine": lambda value: _number(value, 1, "a number above 0 and up to 1, such as 0.999"),
    "min_top1": percentage,
    "warmup": _count,
    "runs": _count,
    "max_latency_ms": _milliseconds,
    "skip": _names,
}
SUITE_KEYS: Keys = {
    "version": _count,
    "targets": _named_tables,
    "models": _named_tables,
    "defaults": lambda table: read_table(table, MODEL_KEYS, "[defaults]"),
}
