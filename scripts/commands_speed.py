"""Times each command as a whole process, on a usual input and on one ten times as large.

    python -m scripts.commands_speed PREDICTOR WORKSPACE

Both must come from one sweep of this machine. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from host.networks.zoo import architecture
from host.system.terminal import print_table
from host.workspace.database import FILE_NAME
from predictor import Graph, Network
from protocol import piece_bytes
from tests.files import write_model

ROOT = Path(__file__).parent.parent
LARGE_WORKSPACE_KERNELS = 200_000


def save(graph: Graph, path: Path) -> None:
    """Made-up weights are zeros, and take no room on the disk."""
    with path.open("wb") as file:
        for piece in write_model(graph, "tflite"):
            file.write(piece) if isinstance(piece, bytes) else file.seek(piece_bytes(piece), os.SEEK_CUR)


def chain(layers: int, width: int) -> Graph:
    net = Network()
    x = net.input(1, width)
    for index in range(layers):
        x = net.dense(x, width + index % 97, "relu")
    return net.graph(x)


def enlarge(workspace: Path) -> None:
    """Stores the sweep's trials again and again, as repeated sweeps would."""
    with closing(sqlite3.connect(workspace / FILE_NAME)) as db, db:
        last, kernels = db.execute("SELECT max(id), sum(role = 'kernel') FROM trials").fetchone()
        for copy in range(1, -(-LARGE_WORKSPACE_KERNELS // kernels)):
            values = copy * last, last
            db.execute(
                "INSERT INTO trials SELECT id + ?, sweep, role, source, error, graphs FROM trials "
                "WHERE id <= ? AND role != 'probe'",
                values,
            )
            columns = "batch, samples, reference_ns, disturbed, cost_ns"
            db.execute(f"INSERT INTO rounds SELECT trial + ?, {columns} FROM rounds WHERE trial <= ?", values)


def timed(command: str, folder: Path) -> tuple[float, float]:
    """Seconds and peak megabytes: the best of up to five runs."""
    runs: list[tuple[float, float]] = []
    while len(runs) < 5 and sum(seconds for seconds, _ in runs) < 2:
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-m", "host", *command.split()],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"lathost {command} failed")
        runs.append((time.monotonic() - started, usage.ru_maxrss / 1024))
    return min(runs)


# Each command with its target in seconds, if it has one.
COMMANDS = {
    "--help": 0.15,
    "fusions p.json": None,
    "bundle -o agent.pyz": None,
    "predict p.json 4MB.tflite": 0.4,
    "predict p.json 4MB.tflite --layers": None,
    "predict p.json 1000-ops.tflite": None,
    "predict p.json 10000-ops.tflite": None,
    "predict p.json 10000-ops.tflite --layers": None,
    "predict p.json 500MB.tflite": None,
    "report p.json 4MB.tflite -o r.html": None,
    "report p.json 10000-ops.tflite -o r.html": None,
    "bench 4MB.tflite": None,
    "bench 4MB.tflite --layers": None,
    "bench 500MB.tflite": None,
    "validate p.json 4MB.tflite": None,
    "sweep -o p.json --workspace cut --for 4MB.tflite": None,
    "fit --workspace one-sweep -o f.json": 10,
    "fit --workspace 200000-kernels -o f.json": 10,
    "export --workspace one-sweep -o e.csv": None,
    "export --workspace 200000-kernels -o e.csv": None,
}


def main(predictor: str, workspace: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(predictor, folder / "p.json")
        shutil.copytree(workspace, folder / "one-sweep")
        enlarge(shutil.copytree(workspace, folder / "200000-kernels"))
        models = {"1000-ops": chain(1000, 16), "10000-ops": chain(10_000, 16), "500MB": chain(30, 2030)}
        for name, graph in {"4MB": architecture("mobilenet-v2", "int8"), **models}.items():
            save(graph, folder / f"{name}.tflite")
        results = {command: timed(command, folder) for command in COMMANDS}
    rows = [
        (c, f"{s:.2f} s", f"{mb:.0f} MB", f"{COMMANDS[c]} s" if COMMANDS[c] else "") for c, (s, mb) in results.items()
    ]
    print_table(("lathost ...", "time", "memory", "target"), rows, right=(1, 2, 3))
    return int(any(target and results[command][0] > target for command, target in COMMANDS.items()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
