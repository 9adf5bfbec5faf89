"""Real sweeps over a bad network. Linux only.

python scripts/boards_sweep.py lag [BUDGET]     kernels timed with 20 ms added to each round trip, and without
python scripts/boards_sweep.py faults [BUDGET]  20 faults during one sweep
"""

import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from agents import ROOT, Relay, RunningAgent, wait_for

from host.workspace.database import FILE_NAME

ADDED_S = 0.020
REBOOT_S = 4.0


def start_sweep(spec: str, folder: Path, budget: str) -> subprocess.Popen[bytes]:
    options = ["--budget", budget, "--workspace", str(folder), "-o", str(folder / "p.json")]
    command = [sys.executable, "-m", "host", "sweep", spec, *options]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def query(folder: Path, sql: str) -> list[tuple]:
    try:
        with closing(sqlite3.connect(f"file:{folder / FILE_NAME}?mode=ro", timeout=30, uri=True)) as workspace:
            return workspace.execute(sql).fetchall()
    except sqlite3.OperationalError:  # not made yet
        return []


def lag(agent: RunningAgent, folder: Path, budget: str = "60s") -> bool:
    counts = []
    with Relay(agent.port, ADDED_S) as relay:
        for name, spec in (("loopback", agent.spec), ("20 ms", relay.spec)):
            if start_sweep(spec, folder / name, budget).wait():
                return False
            sql = "SELECT count(DISTINCT trial), count(*) FROM rounds JOIN trials ON id = trial WHERE role = 'kernel'"
            ((timed, bursts),) = query(folder / name, sql)
            counts.append((timed, bursts))
            print(f"{name}: {timed} kernels in {bursts} rounds")
    # How often a kernel is retaken depends on the machine's noise, so the rounds are the steadier figure.
    kernels, rounds = (lagged / direct for direct, lagged in zip(*counts))
    print(f"{kernels:.1%} as many kernels and {rounds:.1%} as many rounds (target 90%)")
    return min(kernels, rounds) >= 0.9


def faults(agent: RunningAgent, folder: Path, budget: str = "130s") -> bool:
    def restart(down_s: float = 0.0) -> None:
        agent.kill()
        time.sleep(down_s)
        agent.start()

    def reboot() -> None:
        relay.mute()  # a board that loses power closes nothing
        restart(REBOOT_S)

    def signal_worker(number: int) -> None:
        os.kill(wait_for(agent.worker), number)

    def stored() -> dict[int, tuple]:
        return {row[0]: row for row in query(folder, "SELECT rowid, trial, samples FROM rounds")}

    with Relay(agent.port) as relay:
        kinds = [("link cut", relay.cut), ("agent killed", restart)] * 4
        kinds += [("worker killed", lambda: signal_worker(signal.SIGKILL))] * 5
        kinds += [("worker stopped", lambda: signal_worker(signal.SIGSTOP))] * 4
        kinds += [("link silent", relay.mute), ("reboot", reboot), ("reboot", reboot)]
        rng, seen, sprung = random.Random(0), {}, 0
        rng.shuffle(kinds)
        sweep = start_sweep(relay.spec, folder, budget)
        for name, spring in kinds:
            # Each fault waits until the sweep has stored samples again since the one before.
            count = len(stored())
            wait_for(lambda count=count: time.sleep(0.3) or len(stored()) > count or sweep.poll() is not None, 300)
            if sweep.poll() is not None:
                break
            time.sleep(rng.random())
            seen |= stored()
            spring()
            sprung += 1
            print(f"fault {sprung}: {name}, with {len(seen)} rounds stored", flush=True)
            time.sleep(0.3)  # a batch that had just ended may still be on its way into the workspace
        status = sweep.wait()
    final = stored()
    lost = sum(final.get(row) != content for row, content in seen.items())
    blamed = query(folder, "SELECT error FROM trials WHERE error LIKE '%process was%' OR error LIKE '%not finish%'")
    print(f"{sprung} faults: exit status {status}, {lost} of {len(seen)} stored rounds lost, {len(final)} in the end")
    print(f"{len(blamed)} kernels were blamed for a fault")
    return sprung == 20 and status == 0 and lost == 0 and len(final) > len(seen) and not blamed


def main() -> int:
    benchmark = {"lag": lag, "faults": faults}.get(sys.argv[1] if sys.argv[1:] else "")
    if benchmark is None:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, RunningAgent(Path(folder, "agent")) as agent:
        os.environ["LATHOST_PAIRING_CODE"] = agent.code
        return int(not benchmark(agent, Path(folder), *sys.argv[2:3]))


if __name__ == "__main__":
    sys.exit(main())
