"""The predictor file: JSON in, checked values out, and back. docs/format.md specifies it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from typing import Any, Callable, Union

from .context import Cache, Context
from .errors import NewerFormatError, PredictorFileError
from .fusion import FORMS, VERDICTS, FusionRule
from .latency import Correction, KernelModel, Region, Split, TimedLayers, Tree
from .target import Target, stored_target

FORMAT = "lathost-predictor"
VERSION = 1

# A sweep writes about 200 KB, 100 regions and 150 terms a family at most, in a tree 12 deep.
MAX_FILE_BYTES = 8 << 20
MAX_TREE_DEPTH = 40
MAX_TERMS = 1024
MAX_REGIONS = 1024
MAX_QUANTITIES = 64  # that one family reads; an operator has 25 at most
MAX_CACHES = 32
MAX_EVIDENCE_DEPTH = 16
MAX_NUMBER = 1e18  # products of such numbers with a kernel's quantities stay finite

_TERM = re.compile(r"([a-z_]+(:[1-9][0-9]{0,8})?( |$)){0,8}")


def read_predictor_file(path: Union[str, os.PathLike[str]]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PredictorFileError(
            f"{os.fspath(path)}: {error.strerror}\n  Check the path, or run: lathost sweep"
        ) from error


def is_predictor_file(path: str) -> bool:
    """Whether the file means to be a predictor, damaged or not. A pipe is left unread."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        head = file.read(64)
        # Without its zero bytes, the ASCII in UTF-16 reads as UTF-8 does.
        is_object = head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
        return is_object and f'"{FORMAT}"'.encode() in (head + file.read(MAX_FILE_BYTES)).replace(b"\0", b"")


