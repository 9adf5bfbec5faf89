"""Spends a sweep's budget: decides what goes into each batch, and which trials need another round."""

from __future__ import annotations

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

from host.backends.record import Backend
from host.fitting.fusions import rule_of
from host.measuring.rounds import MOST_TASKS, Batch, Rounds, Settled, Task
from host.networks.fixed import reference_graph
from host.sweeping.sampler import Candidate, is_scarce
from host.workspace.trials import KERNEL, NETWORK, PROBE, Pace, Trial
from host.writers import Unwritable
from predictor import Graph
from predictor.fusion import UNDECIDED
from protocol import Job, Result

_MOST_ROUNDS = {KERNEL: 4, NETWORK: 7, PROBE: 32}
# Where repeats differ this often though the reference kernel saw nothing, two that agree may well both be slow.
_ERRATIC = 0.25
_FEWEST_ROUNDS_IF_ERRATIC = {KERNEL: 3, NETWORK: 6}
_AGREEMENT = 0.04  # between a trial's two best rounds
_PROBE_SHARE = 0.08  # of the budget, at most
# Noise comes in phases of seconds, so a trial's rounds are this far apart where the budget allows.
_GAP_S = (3.0, 12.0)
_LONGEST_JOB_S = 15.0  # or a thirtieth of the budget; past it, a job is taken to hang


@dataclass(eq=False, kw_only=True)
class ScheduledTask(Task):
    candidate: Candidate


class Schedule:
    def __init__(
        self,
        fresh: Callable[[], Candidate | None],
        learn: Callable[[Candidate, float | None], None],
        probes: Iterable[Trial],
        backend: Backend,
        budget_s: float,
        job_s: float,
    ) -> None:
        self._fresh, self._learn, self._backend = fresh, learn, backend
        self._budget_s, self._job_s = budget_s, job_s
        self._probes, self._probe_s = deque(probes), 0.0
        self._rounds = Rounds(backend.job(reference_graph()), job_s)
        self._waiting: list[tuple[float, int, ScheduledTask]] = []
        self._waiting_s = 0.0
        self._order, self._random = itertools.count(), random.Random(0)
        # Until it is known how often a second round tells something new, every trial gets one.
        self._retests: deque[bool] = deque([True, *[False] * 4] * 10, maxlen=400)
        self.pace = Pace.of([])

    def next_batch(self, now_s: float, left_s: float, length_s: float) -> Batch[ScheduledTask] | None:
        """`left_s` is the device time not yet spoken for. New trials stop when what is owed to old ones fills it."""
        tasks: list[ScheduledTask] = []
        cost_s = 0.0
        while cost_s < min(length_s, left_s) and len(tasks) < MOST_TASKS:
            closing = 1.3 * self._waiting_s >= left_s - cost_s
            due = self._waiting and (closing or self._waiting[0][0] <= now_s)
            task = None if due else self._new_task(left_s - cost_s)
            if task is None:
                if not self._waiting:
                    break
                task = heapq.heappop(self._waiting)[2]
                self._waiting_s -= task.cost_s
            tasks.append(task)
            cost_s += task.cost_s
        return self._rounds.batch(tasks) if tasks else None

    def _new_task(self, left_s: float) -> ScheduledTask | None:
        for _ in range(1000):
            if self._probes and (self._probe_s < _PROBE_SHARE * self._budget_s):
                candidate: Candidate | None = Candidate(self._probes.popleft(), 4 * self._job_s)
                self._probe_s += 8 * 3 * self._job_s  # eight rounds, at the least
            else:
                candidate = self._fresh()
            if candidate is None:
                return None
            if candidate.cost_s > left_s:
                continue
            try:
                jobs = [self._job(graph, candidate.trial.role) for graph in candidate.trial.graphs]
                return ScheduledTask(candidate.trial, jobs, candidate.cost_s, candidate=candidate)
            except Unwritable:
                self._learn(candidate, None)
        return None

    def _job(self, graph: Graph, role: str) -> Job:
        job = self._backend.job(graph, 5.0, 200) if role == NETWORK else self._backend.job(graph)
        # Where a job warms up at all, it may do so for a tenth of the time that loading it takes.
        warmup_ms = job.warmup_ms and max(job.warmup_ms, min(100 * self._job_s, 2.0))
        return replace(job, warmup_ms=warmup_ms, timeout_s=max(_LONGEST_JOB_S, self._budget_s / 30))

    def settle(self, batch: Batch[ScheduledTask], results: Sequence[Result], now_s: float) -> Settled:
        """Unsettled trials wait for another round."""
        settled = self._rounds.settle(batch, results)
        self.pace = Pace.of(self._rounds.references_ns)
        for task in filter(None, batch.layout):
            if task.trial.id is None:
                self._learn(task.candidate, None if task.error else task.cost_s)
            if not task.error and self._needs_round(task.trial):
                gap_s = 0 if task.trial.role == PROBE else self._random.uniform(*_GAP_S) * min(self._budget_s / 100, 1)
                heapq.heappush(self._waiting, (now_s + gap_s, next(self._order), task))
                self._waiting_s += task.cost_s
        return settled

    def _needs_round(self, trial: Trial) -> bool:
        if len(trial.rounds) >= _MOST_ROUNDS[trial.role]:
            return False
        if trial.role == PROBE:
            return len(trial.rounds) < 8 or rule_of(trial.source, trial.rounds).verdict == UNDECIDED
        clean = [self.pace.at_usual_pace(each)[0] for each in trial.rounds if self.pace.is_clean(each)]
        if not clean or is_scarce(self._backend, self._budget_s, self._job_s):
            return not clean
        best, second, *_ = *sorted(clean), inf, inf
        disagree = second > best * (1 + _AGREEMENT) + 200
        if len(clean) == 2 and self.pace.is_clean(trial.rounds[-1]):
            self._retests.append(disagree)
        disagreeing = sum(self._retests) / len(self._retests)
        if disagreeing > _ERRATIC:
            return len(trial.rounds) < _FEWEST_ROUNDS_IF_ERRATIC[trial.role]
        if len(clean) == 1:
            # On a quiet device a second round mostly repeats the first, and a new kernel tells more.
            return self._random.random() < max(5 * disagreeing, 0.15)
        return disagree
