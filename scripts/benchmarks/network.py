"""Real sweeps of an agent on loopback, through a relay that plays a bad network. Linux only.

lag     the kernels that are timed with 20 ms added to each round trip, and without
faults  20 faults during one sweep
"""

from __future__ import annotations

import argparse
import os
import random
import signal
import sqlite3
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from host.system.errors import UserError
from host.system.terminal import say
from host.workspace.database import FILE_NAME
from scripts.benchmarks.common import options
from scripts.benchmarks.common.devices import running_agents
from scripts.benchmarks.common.processes import start_lathost
from scripts.benchmarks.common.tables import Table, percent, yes_or_no
from tests.agents import Relay, RunningAgent, wait_for

ADDED_S = 0.020
LEAST_SHARE = 0.9  # of the kernels and rounds that a sweep gets without the lag
LAG_BUDGET_S, FAULTS_BUDGET_S = 40, 130
REBOOT_S = 4.0
STORING_S = 0.3  # a batch that has just ended may be on its way into the workspace for this long

Fault = tuple[str, Callable[[], None]]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_budget(parser, f"{LAG_BUDGET_S}s for lag, and {FAULTS_BUDGET_S}s for faults")


def start_sweep(spec: str, folder: Path, budget_s: float) -> subprocess.Popen:
    return start_lathost("sweep", spec, f"--budget={budget_s}s", "--workspace", folder, "-o", folder / "p.json")


def query(folder: Path, sql: str) -> list[tuple]:
    try:
        with closing(sqlite3.connect(f"file:{folder / FILE_NAME}?mode=ro", timeout=30, uri=True)) as workspace:
            return workspace.execute(sql).fetchall()
    except sqlite3.OperationalError:  # not made yet
        return []


def kernels_and_rounds(spec: str, folder: Path, budget_s: float) -> tuple[int, int]:
    if start_sweep(spec, folder, budget_s).wait():
        raise UserError(f"the sweep of {spec} failed", "Its own message is above.")
    sql = "SELECT count(DISTINCT trial), count(*) FROM rounds JOIN trials ON id = trial WHERE role = 'kernel'"
    kernels, rounds = query(folder, sql)[0]
    say(f"It timed {kernels:,} kernels in {rounds:,} rounds.")
    return kernels, rounds


def lag(args: argparse.Namespace) -> Table:
    budget_s = args.budget or LAG_BUDGET_S
    with running_agents() as (agent,), Relay(agent.port, ADDED_S) as relay:
        direct = kernels_and_rounds(agent.spec, args.scratch / "direct", budget_s)
        lagged = kernels_and_rounds(relay.spec, args.scratch / "lagged", budget_s)
    shares = [with_lag / without for with_lag, without in zip(lagged, direct)]
    table = Table(("Added to each round trip", "Kernels", "Rounds", "Target"))
    table.add(f"{ADDED_S * 1e3:.0f} ms", *map(percent, shares), percent(LEAST_SHARE))
    table.require(min(shares) >= LEAST_SHARE, f"{LEAST_SHARE:.0%} as many kernels and rounds over a slow link")
    return table


def list_faults(agent: RunningAgent, relay: Relay, sweep: subprocess.Popen) -> list[Fault]:
    def restart(down_s: float = 0.0) -> None:
        agent.kill()
        time.sleep(down_s)
        agent.start()

    def reboot() -> None:
        relay.mute()  # a board that loses power closes nothing
        restart(REBOOT_S)

    def signal_worker(number: int) -> None:
        wait_for(lambda: agent.worker() or sweep.poll() is not None)  # an agent has no worker once the sweep is over
        if worker := agent.worker():
            os.kill(worker, number)

    return [
        *[("link cut", relay.cut), ("agent killed", restart)] * 4,
        *[("worker killed", lambda: signal_worker(signal.SIGKILL))] * 5,
        *[("worker stopped", lambda: signal_worker(signal.SIGSTOP))] * 4,
        ("link silent", relay.mute),
        *[("reboot", reboot)] * 2,
    ]


def stored_rounds(folder: Path) -> dict[int, tuple]:
    return {row[0]: row for row in query(folder, "SELECT rowid, trial, samples FROM rounds")}


def stores_more(sweep: subprocess.Popen, folder: Path) -> bool:
    """Waits until the sweep has stored samples again, or has ended."""
    count = len(stored_rounds(folder))

    def has_moved_on() -> bool:
        time.sleep(STORING_S)
        return len(stored_rounds(folder)) > count or sweep.poll() is not None

    wait_for(has_moved_on, timeout_s=300)
    return sweep.poll() is None


def faults(args: argparse.Namespace) -> Table:
    folder, rng = args.scratch / "faults", random.Random(0)
    seen: dict[int, tuple] = {}
    sprung = 0
    with running_agents() as (agent,), Relay(agent.port) as relay:
        sweep = start_sweep(relay.spec, folder, args.budget or FAULTS_BUDGET_S)
        planned = list_faults(agent, relay, sweep)
        rng.shuffle(planned)
        for name, spring in planned:
            if not stores_more(sweep, folder):
                break
            time.sleep(rng.random())
            seen |= stored_rounds(folder)
            spring()
            sprung += 1
            say(f"Fault {sprung}: {name}, with {len(seen):,} rounds stored.")
            time.sleep(STORING_S)
        has_finished = sweep.wait() == 0
    final = stored_rounds(folder)
    lost = sum(final.get(row) != content for row, content in seen.items())
    blamed = query(folder, "SELECT error FROM trials WHERE error LIKE '%process was%' OR error LIKE '%not finish%'")
    table = Table(("Faults", "Finished unattended", "Stored rounds lost", "Kernels blamed for a fault"), labels=0)
    table.add(sprung, yes_or_no(has_finished), f"{lost:,} of {len(seen):,}", len(blamed))
    table.require(sprung == len(planned), f"all {len(planned)} faults fall within the sweep")
    table.require(has_finished and len(final) > len(seen), "the sweep goes on after the last fault, and finishes")
    table.require(not lost and not blamed, "no round is lost, and no kernel is blamed")
    return table


PARTS = {"lag": lag, "faults": faults}
