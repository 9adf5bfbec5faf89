"""Sweeps under bad conditions, and scores the result on the everyday models.

    LATHOST_CORPUS=FOLDER python -m scripts.sweep_conditions slow|competing|pair [--budget 5m]

slow       a default sweep of this machine as it would be if all it did took 30 times as long, on simulated time
competing  a sweep while another process takes the measured core for a third of the time, in bursts of seconds
pair       kernels collected from two identical simulated boards, against one, in real time
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from host.devices import open_device
from host.measuring.targets import target_of
from host.measuring.validation import ValidationRow, summarize, validate
from host.sweeping.sweep import SweepSetup, sweep
from host.system.units import duration_s
from host.workspace import Series, open_database
from host.workspace.trials import KERNEL
from protocol import Job, Result, RuntimeOptions
from tests.simulated import SimulatedDevice, SlowedDevice, bench_of

SLOWDOWN = 30


def everyday() -> list[tuple[str, Path]]:
    return [(path.stem, path) for path in sorted(Path(os.environ["LATHOST_CORPUS"], "models/everyday").iterdir())]


@contextmanager
def scratch_bench(devices: Sequence) -> Iterator[SweepSetup]:
    options = devices[0].resolve(RuntimeOptions())
    with tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as connection:
        yield SweepSetup(devices, options, Series(connection, target_of(devices[0], options)))


def show(rows: Sequence[ValidationRow]) -> None:
    print(f"everyday: {summarize(rows)}; misses: {', '.join(row.model for row in rows if not row.hit) or 'none'}")


def slow(budget_s: float | None) -> None:
    with open_device() as real, tempfile.TemporaryDirectory() as folder, open_database(Path(folder)) as connection:
        device = SlowedDevice(real, SLOWDOWN)
        predictor = sweep(bench_of(device, connection), budget_s)
        own = predictor.evidence["networks"]
        print(f"{device.seconds / 60:.1f} simulated minutes; its own mean error on networks: {own['mean_error']:.1%}")
        show(validate(predictor, device, everyday()))


def compete(core: int) -> None:
    os.sched_setaffinity(0, [core])
    while True:
        busy_s = random.uniform(1, 5)
        until = time.monotonic() + busy_s
        while time.monotonic() < until:
            bytearray(1 << 22)  # it spoils the caches too
        time.sleep(2 * busy_s)


def competing(budget_s: float | None) -> None:
    with open_device() as device, scratch_bench([device]) as bench:
        code = f"from scripts.sweep_conditions import compete; compete({bench.options.cores[0]})"
        with subprocess.Popen([sys.executable, "-c", code]) as rival:
            try:
                predictor = sweep(bench, budget_s)
            finally:
                rival.kill()
        show(validate(predictor, device, everyday()))


class RealTimeBoard(SimulatedDevice):
    """A board that takes 10 ms to load a model and 1 ms to run any."""

    def run(self, options: RuntimeOptions, jobs: Sequence[Job], wait_for_cool: bool = True) -> list[Result]:
        time.sleep(0.013 * len(jobs))
        return [Result(job.id, (10**6, 10**6), 10**7, 10**6, 13 * 10**6) for job in jobs]


def pair(budget_s: float | None) -> None:
    counts = []
    for names in ("a", "ab"):
        with scratch_bench([RealTimeBoard(spec=name) for name in names]) as bench:
            sweep(bench, budget_s or 40)
            counts.append(sum(bench.series.counts(KERNEL).values()))
    print(f"one board: {counts[0]} kernels; two: {counts[1]}, or {counts[1] / counts[0]:.2f} times as many")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("condition", choices=("slow", "competing", "pair"))
    parser.add_argument("--budget", type=duration_s)
    args = parser.parse_args()
    {"slow": slow, "competing": competing, "pair": pair}[args.condition](args.budget)
