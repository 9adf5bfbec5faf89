"""Failures that the user can act on."""

from __future__ import annotations


class UserError(Exception):
    """Printed as `error: cause` with the next step below it, never as a traceback."""

    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(f"{cause}\n  {next_step}" if next_step else cause)
