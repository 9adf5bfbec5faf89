"""Spends a sweep's budget: decides what goes into each batch, and which trials need another round."""

from __future__ import annotations

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from host.backends.record import Backend
from host.fitting.fusions import rule_of
from host.measuring.rounds import MOST_TASKS, Batch, Rounds, Settled, Task
from host.networks.fixed import reference_graph
from host.sweeping.sampler import Candidate, is_scarce
from host.workspace.trials import KERNEL, NETWORK, PROBE, Pace, Trial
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
# A job is taken to hang after the longest of these: seconds, a share of the budget, and a number of small jobs.
# The agent tries it twice, so each hang costs double that.
_HANG_S, _HANG_SHARE, _HANG_JOBS = 4.0, 1 / 75, 150
_TIMER_NS = 200  # two rounds that differ by less agree, however quick the kernel
_FEWEST_PROBE_ROUNDS = 8  # that can give a verdict
_NETWORK_BURST_MS, _MOST_NETWORK_RUNS = 5.0, 200
_MOST_TRIES = 1000  # at finding a new trial that fits the remaining time
# A pending repeat may need a further one, so the pending ones are given this much more time than they take.
_REPEAT_MARGIN = 1.3
# Where second rounds disagree this often or more, every trial gets one. Where they never do, some still get one.
_RETEST_ALL_FROM, _FEWEST_RETESTED = 0.2, 0.15
_RETESTS_REMEMBERED = 400
# These made-up results make every trial get a second round, until real ones have shown how often that tells anything.
_FIRST_RETESTS = [True, False, False, False, False] * 10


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
        """`fresh` makes up a new trial. `learn` is told what its first round cost, or None if it failed."""
        self._fresh, self._learn, self._backend = fresh, learn, backend
        self._budget_s, self._job_s = budget_s, job_s
        self._probes, self._probe_s = deque(probes), 0.0
        # A round of a probe is four jobs, one of which is an idle call that costs next to nothing.
        self._probe_round_s = 3 * job_s
        self._rounds = Rounds(backend.job(reference_graph()), job_s)
        self._pending: list[tuple[float, int, ScheduledTask]] = []  # repeats, as a heap by when each is due
        self._pending_s = 0.0
        self._order, self._random = itertools.count(), random.Random(0)
        self._retests = deque(_FIRST_RETESTS, maxlen=_RETESTS_REMEMBERED)  # whether each second round disagreed
        self.pace = Pace.of([])

    def next_batch(self, now_s: float, left_s: float, length_s: float) -> Batch[ScheduledTask] | None:
        """Starts no new trial once the pending repeats would use up the remaining device time, which is `left_s`."""
        tasks: list[ScheduledTask] = []
        cost_s = 0.0
        while cost_s < min(length_s, left_s) and len(tasks) < MOST_TASKS:
            is_closing = _REPEAT_MARGIN * self._pending_s >= left_s - cost_s
            repeat_is_due = self._pending and (is_closing or self._pending[0][0] <= now_s)
            task = None if repeat_is_due else self._new_task(left_s - cost_s)
            if task is None:
                if not self._pending:
                    break
                task = heapq.heappop(self._pending)[2]
                self._pending_s -= task.cost_s
            tasks.append(task)
            cost_s += task.cost_s
        return self._rounds.batch(tasks) if tasks else None

    def _new_task(self, left_s: float) -> ScheduledTask | None:
        for candidate in itertools.islice(iter(self._next_candidate, None), _MOST_TRIES):
            if candidate.cost_s <= left_s:
                task = Task.of(candidate.trial, partial(self._job, candidate.trial.role))
                if not task.error:
                    return ScheduledTask(task.trial, task.jobs, candidate.cost_s, candidate=candidate)
                self._learn(candidate, None)
        return None

    def _next_candidate(self) -> Candidate | None:
        if not self._probes or self._probe_s >= _PROBE_SHARE * self._budget_s:
            return self._fresh()
        self._probe_s += 3 * self._job_s + (_FEWEST_PROBE_ROUNDS - 1) * self._probe_round_s
        return Candidate(self._probes.popleft(), 4 * self._job_s)

    def _job(self, role: str, graph: Graph) -> Job:
        backend = self._backend
        job = backend.job(graph, _NETWORK_BURST_MS, _MOST_NETWORK_RUNS) if role == NETWORK else backend.job(graph)
        # Where a job warms up at all, it may do so for a tenth of the time that loading it takes, up to 2 ms.
        warmup_ms = job.warmup_ms and max(job.warmup_ms, min(100 * self._job_s, 2.0))
        timeout_s = max(_HANG_S, _HANG_SHARE * self._budget_s, _HANG_JOBS * self._job_s)
        return replace(job, warmup_ms=warmup_ms, timeout_s=timeout_s, comes_again=role == PROBE)

    def settle(self, batch: Batch[ScheduledTask], results: Sequence[Result], now_s: float) -> Settled:
        """Gives each trial its round, and queues those that need another."""
        settled = self._rounds.settle(batch, results)
        self.pace = Pace.of(self._rounds.references_ns)
        for task in filter(None, batch.layout):
            if task.trial.id is None:
                self._learn(task.candidate, None if task.error else task.cost_s)
            elif task.trial.role == PROBE:  # later rounds are cheaper where the runtime keeps their models
                self._probe_round_s = min(self._probe_round_s, task.cost_s)
            if not task.error and self._needs_round(task.trial):
                gap_s = 0 if task.trial.role == PROBE else self._random.uniform(*_GAP_S) * min(self._budget_s / 100, 1)
                heapq.heappush(self._pending, (now_s + gap_s, next(self._order), task))
                self._pending_s += task.cost_s
        return settled

    def _needs_round(self, trial: Trial) -> bool:
        if len(trial.rounds) >= _MOST_ROUNDS[trial.role]:
            return False
        if trial.role == PROBE:
            return len(trial.rounds) < _FEWEST_PROBE_ROUNDS or rule_of(trial.source, trial.rounds).verdict == UNDECIDED
        clean = sorted(self.pace.at_usual_pace(each)[0] for each in trial.rounds if self.pace.is_clean(each))
        if not clean or is_scarce(self._backend, self._budget_s, self._job_s):
            return not clean
        best_two_disagree = len(clean) > 1 and clean[1] > clean[0] * (1 + _AGREEMENT) + _TIMER_NS
        if len(clean) == 2 and self.pace.is_clean(trial.rounds[-1]):
            self._retests.append(best_two_disagree)
        disagreeing = sum(self._retests) / len(self._retests)
        if disagreeing > _ERRATIC:
            return len(trial.rounds) < _FEWEST_ROUNDS_IF_ERRATIC[trial.role]
        if len(clean) == 1:
            # On a quiet device a second round mostly repeats the first, and a new kernel tells more.
            return self._random.random() < max(disagreeing / _RETEST_ALL_FROM, _FEWEST_RETESTED)
        return best_two_disagree
