"""The schedule for a runtime that takes seconds to compile each model: one compile, one long burst, no second round."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from host.devices import Device
from host.measuring.jobs import SLOW_LOAD_S, graph_job, reference_graph, time_reference
from host.measuring.rounds import Batch, Rounds, Settled, Task
from host.sweeping.packs import Packs
from host.system.errors import UserError
from host.system.terminal import say
from host.workspace import Series
from host.workspace.trials import KERNEL, PACK, Pace, burst_latency
from host.writers import Unwritable
from predictor import Graph
from predictor.precision import convert
from protocol import Job, Result, RuntimeOptions

# Kernel by kernel, a sweep needs a few thousand models to see each family a few times.
_FEWEST_SINGLE_JOBS = 3000
_FEWEST_COMPILES = 45  # of which a dozen are networks
_BURST_SHARE = 0.06  # of a compile's time. A quarter as much again goes before it, for a GPU's clocks to rise.
_MOST_RUNS = 2000
_CHECKS = 5  # compiles that the budget owes to the reference kernel, which is timed before the sweep's clock starts


def load_s(device: Device, options: RuntimeOptions, job_s: float) -> float:
    """Many NPUs take only integer models, and leave the float reference kernel to the CPU, which compiles nothing."""
    if not options.settings or job_s >= SLOW_LOAD_S:
        return job_s
    job = graph_job(convert(reference_graph(), "int8"), device.runtime(options.runtime).format)
    integer_s = min(result.total_ns for result in device.run(options, [job, job])) / 1e9
    return integer_s if integer_s >= SLOW_LOAD_S else job_s


def packs_for(
    device: Device, options: RuntimeOptions, series: Series, precisions: Collection[str], budget_s: float, job_s: float
) -> Compiles | None:
    """None where the budget allows timing kernels one by one. A series keeps to the way in which it began."""
    if series.counts(KERNEL) or (not series.counts(PACK) and job_s < max(SLOW_LOAD_S, budget_s / _FEWEST_SINGLE_JOBS)):
        return None
    if not series.counts(PACK) and budget_s < _FEWEST_COMPILES * job_s:
        raise UserError(
            f"{device.spec} takes {job_s:.2g} s to load a model, so the budget holds too few for a fit",
            f"Give at least --budget {math.ceil(_FEWEST_COMPILES * job_s)}s, and better {math.ceil(4 * job_s)}m.",
        )
    say(f"{device.spec} takes {job_s:.2g} s to load a model, so each model will hold many kernels.")
    packs = Packs(precisions, series, device.info.memory_bytes)
    return Compiles(packs, device, options, job_s)


class Compiles:
    """Stands in for a Schedule."""

    def __init__(self, packs: Packs, device: Device, options: RuntimeOptions, compile_s: float) -> None:
        self._packs, self._compile_s = packs, compile_s
        self._format = device.runtime(options.runtime).format
        # Timing the reference kernel between models would double the compiles, so its first time stands throughout.
        reference_ns = burst_latency(time_reference(device, options).samples_ns)
        self._rounds, self.pace = Rounds(None, assumed_ns=reference_ns), Pace.at(reference_ns)

    def next_batch(self, now_s: float, left_s: float, length_s: float) -> Batch | None:
        cost_s = self._compile_s * (1 + 1.25 * _BURST_SHARE)
        kept_s = min(_CHECKS * self._compile_s, 0.1 * (now_s + left_s))
        while left_s >= cost_s + kept_s and (trial := self._packs.next()):
            try:
                job = compiled_job(trial.graphs[0], self._format, self._compile_s)
            except Unwritable:
                self._packs.learn(trial)
                continue
            return self._rounds.batch([Task(trial, [job], cost_s)])
        return None

    def settle(self, batch: Batch, results: Sequence[Result], now_s: float) -> Settled:
        settled = self._rounds.settle(batch, results)
        self._packs.learn(settled.outcomes[0].trial)
        return settled


def compiled_job(graph: Graph, model_format: str, compile_s: float) -> Job:
    job = graph_job(graph, model_format, 1e3 * _BURST_SHARE * compile_s, _MOST_RUNS)
    return replace(job, warmup_ms=job.burst_ms / 4, timeout_s=max(600, 200 * compile_s))
