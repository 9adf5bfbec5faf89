"""Dataclasses to msgpack arrays and back. Their annotations are the schema, and every value is held to it."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Any, Callable, Union, get_args, get_origin, get_type_hints

import msgpack

from protocol.messages import MESSAGES

Check = Callable[[Any], Any]
_CODES = {kind: code for code, kind in enumerate(MESSAGES)}


class ProtocolError(Exception):
    """The peer sent something that this protocol does not allow."""


def pack(message: object) -> bytes:
    return msgpack.packb((_CODES[type(message)], message), default=_flatten)


def unpack(payload: bytes | bytearray) -> Any:
    try:
        code, fields = msgpack.unpackb(payload, use_list=False, max_ext_len=0)
        if type(code) is not int or not 0 <= code < len(MESSAGES):
            raise ValueError("unknown kind")
        return _check_for(MESSAGES[code])(fields)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed message ({error})") from None


def _flatten(value: Any) -> Any:
    if hasattr(value, "__dataclass_fields__"):
        return tuple(vars(value).values())
    # Sizes and bounds are often numpy's scalars.
    return value.item()


@functools.lru_cache(maxsize=None)
def _check_for(hint: Any) -> Check:
    """Builds the check once per type: looking at annotations per value would cost more than a small kernel."""
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record(hint)
    if origin is tuple:
        return _sequence(args[0])
    if origin is dict:
        return _mapping(_check_for(args[0]), _check_for(args[1]))
    if origin is Union:
        return _one_of(args)
    return _number if hint is float else _exactly(hint)


def _exactly(kind: type) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise TypeError(f"expected {kind.__name__}")
        return value

    return check


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise TypeError("expected a finite number")
    return value


def _record(kind: type) -> Check:
    hints = get_type_hints(kind)
    names, checks = tuple(hints), tuple(map(_check_for, hints.values()))

    def check(value: Any) -> Any:
        if type(value) is not tuple or len(value) != len(names):
            raise TypeError(f"expected the {len(names)} fields of {kind.__name__}")
        # Three times as fast as a frozen dataclass's own __init__.
        record: Any = object.__new__(kind)
        vars(record).update(zip(names, [check_field(field) for check_field, field in zip(checks, value)]))
        return record

    return check


def _sequence(item: Any) -> Check:
    check_item = _check_for(item)

    def check(value: Any) -> Any:
        if type(value) is not tuple:
            raise TypeError("expected an array")
        if item is int and operator.countOf(map(type, value), int) == len(value):
            return value  # samples come by the thousand
        return tuple(map(check_item, value))

    return check


def _mapping(check_key: Check, check_value: Check) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not dict:
            raise TypeError("expected a map")
        return {check_key(key): check_value(item) for key, item in value.items()} if value else value

    return check


def _one_of(choices: tuple[Any, ...]) -> Check:
    """Records in a union are told apart by their number of fields, other values by their type."""
    checks = {len(dataclasses.fields(c)) if dataclasses.is_dataclass(c) else c: _check_for(c) for c in choices}
    if float in checks:
        checks[int] = _number

    def check(value: Any) -> Any:
        chosen = checks.get(len(value) if type(value) is tuple else type(value))
        if chosen is None:
            raise TypeError("a value of the wrong type")
        return chosen(value)

    return check
