"""Finds what other installed packages add to lathost, by their entry points."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

from host.system.errors import UserError

T = TypeVar("T")


def plugged_in(group: str, kind: type[T], try_out: Callable[[T], object]) -> list[T]:
    """Each entry point is a list. A faulty one stops the command at its start, not in the middle of a sweep."""
    found: list[T] = []
    for point in sorted(entry_points(group=group), key=lambda point: point.name):
        try:
            items = point.load()
            if not isinstance(items, (list, tuple)) or not all(isinstance(item, kind) for item in items):
                raise TypeError(f"it must be a list of {kind.__name__}")
            for item in items:
                try_out(item)
        except Exception as error:  # it is not our code, and may raise anything
            raise UserError(
                f"the plug-in {point.name} ({point.value}) is faulty: {type(error).__name__}: {error}",
                f"Mend it, or run: pip uninstall {point.dist.name if point.dist else point.name}",
            ) from error
        found += items
    return found
