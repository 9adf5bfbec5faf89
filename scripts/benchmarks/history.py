"""Times `lathost history` on a made-up year: 20 commits a day, each checked in 50 cells."""

from __future__ import annotations

import argparse
import random
import subprocess
from pathlib import Path

from host.workspace import open_database
from host.workspace.database import FILE_NAME
from host.workspace.history import PERFORMANCE, REGRESSED, SIMILAR, CellName, Commit, History, LayerChange, Record
from scripts.benchmarks.common import options
from scripts.benchmarks.common.processes import time_lathost
from scripts.benchmarks.common.tables import Table

COMMITS, MODELS, TARGETS = 365 * 20, 10, 5
START_S, STEP_S = 1_700_000_000, 86_400 // 20
TARGET_S = {"history": 1.0, "history --json": 1.0, "history model3": 1.0, "history --html history.html": 2.0}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_keep(parser, "the repository, its workspace and the dashboard")


def make_commits(folder: Path) -> list[Commit]:
    times = [START_S + number * STEP_S for number in range(COMMITS)]
    stream = "".join(
        f"commit refs/heads/main\ncommitter T <t@example.invalid> {s} +0000\ndata 6\nChange\n" for s in times
    )
    subprocess.run(["git", "init", "-q", "-b", "main"], cwd=folder, check=True)
    subprocess.run(["git", "fast-import", "--quiet"], cwd=folder, input=stream.encode(), check=True)
    hashes = subprocess.check_output(["git", "rev-list", "--reverse", "main"], cwd=folder, text=True).split()
    return [Commit(name, "Change", seconds, False) for name, seconds in zip(hashes, times)]


def fill(workspace: Path, commits: list[Commit]) -> None:
    """Each cell has a few steps in its time. Some are regressions that go unmended for a while."""
    draw = random.Random(0)
    cells = [CellName("suite.toml", f"model{m}", f"board{t}") for m in range(MODELS) for t in range(TARGETS)]
    level, failing = {cell: draw.uniform(2, 80) for cell in cells}, dict.fromkeys(cells, 0)
    layers = (LayerChange("block3/conv", "", "CONV_2D float32 1x56x56x32, 64x3x3x32 -> 1x56x56x64", 1.5),)
    with open_database(workspace) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        history = History(connection, workspace, lambda hashes: set())
        for number, commit in enumerate(commits):
            records = {}
            for cell in cells:
                failing[cell] = draw.randint(20, 400) if draw.random() < 2e-4 else max(failing[cell] - 1, 0)
                improved = draw.random() < 3e-4
                level[cell] *= 0.88 if improved else 1
                change = draw.gauss(0.12 * bool(failing[cell]), 0.006)
                found = Record(
                    None, "", SIMILAR, level[cell] * (1 + change), change, 0.01, 0.01, 0.1, "0" * 32, "0" * 12
                )
                if failing[cell]:
                    found = found._replace(failed_stage=PERFORMANCE, verdict=REGRESSED, message="slower", layers=layers)
                records[cell] = found._replace(is_baseline=improved or not number)
            history.record(commit, records)


def year(args: argparse.Namespace) -> Table:
    folder = options.kept_folder(args)
    workspace = folder / "lathost-workspace"
    fill(workspace, make_commits(folder))
    table = Table(("Step", "Time", "Target", "Writes"))
    stored_mb = (workspace / FILE_NAME).stat().st_size / 1e6
    table.add(f"Storing {COMMITS * MODELS * TARGETS:,} results", "", "", f"{stored_mb:.0f} MB")
    for command, target_s in TARGET_S.items():
        seconds = time_lathost(*command.split(), cwd=folder).seconds
        written = f"{(folder / 'history.html').stat().st_size / 1e6:.2f} MB" if "--html" in command else ""
        table.add(f"`lathost {command}`", f"{seconds:.1f} s", f"{target_s:g} s", written)
        table.require(seconds < target_s, f"`lathost {command}` in {target_s:g} s")
    return table


PARTS = {"year": year}
