"""Installs what the tests need into .venv-* folders, then runs ruff, mypy and pytest.

Any arguments go to the main run of pytest, and the other runs are then left out.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from installing.environments import environment, run

# Tests that need one of these programs skip without it. Each is given with its Debian package.
PROGRAMS = {"chromium": "chromium", "node": "nodejs", "ip": "iproute2", "gcc": "gcc", "git": "git"}
PACKAGES = ("device_agent", "host", "predictor", "protocol")
AGENT_TESTS = ("tests/test_agent_jobs.py", "tests/test_agent_hardware.py")


def install_programs() -> None:
    missing = [package for program, package in PROGRAMS.items() if not shutil.which(program)]
    if missing and shutil.which("apt-get") and os.geteuid() == 0:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", *missing, DEBIAN_FRONTEND="noninteractive")
    elif missing:
        print(f"Some tests will be skipped without: {', '.join(missing)}")


def find_python(*versions: str) -> str | None:
    """The first of these versions that is on the PATH or among pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in versions:
        for found in (*sorted(pyenv.glob(f"versions/{version}.*/bin/python")), shutil.which(f"python{version}")):
            if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
                return str(found)
    return None


def for_old_runtime(name: str, versions: tuple[str, ...], *requirements: str) -> Path | None:
    """tflite-runtime exists for Linux and Python 3.8 to 3.11 only. CI must not pass without it."""
    python = find_python(*versions) if sys.platform == "linux" else None
    if python:
        return environment(name, "tflite-runtime", "numpy<2", "msgpack", *requirements, python=python)
    message = f"The tests on tflite-runtime need Linux and Python {' or '.join(versions)}"
    if os.environ.get("CI"):
        sys.exit(f"error: {message}")
    print(f"{message}, and are left out.")
    return None


def checked_environment() -> Path:
    """The main one, once ruff and mypy have passed in it."""
    python = environment(".venv-test", "--editable", ".[test,onnx,onnxruntime,openvino]")
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check", "--quiet")
    run(python, "-m", "mypy")
    # The tests start hundreds of processes, and each would compile the source anew where Python may not cache it.
    run(python, "-m", "compileall", "-q", *PACKAGES)
    return python


def other_environments() -> tuple[Path, Path | None, Path | None]:
    """For the quantiser, which pins an older LiteRT than users get; for tflite-runtime; and for a board's Python."""
    host_needs = "pytest", "cryptography", "zeroconf", "tflite", "tqdm"
    return (
        environment(".venv-tune", "--editable", ".[tune]", "pytest"),
        for_old_runtime(".venv-tflite-runtime", ("3.10", "3.11"), *host_needs),
        for_old_runtime(".venv-board", ("3.8",)),
    )


def main(arguments: list[str]) -> None:
    # Installing runs side by side. The tests do not, since many of them time something.
    with ThreadPoolExecutor() as pool:
        programs = pool.submit(install_programs)
        others = None if arguments else pool.submit(other_environments)
        python = checked_environment()
    programs.result()
    if others:
        tune, old, board = others.result()
        run(tune, "-m", "pytest", "-q", "tests/test_tune.py")
        if old:
            run(old, "-m", "pytest", "-q", *AGENT_TESTS)
        if board:
            os.environ["LATHOST_BOARD_PYTHON"] = str(board)
    run(python, "-m", "pytest", "-q", "-rs", *arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
