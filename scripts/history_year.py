"""Times `lathost history` on a made-up year: 20 commits a day, each checked in 50 cells.

python scripts/history_year.py [--keep DIR]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from host.workspace import open_database
from host.workspace.history import PERFORMANCE, REGRESSED, SIMILAR, CellName, Commit, History, LayerChange, Record

ROOT = Path(__file__).parents[1]
COMMITS, MODELS, TARGETS = 365 * 20, 10, 5
START_S, STEP_S = 1_700_000_000, 86_400 // 20
TARGET_S = {"history": 1.0, "history --json": 1.0, "history model3": 1.0, "history --html history.html": 2.0}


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


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it")
    keep, passed = parser.parse_args().keep, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        fill(folder / "lathost-workspace", make_commits(folder))
        size = (folder / "lathost-workspace" / "workspace.sqlite").stat().st_size
        print(f"{COMMITS * MODELS * TARGETS:,} results in {size / 1e6:.0f} MB")
        for command, target_s in TARGET_S.items():
            seconds = []
            for _ in range(3):
                started, environment = time.perf_counter(), {**os.environ, "PYTHONPATH": str(ROOT)}
                words = [sys.executable, "-m", "host", *command.split()]
                subprocess.run(words, cwd=folder, env=environment, capture_output=True, check=True)
                seconds.append(time.perf_counter() - started)
            print(f"lathost {command}: {min(seconds):.2f} s (target {target_s:g})")
            passed &= min(seconds) < target_s
        print(f"the dashboard is {(folder / 'history.html').stat().st_size / 1e6:.2f} MB")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
