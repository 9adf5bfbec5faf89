"""The schedule for a runtime that takes seconds to compile each model: one compile, one long burst, no second round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from host.backends.record import Backend
from host.devices.device import Device
from host.measuring.reference import SLOW_LOAD_S
from host.measuring.rounds import Batch, Rounds, Settled, Task
from host.sweeping.packed_models import PackedModels
from host.system.errors import UserError
from host.workspace import Series
from host.workspace.trials import KERNEL, PACK, Pace
from predictor import Graph
from protocol import Job, Result

# Kernel by kernel, a sweep needs a few thousand models to see each family a few times.
_FEWEST_SINGLE_JOBS = 3000
_FEWEST_COMPILES = 45
_BURST_SHARE = 0.06  # of a compile's time
_WARMUP_SHARE = 0.25  # of a burst, for a GPU's clocks to rise
_MOST_RUNS = 2000
_CHECKS = 5  # compiles that the budget owes to the reference kernel, which is timed before the sweep's clock starts


def needs_packs(device: Device, series: Series, budget_s: float, job_s: float) -> bool:
    """Whether the budget is too short for timing kernels one by one. A series keeps to the way in which it began."""
    if series.counts(KERNEL) or series.counts(PACK):
        return not series.counts(KERNEL)
    if job_s < max(SLOW_LOAD_S, budget_s / _FEWEST_SINGLE_JOBS):
        return False
    if budget_s < _FEWEST_COMPILES * job_s:
        raise UserError(
            f"{device.spec} takes {job_s:.2g} s to load a model, so the budget holds too few for a fit",
            f"Give at least --budget {math.ceil(_FEWEST_COMPILES * job_s)}s, and better {math.ceil(4 * job_s)}m.",
        )
    return True


class SlowCompilerSchedule:
    def __init__(self, models: PackedModels, backend: Backend, reference_ns: int, compile_s: float) -> None:
        self._models, self._backend, self._compile_s = models, backend, compile_s
        # Timing the reference kernel between models would double the compiles, so its first time stands throughout.
        self._rounds, self.pace = Rounds(None, assumed_ns=reference_ns), Pace.at(reference_ns)

    def next_batch(self, now_s: float, left_s: float, length_s: float) -> Batch | None:
        cost_s = self._compile_s * (1 + _BURST_SHARE * (1 + _WARMUP_SHARE))
        kept_s = min(_CHECKS * self._compile_s, 0.1 * (now_s + left_s))
        while left_s >= cost_s + kept_s and (trial := self._models.next()):
            task = Task.of(trial, partial(compiled_job, self._backend, self._compile_s), cost_s)
            if not task.error:
                return self._rounds.batch([task])
            self._models.learn(trial)
        return None

    def settle(self, batch: Batch, results: Sequence[Result], now_s: float) -> Settled:
        settled = self._rounds.settle(batch, results)
        self._models.learn(settled.outcomes[0].trial)
        return settled


def compiled_job(backend: Backend, compile_s: float, graph: Graph) -> Job:
    job = backend.job(graph, 1e3 * _BURST_SHARE * compile_s, _MOST_RUNS)
    return replace(job, warmup_ms=job.burst_ms * _WARMUP_SHARE, timeout_s=max(600, 200 * compile_s))
