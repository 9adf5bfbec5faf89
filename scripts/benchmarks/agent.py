"""The agent's own costs, and what strangers can do to it. Each part starts an agent on loopback. Linux only.

overhead   the cost of one small job beyond its runs
idle       the memory of an idle agent, and the size of its bundle
strangers  the change in timings while a stranger floods it
fuzz       seeded malformed frames from strangers
"""

from __future__ import annotations

import argparse
import os
import subprocess
import time
from collections.abc import Sequence
from statistics import median

from host.devices import Device, open_device
from host.devices.bundle import bundle
from protocol import Job, RuntimeOptions
from scripts.benchmarks.common.devices import running_agents
from scripts.benchmarks.common.processes import start_python
from scripts.benchmarks.common.tables import Table, signed, yes_or_no
from tests.agents import one_operator, quick_jobs
from tests.frames import pester

OPTIONS = RuntimeOptions()
MOST_MEMORY_MB = 50
MOST_BUNDLE_KB = 100
MOST_CHANGE = 0.03


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--frames", type=int, default=100_000, metavar="N", help="for fuzz (default: 100,000)")


def overhead_ns(device: Device, jobs: Sequence[Job]) -> tuple[int, int, int]:
    """For all the jobs together: loading, the worker's other work beside the runs, and the wire."""
    started = time.perf_counter_ns()
    results = device.run(OPTIONS, jobs)
    wall_ns = time.perf_counter_ns() - started
    worker_ns = sum(result.total_ns for result in results)
    load_ns = sum(result.load_ns for result in results)
    runs_ns = sum(result.first_run_ns + sum(result.samples_ns) for result in results)
    return load_ns, worker_ns - load_ns - runs_ns, wall_ns - worker_ns


def overhead(_: argparse.Namespace) -> Table:
    jobs = [Job(number, one_operator(size=1024 + number), max_runs=10) for number in range(500)]
    with running_agents() as (agent,), open_device(agent.spec) as device:
        batches = [overhead_ns(device, jobs) for _ in range(9)]
    table = Table(("To load", "To fill, check and free", "Wire and codec"), labels=0)
    table.add(*(f"{median(column) / len(jobs) / 1e3:.0f} µs" for column in zip(*batches)))
    return table


def idle(_: argparse.Namespace) -> Table:
    table = Table(("What", "Size", "Target"))
    with running_agents() as (agent,):
        with open_device(agent.spec) as device:
            device.run(OPTIONS, quick_jobs(500))
        time.sleep(2)
        memory_mb = agent.memory_bytes() / 1e6
        table.require(agent.worker() is None, "an idle agent keeps no worker")
    bundle_kb = len(bundle()) / 1e3
    table.add("The idle agent, resident", f"{memory_mb:.0f} MB", f"{MOST_MEMORY_MB} MB")
    table.add("The bundle", f"{bundle_kb:.0f} KB", f"{MOST_BUNDLE_KB} KB")
    table.require(memory_mb < MOST_MEMORY_MB, f"an idle agent in under {MOST_MEMORY_MB} MB")
    table.require(bundle_kb < MOST_BUNDLE_KB, f"a bundle of under {MOST_BUNDLE_KB} KB")
    return table


def medians_ns(device: Device, jobs: Sequence[Job]) -> list[float]:
    return [median(result.samples_ns) for result in device.run(OPTIONS, jobs)]


def strangers(_: argparse.Namespace) -> Table:
    """Alternates quiet and flooded seconds. The flood comes from another core, as it would from another machine."""
    jobs = [Job(number, one_operator(size=200_000), burst_ms=10) for number in range(100)]
    quiet, flooded = [], []
    with running_agents() as (agent,), open_device(agent.spec) as device:
        flood = f"from tests.frames import pester; print(flush=True); pester({agent.port}, 10**9, 0)"
        for _ in range(5):
            quiet += medians_ns(device, jobs)
            with start_python("-c", flood, stdout=subprocess.PIPE) as stranger:
                try:
                    os.sched_setaffinity(stranger.pid, device.info.cores[:1])
                    stranger.stdout.readline()
                    flooded += medians_ns(device, jobs)
                finally:
                    stranger.kill()
    change = median(flooded) / median(quiet) - 1
    table = Table(("Change in the median timing", "Target"), labels=0)
    table.add(signed(change), f"within {MOST_CHANGE:.0%}")
    table.require(abs(change) < MOST_CHANGE, f"a flood changes timings by under {MOST_CHANGE:.0%}")
    return table


def fuzz(args: argparse.Namespace) -> Table:
    with running_agents() as (agent,):
        before_mb = agent.memory_bytes() / 1e6
        pester(agent.port, args.frames, seed=0)
        has_run, peak_mb = agent.has_run_anything(), agent.memory_bytes("VmHWM") / 1e6
        with open_device(agent.spec) as device:
            serves = bool(device.run(OPTIONS, quick_jobs(1))[0].samples_ns)
    table = Table(("Frames", "Anything ran", "It served afterwards", "Memory before", "At most", "Target"), labels=0)
    memory = [f"{megabytes:.0f} MB" for megabytes in (before_mb, peak_mb, MOST_MEMORY_MB)]
    table.add(f"{args.frames:,}", yes_or_no(has_run), yes_or_no(serves), *memory)
    table.require(serves and not has_run, "malformed frames run nothing, and the agent serves afterwards")
    table.require(peak_mb < MOST_MEMORY_MB, f"malformed frames take under {MOST_MEMORY_MB} MB")
    return table


PARTS = {"overhead": overhead, "idle": idle, "strangers": strangers, "fuzz": fuzz}