class _Damage(Exception):
    """Collects the path to the bad value on its way up."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, ""


Check = Callable[[Any], Any]


def _at(container: Any, key: Any, check: Check) -> Any:
    try:
        if isinstance(container, dict) and key not in container:
            raise _Damage("is missing")
        return check(container[key])
    except _Damage as damage:
        damage.path = (f"[{key}]" if isinstance(key, int) else f".{key[:80]}") + damage.path
        raise


def _typed(kind: type, name: str) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise _Damage(f"must be {name}")
        return value

    return check


def _signed(value: Any) -> float:
    if type(value) not in (int, float) or not -MAX_NUMBER <= value <= MAX_NUMBER:
        raise _Damage("must be a finite number")
    return value


def _number(value: Any) -> float:
    if _signed(value) < 0:
        raise _Damage("must not be negative")
    return value


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise _Damage(problem)


def _int(value: Any) -> int:
    _require(_number(value) == int(value), "must be whole")
    return int(value)


_text, _object, _array = _typed(str, "text"), _typed(dict, "an object"), _typed(list, "a list")
_bool = _typed(bool, "true or false")


def _list(check: Check) -> Check:
    return lambda value: tuple([_at(value, index, check) for index in range(len(_array(value)))])


def _map(check: Check) -> Check:
    return lambda value: {key: _at(value, key, check) for key in _object(value)}


def _optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def _fields(value: Any, **checks: Check) -> dict[str, Any]:
    return {name: _at(_object(value), name, check) for name, check in checks.items()}


def _present(value: Any, **checks: Check) -> dict[str, Any]:
    """Those of these optional fields that the object has."""
    return _fields(value, **{name: check for name, check in checks.items() if name in _object(value)})


def _target(value: Any) -> Target:
    texts = dict.fromkeys(
        ("device", "board", "cpu", "arch", "runtime", "package", "runtime_version", "model_format"), _text
    )
    rest = {"power_mode": _optional(_text), "max_frequency_khz": _optional(_int), "threads": _int}
    optional = _present(value, channel_block=_int, channels_last=_bool)
    return stored_target({**_fields(value, **texts, **rest, cores=_list(_int), settings=_map(_text)), **optional})


def _rule(value: Any) -> FusionRule:
    evidence = {"alone_ms": _list(_signed), "together_ms": _signed, "saving": _list(_signed), "rounds": _int}
    rule = FusionRule(**_fields(value, pattern=_list(_text), keeps=_int, form=_text, verdict=_text, **evidence))
    _require(rule.verdict in VERDICTS, f"has a verdict other than {', '.join(VERDICTS)}")
    _require(0 <= rule.keeps < len(rule.pattern), "keeps an operator outside its pattern")
    _require(len(rule.pattern) > 1, "must have at least two operators in its pattern")
    _require(rule.form in FORMS, f"has a form other than {', '.join(FORMS)}")
    _require(len(rule.saving) in (0, 3), "must give its saving as low, median and high")
    return rule


def _cache(value: Any) -> Cache:
    cache = Cache(**_fields(value, **dict.fromkeys(Cache._fields, _number)))
    _require(cache.bytes >= 1, "must hold at least one byte")
    return cache


def _context(value: Any) -> Context:
    numbers = dict.fromkeys(("invoke_ms", "interval_base", "interval_per_spread"), _number)
    fields = _fields(value, **numbers, kernel_ms=_signed, caches=_list(_cache))
    context = Context(**fields, **_present(value, launch_ms=_number, by_kind=_bool, traffic_bytes_per_ms=_number))
    _require(len(context.caches) <= MAX_CACHES, f"has more than {MAX_CACHES} caches")
    return context


def _term(value: Any) -> str:
    _require(_TERM.fullmatch(_text(value)), "must be quantities, each with an optional :tile, between spaces")
    return value


def _range(value: Any) -> tuple[float, ...]:
    bounds = _list(_number)(value)
    _require(len(bounds) == 2 and bounds[0] <= bounds[1], "must be a lowest and a highest value")
    return bounds


def _correction(value: Any) -> tuple[tuple[float, ...], Correction]:
    key, sizes, factors = _fields(value, match=_list(_number), bytes=_list(_number), factors=_list(_number)).values()
    _require(
        len(sizes) == len(factors) > 0 and list(sizes) == sorted(sizes), "must have rising bytes, a factor for each"
    )
    return key, Correction(sizes, factors)


def _layers(value: Any) -> TimedLayers:
    layers = TimedLayers(**_fields(value, quantities=_list(_text), rows=_list(_list(_number))))
    _require(all(len(row) == len(layers.quantities) + 2 for row in layers.rows), "has a row that misfits")
    return layers


def _kernel(value: Any) -> KernelModel:
    terms = _at(_object(value), "terms", _list(_term))
    _require(len(terms) <= MAX_TERMS, f"has more than {MAX_TERMS} terms")
    leaves: list[Region] = []

    def tree(node: Any, depth: int = 0) -> Tree:
        _require(depth <= MAX_TREE_DEPTH and len(leaves) < MAX_REGIONS, "is in too large a tree")
        if isinstance(node, list):
            _require(len(node) == 4, "must be a quantity, a threshold and two branches")
            below, above = (_at(node, side, lambda child: tree(child, depth + 1)) for side in (2, 3))
            return Split(_at(node, 0, _text), _at(node, 1, _signed), below, above)
        region = Region(**_fields(node, terms=_list(_int), ns=_list(_number), spread=_number))
        _require(len(region.terms) == len(region.ns), "must have one coefficient for each term")
        _require(all(0 <= index < len(terms) for index in region.terms), "names a term that is not listed")
        leaves.append(region)
        return region

    fields = _fields(value, tree=tree, swept=_map(_range), samples=_int, error=_number, scale=_number)
    if "corrections" in value:
        fields.update(_fields(value, corrected_by=_list(_text), corrections=lambda v: dict(_list(_correction)(v))))
        fields.update(_present(value, layers=_layers, corrected_only=_bool))
    model = KernelModel(terms, **fields)
    _require(len(model.names) <= MAX_QUANTITIES, f"reads more than {MAX_QUANTITIES} quantities")
    _require(all(len(key) == len(model.corrected_by) for key in model.corrections), "has a correction that misfits")
    return model


def _slowdown(value: Any) -> float:
    _require(_signed(value) >= 1, "must be at least 1")
    return value


def _finite(value: Any, depth: int = 0) -> Any:
    if isinstance(value, (dict, list)):
        _require(depth < MAX_EVIDENCE_DEPTH, "is nested too deeply")
        for key in value if isinstance(value, dict) else range(len(value)):
            _at(value, key, lambda inner: _finite(inner, depth + 1))
    return _signed(value) if type(value) in (int, float) else value


def parse_predictor(text: Union[str, bytes], source: str) -> dict[str, Any]:
    """The arguments of a Predictor."""
    remedy = "Copy it again, or refit it: lathost fit"
    if len(text) > MAX_FILE_BYTES:
        raise PredictorFileError(
            f"{source} is over {MAX_FILE_BYTES >> 20} MiB, too large for a predictor\n  Check the path."
        )
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise PredictorFileError(f"{source} is not a lathost predictor\n  Make one: lathost sweep")
        version = _at(document, "version", _int)
        if version > VERSION:
            cause = f"{source} has format version {version}, and this lathost reads up to {VERSION}"
            raise NewerFormatError(f"{cause}\n  Upgrade lathost.")
        _at(document, "version", lambda value: _require(value >= 1, "must be at least 1"))
        parts = {"target": _target, "kernels": _map(_kernel), "fusions": _list(_rule), "context": _context}
        return _fields(document, **parts, hot_slowdown=_optional(_slowdown), evidence=lambda v: _finite(_object(v)))
    except (ValueError, RecursionError) as error:
        raise PredictorFileError(f"{source} is not a predictor: it is not complete JSON\n  {remedy}") from error
    except _Damage as damage:
        raise PredictorFileError(f"{source} is damaged: {damage.path[1:]} {damage.problem}\n  {remedy}") from None


def _tree_json(tree: Tree) -> Any:
    if isinstance(tree, Region):
        return tree._asdict()
    return [tree.quantity, tree.at_most, _tree_json(tree.below), _tree_json(tree.above)]


def _kernel_json(model: KernelModel) -> dict[str, Any]:
    entry = {name: getattr(model, name) for name in ("samples", "error", "scale", "swept", "terms")}
    entry["tree"] = _tree_json(model.tree)
    if model.corrections:
        entry["corrected_by"] = model.corrected_by
        entry["corrections"] = [{"match": key, **found._asdict()} for key, found in model.corrections.items()]
        entry.update(layers=model.layers._asdict(), corrected_only=model.corrected_only)
    return entry


def predictor_text(predictor: Any) -> str:
    """Takes an object with the fields that `parse_predictor` gives.

    There is one line for each section and each family, so that the file can be read and compared.
    """

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)

    context = {**dataclasses.asdict(predictor.context), "caches": [each._asdict() for each in predictor.context.caches]}
    families = ",\n".join(
        f"{compact(name)}:{compact(_kernel_json(model))}" for name, model in predictor.kernels.items()
    )
    sections = {
        "format": compact(FORMAT),
        "version": compact(VERSION),
        "target": compact(dataclasses.asdict(predictor.target)),
        "hot_slowdown": compact(predictor.hot_slowdown),
        "context": compact(context),
        "evidence": compact(predictor.evidence),
        "fusions": compact([dataclasses.asdict(rule) for rule in predictor.fusions]),
        "kernels": f"{{\n{families}\n}}",
    }
    return "{\n" + ",\n".join(f'"{name}":{text}' for name, text in sections.items()) + "\n}\n"
