"""Virtual environments for the set-up scripts. It needs nothing but Python."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command: object, **environment: str) -> None:
    """Runs a command in the checkout, and stops the script if it fails."""
    code = subprocess.run([str(part) for part in command], cwd=ROOT, env={**os.environ, **environment}).returncode
    if code:
        sys.exit(code)


def environment(name: str, *requirements: object, python: str = sys.executable) -> Path:
    """Makes the environment in the checkout unless it is there, installs into it, and returns its Python."""
    inside = ROOT / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not inside.exists():
        run(python, "-m", "venv", name)
    run(inside, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements)
    return inside
