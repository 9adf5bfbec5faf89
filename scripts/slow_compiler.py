"""Sweeps simulated accelerators that take 5 s to compile each model, for 20 simulated minutes, and scores the result.

Usage: LATHOST_CORPUS=... python -m scripts.slow_compiler [--chip gpu npu local] [--seeds 0 1 2]

`local` is this machine's own TFLite, with real timings and 5 s added to each load. Exits with 1 if the mean share of
hits on a simulated chip is below the target.
"""

import argparse
import dataclasses
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from host.devices import open_device
from host.measuring.validation import validate, well_known
from host.scoring.latency import score
from host.sweeping.sweep import sweep
from host.workspace import open_database
from tests.accelerator import CHIPS, SimulatedAccelerator
from tests.simulated import SlowedDevice, bench_of

TARGET = 0.85
COMPILE_S = 5.0


class SlowToLoad(SlowedDevice):
    """Bursts are cut to a tenth, and charged in full, to keep the real time short."""

    def __init__(self, device):
        super().__init__(device, 1)

    def run(self, options, jobs, wait_for_cool=True):
        short = [dataclasses.replace(job, burst_ms=job.burst_ms / 10, warmup_ms=job.warmup_ms / 10) for job in jobs]
        results = [
            dataclasses.replace(result, total_ns=result.total_ns + round((COMPILE_S + job.burst_ms / 1e3) * 1e9))
            for job, result in zip(jobs, self.device.run(options, short))
        ]
        self.spend(sum(result.total_ns for result in results) / 1e9)
        return results


def trial(chip, seed, models, verbose):
    random.seed(seed)
    with ExitStack() as stack:
        real = stack.enter_context(open_device()) if chip == "local" else None
        device = SlowToLoad(real) if real else SimulatedAccelerator(chip, COMPILE_S, seed=seed)
        connection = stack.enter_context(open_database(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        started = time.process_time()
        predictor = sweep(bench_of(device, connection), 1200)
        host_s = time.process_time() - started
        print(f"{chip}, seed {seed}: {device.seconds:.0f} s on the device, {host_s:.0f} s of host CPU")
        sets = {"everyday": [(path.stem, path) for path in models], "zoo": list(well_known(predictor).items())}
        rows = {name: validate(predictor, real or device, members) for name, members in sets.items()}
    for name, found in rows.items():
        print(f"  {name}: {score((row.measured_ms, row.predicted_ms) for row in found)}")
    every = [row for found in rows.values() for row in found]
    for row in (row for row in every if verbose and not row.hit):
        print(f"    {row.model}: {row.error or f'{row.predicted_ms / row.measured_ms - 1:+.0%}'}")
    inside = sum(not row.error and row.low_ms <= row.measured_ms <= row.high_ms for row in every)
    print(f"  inside the 90% interval: {inside} of {len(every)}")
    return every


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", nargs="+", choices=[*CHIPS, "local"], default=list(CHIPS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--verbose", action="store_true", help="list the misses")
    args = parser.parse_args()
    models = sorted(Path(os.environ["LATHOST_CORPUS"], "models", "everyday").glob("*.tflite"))
    missed = False
    for chip in args.chip:
        rows = [row for seed in args.seeds for row in trial(chip, seed, models, args.verbose)]
        overall = score((row.measured_ms, row.predicted_ms) for row in rows)
        print(f"{chip}, in all: {overall}")
        missed |= chip in CHIPS and overall.hits < TARGET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
