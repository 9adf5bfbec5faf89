"""What git says about a folder. Everything works without git, with results in the order of their runs."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from host.workspace.history import Commit

_ANCESTORS = 10_000  # whose dates are looked at, which takes a tenth of a second


def _git(folder: Path, *arguments: str, given: str = "") -> str:
    """Empty if git is missing, or fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, input=given.encode(), capture_output=True)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()


def current_commit(folder: Path) -> Commit:
    described = _git(folder, "log", "-1", "--no-show-signature", "--format=%H %s")
    if not described:
        return Commit("", "", int(time.time()), False)
    name, _, subject = described.partition(" ")
    # A wrong clock or an imported patch dates a commit before its parent.
    dates = _git(folder, "log", f"-{_ANCESTORS}", "--no-show-signature", "--format=%ct").split()
    dirty = bool(_git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
    return Commit(name, subject.strip()[:200], max(map(int, dates), default=0), dirty)


def suite_name(path: Path, workspace: Path) -> str:
    """Its path in the repository, or else from the workspace, so that a moved checkout keeps its history."""
    if _git(path.parent, "rev-parse", "--is-inside-work-tree") == "true":
        return _git(path.parent, "rev-parse", "--show-prefix") + path.name
    same_drive = path.resolve().drive == workspace.resolve().drive
    return Path(
        os.path.relpath(path.resolve(), workspace.resolve().parent) if same_drive else path.resolve()
    ).as_posix()


def other_branches(folder: Path, hashes: Iterable[str]) -> set[str]:
    """Those commits that are known not to lead to the current one. A shallow clone cannot know."""
    if _git(folder, "rev-parse", "--is-shallow-repository") != "false":
        return set()
    listed = "".join(f"{name}\n" for name in hashes)
    return set(_git(folder, "rev-list", "--ignore-missing", "--stdin", given=f"{listed}^HEAD\n").split())
