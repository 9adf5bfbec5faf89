"""Times each command as a whole process, on a usual input and on one ten times as large."""

from __future__ import annotations

import argparse
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from host.networks.zoo import architecture
from host.workspace.database import FILE_NAME
from predictor import Graph, Network
from scripts.benchmarks.common import options
from scripts.benchmarks.common.model_files import save
from scripts.benchmarks.common.processes import time_lathost
from scripts.benchmarks.common.tables import Table

LARGE_WORKSPACE_KERNELS = 200_000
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
    "predict p.json 10000-ops.tflite --on-chip 64K": None,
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


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser)
    options.add_workspace(parser, required=True)
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the commands that contain this")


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


def speed(args: argparse.Namespace) -> Table:
    folder = args.scratch
    shutil.copyfile(args.predictor, folder / "p.json")
    shutil.copytree(args.workspace, folder / "one-sweep")
    enlarge(shutil.copytree(args.workspace, folder / "200000-kernels"))
    save(architecture("mobilenet-v2", "int8"), folder / "4MB.tflite")
    save(chain(1000, 16), folder / "1000-ops.tflite")
    save(chain(10_000, 16), folder / "10000-ops.tflite")
    save(chain(30, 2030), folder / "500MB.tflite")
    table = Table(("`lathost ...`", "Time", "Memory", "Target"))
    for command, target_s in COMMANDS.items():
        if args.only in command:
            seconds, peak_mb = time_lathost(*command.split(), cwd=folder)
            table.add(f"`{command}`", f"{seconds:.2f} s", f"{peak_mb:.0f} MB", f"{target_s} s" if target_s else "")
            table.require(not target_s or seconds <= target_s, f"`lathost {command}` in {target_s} s")
    return table


PARTS = {"speed": speed}
