"""Sweeps under other conditions than the usual ones.

sweeps  one sweep for each --case, scored on the everyday models
pair    the kernels that two identical simulated boards collect in real time, against one
"""

from __future__ import annotations

import argparse
import os
import random
import sys
import time
from collections.abc import Sequence

from host.devices import Device, open_device
from host.measuring.validation import validate
from host.sweeping.runner import Clock
from host.sweeping.sweep import sweep
from host.system.terminal import format_duration, say
from host.workspace.trials import KERNEL
from predictor import Predictor
from protocol import Job, Result, RuntimeOptions
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.devices import scratch_setup
from scripts.benchmarks.common.processes import start_python
from scripts.benchmarks.common.scores import figures_of, list_misses
from scripts.benchmarks.common.tables import Table, percent
from tests.simulated import SimulatedDevice, SlowedDevice

SLOWDOWN = 30
SHORT_BUDGET_S, COMPETING_BUDGET_S, PAIR_BUDGET_S = 60, 200, 40

Swept = tuple[str, Predictor, Device]  # the condition in words, its predictor, and the device to validate that on


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", action="append", choices=CASES, help="only this one (default: all that can run)")
    options.add_agent_python(parser, "a Python with another TFLite runtime, for the case `runtime`")
    options.add_budget(parser, "each case's own")


def swept(device: Device, budget_s: float | None, threads: int = 1, clock: Clock | None = None) -> Predictor:
    with scratch_setup([device], threads, clock) as setup:
        return sweep(setup, budget_s)


def short(device: Device, budget_s: float | None) -> Swept:
    return "A short budget", swept(device, budget_s or SHORT_BUDGET_S), device


def threads(device: Device, budget_s: float | None) -> Swept:
    return "Two threads", swept(device, budget_s, threads=2), device


def runtime(device: Device, budget_s: float | None) -> Swept:
    predictor = swept(device, budget_s)
    return f"{predictor.target.package} {predictor.target.runtime_version}", predictor, device


def slow(device: Device, budget_s: float | None) -> Swept:
    slowed = SlowedDevice(device, SLOWDOWN)
    return f"A simulated device {SLOWDOWN} times slower", swept(slowed, budget_s, clock=slowed.clock), slowed


def compete(core: int) -> None:
    """Takes the core for a third of the time, in bursts of seconds, until it is killed."""
    os.sched_setaffinity(0, [core])
    while True:
        busy_s = random.uniform(1, 5)
        until = time.monotonic() + busy_s
        while time.monotonic() < until:
            bytearray(1 << 22)  # it spoils the caches too
        time.sleep(2 * busy_s)


def competing(device: Device, budget_s: float | None) -> Swept:
    core = device.resolve(RuntimeOptions()).cores[0]
    with start_python("-c", f"from {__name__} import compete; compete({core})") as rival:
        try:
            predictor = swept(device, budget_s or COMPETING_BUDGET_S)
        finally:
            rival.kill()
    return "Another process on the measured core for a third of the time", predictor, device


CASES = {"short": short, "threads": threads, "runtime": runtime, "slow": slow, "competing": competing}


def sweeps(args: argparse.Namespace) -> Table:
    models = corpus.everyday()
    table = Table(("Condition", "Swept for", "Hits", "Within 5%", "Mean error"))
    for case in args.case or [case for case in CASES if case != "runtime" or args.agent_python]:
        python = args.agent_python if case == "runtime" and args.agent_python else sys.executable
        with open_device(python=python) as device:
            title, predictor, measured = CASES[case](device, args.budget)
            rows = validate(predictor, measured, models)
        own_error = percent(predictor.evidence["networks"]["mean_error"], 1)
        say(f"{title}: its own mean error on networks is {own_error}. Its misses: {list_misses(rows)}")
        found = figures_of(rows)
        shares = percent(found.hits), percent(found.within_5), percent(found.mean_error, 1)
        table.add(title, format_duration(predictor.evidence["swept_s"]), *shares)
    return table


class RealTimeBoard(SimulatedDevice):
    """A board that takes 10 ms to load a model and 1 ms to run any."""

    def run(self, options: RuntimeOptions, jobs: Sequence[Job], wait_for_cool: bool = True) -> list[Result]:
        time.sleep(0.013 * len(jobs))
        return [Result(job.id, (10**6, 10**6), 10**7, 10**6, 13 * 10**6) for job in jobs]


def kernels_collected(board_names: Sequence[str], budget_s: float) -> int:
    with scratch_setup([RealTimeBoard(spec=name) for name in board_names]) as setup:
        sweep(setup, budget_s)
        return sum(setup.series.counts(KERNEL).values())


def pair(args: argparse.Namespace) -> Table:
    one, two = (kernels_collected(names, args.budget or PAIR_BUDGET_S) for names in (["a"], ["a", "b"]))
    say(f"One board collected {one:,} kernels, and two {two:,}.")
    table = Table(("Boards", "Kernels, against one board"))
    table.add("Two", f"{two / one:.1f} times as many")
    return table


PARTS = {"sweeps": sweeps, "pair": pair}
