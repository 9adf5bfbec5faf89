"""The agent's figures: overhead per job, idle memory, bundle size, and what strangers can do to it. Linux only.

python scripts/boards_agent.py [overhead] [idle] [strangers] [fuzz]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from agents import ROOT, RunningAgent, one_operator, quick_jobs
from frames import pester

from host.devices import open_device
from host.devices.bundle import bundle
from protocol import Job, RuntimeOptions

OPTIONS = RuntimeOptions()
FUZZ_FRAMES = 100_000


def overhead(agent: RunningAgent) -> bool:
    jobs = [Job(n, one_operator(size=1024 + n), max_runs=10) for n in range(500)]
    rows = []
    with open_device(agent.spec) as device:
        for _ in range(9):
            started = time.perf_counter_ns()
            results = device.run(OPTIONS, jobs)
            wall = time.perf_counter_ns() - started
            worker, load = sum(r.total_ns for r in results), sum(r.load_ns for r in results)
            runs = sum(r.first_run_ns + sum(r.samples_ns) for r in results)
            rows.append((load, worker - load - runs, wall - worker))
    load_us, worker_us, wire_us = (statistics.median(column) / len(jobs) / 1000 for column in zip(*rows))
    print(f"per job: {load_us:.0f} us to load, {worker_us:.0f} us to fill, check and free, {wire_us:.0f} us of wire")
    return True


def idle(agent: RunningAgent) -> bool:
    with open_device(agent.spec) as device:
        device.run(OPTIONS, quick_jobs(500))
    time.sleep(2)
    memory_mb, bundle_kb = agent.memory_bytes() / 1e6, len(bundle()) / 1e3
    print(f"idle agent: {memory_mb:.0f} MB resident (target 50); bundle: {bundle_kb:.0f} KB (target 100)")
    return agent.worker() is None and memory_mb < 50 and bundle_kb < 100


def strangers(agent: RunningAgent) -> bool:
    """Alternates quiet and flooded seconds. The flood comes from another core, as it would from another machine."""
    jobs = [Job(n, one_operator(size=200_000), burst_ms=10) for n in range(100)]
    flood = f"from frames import pester; print(flush=True); pester({agent.port}, 10**9, 0)"
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    quiet, flooded = [], []
    with open_device(agent.spec) as device:
        for _ in range(5):
            quiet += [statistics.median(result.samples_ns) for result in device.run(OPTIONS, jobs)]
            with subprocess.Popen([sys.executable, "-c", flood], env=environment, stdout=subprocess.PIPE) as stranger:
                os.sched_setaffinity(stranger.pid, device.info.cores[:1])
                stranger.stdout.readline()
                flooded += [statistics.median(result.samples_ns) for result in device.run(OPTIONS, jobs)]
                stranger.kill()
    change = statistics.median(flooded) / statistics.median(quiet) - 1
    print(f"a stranger's flood changes the median timing by {change:+.1%}")
    return abs(change) < 0.03


def fuzz(agent: RunningAgent) -> bool:
    before = agent.memory_bytes()
    pester(agent.port, FUZZ_FRAMES, seed=0)
    ran, peak = agent.has_run_anything(), agent.memory_bytes("VmHWM")
    with open_device(agent.spec) as device:
        serves = bool(device.run(OPTIONS, quick_jobs(1))[0].samples_ns)
    print(
        f"{FUZZ_FRAMES} malformed frames: {before / 1e6:.0f} MB before, {peak / 1e6:.0f} MB at most, {ran=}, {serves=}"
    )
    return serves and not ran and peak < 50e6


def main() -> int:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (overhead, idle, strangers, fuzz)}
    passed = []
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as state, RunningAgent(state) as agent:
            os.environ["LATHOST_PAIRING_CODE"] = agent.code
            passed.append(benchmarks[name](agent))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
