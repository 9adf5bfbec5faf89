"""Sweeps devices that take 5 s to compile each model, for 20 simulated minutes, and scores the result.

chips  the simulated accelerators of tests/accelerator.py
local  this machine's own TFLite, with real timings and 5 s added to each load
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace

from host.devices import Device, open_device
from host.measuring.validation import ValidationRow, summarize, validate, well_known
from host.sweeping.sweep import sweep
from host.system.terminal import say
from protocol import Job, Result, RuntimeOptions
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.devices import scratch_setup
from scripts.benchmarks.common.scores import figures_of, list_misses
from scripts.benchmarks.common.tables import Table, percent
from tests.accelerator import CHIPS, SimulatedAccelerator
from tests.simulated import SlowedDevice

LEAST_HITS = 0.85
COMPILE_S = 5.0
BUDGET_S = 1200
HEADER = ("Device", "Hits", "In each sweep", "Everyday", "Generated", "Mean error", "Interval holds")

Validated = tuple[list[ValidationRow], list[ValidationRow]]  # the everyday models and the generated ones


class SlowToLoad(SlowedDevice):
    """Bursts are cut to a tenth, and charged in full, to keep the real time short."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, 1)

    def run(self, options: RuntimeOptions, jobs: Sequence[Job], wait_for_cool: bool = True) -> list[Result]:
        short = [replace(job, burst_ms=job.burst_ms / 10, warmup_ms=job.warmup_ms / 10) for job in jobs]
        results = [
            replace(result, total_ns=result.total_ns + round((COMPILE_S + job.burst_ms / 1e3) * 1e9))
            for job, result in zip(jobs, self.device.run(options, short))
        ]
        self.spend(sum(result.total_ns for result in results) / 1e9)
        return results


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", action="append", choices=CHIPS, help="only this one (default: all)")
    parser.add_argument("--seeds", type=int, metavar="N", help="sweeps of each device (default: 3, and 1 of local)")
    parser.add_argument("--verbose", action="store_true", help="list the misses")
    options.add_budget(parser, "20m")


def sweep_and_validate(swept: Device, measured: Device, seed: int, args: argparse.Namespace) -> Validated:
    models = corpus.everyday()
    started = time.process_time()
    with scratch_setup([swept], clock=swept.clock) as setup:
        predictor = sweep(setup, args.budget or BUDGET_S, seed=seed)
    say(f"Seed {seed} took {swept.seconds:.0f} s on the device and {time.process_time() - started:.0f} s of host CPU.")
    everyday = validate(predictor, measured, models)
    generated = validate(predictor, measured, list(well_known(predictor).items()))
    if args.verbose:
        say(f"Its misses: {list_misses(everyday + generated)}")
    return everyday, generated


def add_device(table: Table, name: str, sweeps: Sequence[Validated]) -> float:
    """Adds its row, and returns its share of hits."""
    everyday = [row for rows, _ in sweeps for row in rows]
    generated = [row for _, rows in sweeps for row in rows]
    overall = figures_of(everyday + generated)
    by_sweep = ", ".join(percent(summarize(first + second).hits) for first, second in sweeps)
    by_set = percent(summarize(everyday).hits), percent(summarize(generated).hits)
    error = percent(overall.mean_error, 1)
    table.add(f"`{name}`", percent(overall.hits, 1), by_sweep, *by_set, error, percent(overall.holds))
    return overall.hits


def chips(args: argparse.Namespace) -> Table:
    table = Table(HEADER)
    for chip in args.chip or CHIPS:
        sweeps = []
        for seed in range(args.seeds or 3):
            device = SimulatedAccelerator(chip, COMPILE_S, seed=seed)
            device.is_local = True  # the host then waits for each result, so that a seed always gives the same sweep
            sweeps.append(sweep_and_validate(device, device, seed, args))
        hits = add_device(table, chip, sweeps)
        table.require(hits >= LEAST_HITS, f"at least {LEAST_HITS:.0%} hits on {chip}")
    return table


def local(args: argparse.Namespace) -> Table:
    with open_device() as device:
        sweeps = [sweep_and_validate(SlowToLoad(device), device, seed, args) for seed in range(args.seeds or 1)]
    table = Table(HEADER)
    add_device(table, "local", sweeps)
    return table


PARTS = {"chips": chips, "local": local}
DEFAULT_PARTS = ("chips",)
