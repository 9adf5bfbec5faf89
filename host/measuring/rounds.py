"""The one measuring loop: shuffled batches with the reference kernel in between, which give each trial a round.

Every command times through it. They differ only in which trials they ask to have another round.
"""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Generic, NamedTuple, TypeVar

from host.devices import Device
from host.workspace.trials import Round, RoundResult, Trial, burst_latency
from host.writers import Unwritable
from predictor import Graph
from protocol import Job, Result, RuntimeOptions

# Long enough that a round trip over Wi-Fi costs a few percent, short enough that a kill loses little.
BATCH_S = 0.6
MOST_TASKS = 400  # in one batch
_REFERENCE_EVERY_S = 0.04
_REFERENCE_SHARE = 0.03  # of the device's time, at most


@dataclass(eq=False)
class Task:
    """A trial that is ready to send."""

    trial: Trial
    jobs: list[Job]
    cost_s: float  # of one round: a guess at first, and then what the last one took
    error: str | None = None  # why it does not run

    @classmethod
    def of(cls, trial: Trial, job_of: Callable[[Graph], Job], cost_s: float = 0.0) -> Task:
        """With a job for each of the trial's graphs, or with the reason why one cannot be written."""
        try:
            return cls(trial, list(map(job_of, trial.graphs)), cost_s)
        except Unwritable as error:
            return cls(trial, [], 0.0, str(error))


T = TypeVar("T", bound=Task)


@dataclass
class Batch(Generic[T]):
    jobs: list[Job]
    layout: list[T | None]  # None stands for the reference kernel
    cost_s: float


class Settled(NamedTuple):
    outcomes: list[RoundResult]  # in the order of the batch's tasks
    reference_ns: int  # the reference kernel's median time during the batch


class Rounds:
    def __init__(self, reference: Job | None, job_s: float = 0.0, assumed_ns: int = 1) -> None:
        """`job_s` is what a small job costs. Without a reference kernel that runs, its time is `assumed_ns`."""
        self._reference = reference and replace(reference, comes_again=True)
        self._reference_s, self._assumed_ns = job_s, assumed_ns
        self._random = random.Random(0)
        self.references_ns: list[int] = []
        self.spent_s = 0.0  # of the device's time

    def take(
        self, device: Device, options: RuntimeOptions, tasks: Sequence[Task], wants_round: Callable[[Task], bool]
    ) -> Iterator[Settled]:
        """Lets the tasks take turns until none wants another round, and yields after each batch."""
        while waiting := deque(task for task in tasks if not task.error and wants_round(task)):
            while waiting:
                chosen: list[Task] = []
                cost_s = 0.0
                while waiting and cost_s < BATCH_S and len(chosen) < MOST_TASKS:
                    chosen.append(waiting.popleft())
                    cost_s += chosen[-1].cost_s
                batch = self.batch(chosen)
                yield self.settle(batch, device.run(options, batch.jobs))

    def batch(self, tasks: Sequence[T]) -> Batch[T]:
        reference = [self._reference] if self._reference else []
        layout: list[T | None] = [None for _ in reference]
        since_s = 0.0
        for number, task in enumerate(self._random.sample(tasks, len(tasks)), 1):
            layout.append(task)
            since_s += task.cost_s
            is_due = since_s > max(_REFERENCE_EVERY_S, self._reference_s / _REFERENCE_SHARE)
            if reference and (is_due or number == len(tasks)):
                layout.append(None)
                since_s = 0.0
        jobs = [job for task in layout for job in (task.jobs if task else reference)]
        return Batch(jobs, layout, sum(task.cost_s if task else self._reference_s for task in layout))

    def settle(self, batch: Batch[T], results: Sequence[Result]) -> Settled:
        """Gives each trial its round, marked with the slower of the reference kernel's times around it."""
        self.spent_s += sum(result.total_ns for result in results) / 1e9
        stream = iter(results)
        grouped = [list(itertools.islice(stream, len(task.jobs) if task else 1)) for task in batch.layout]
        references = {
            index: group[0]
            for index, (task, group) in enumerate(zip(batch.layout, grouped))
            if task is None and group[0].samples_ns
        }
        # It is far cheaper where the runtime keeps it loaded, and can then be timed more often.
        self._reference_s = min([self._reference_s, *(result.total_ns / 1e9 for result in references.values())])
        marks = [(index, burst_latency(result.samples_ns)) for index, result in references.items()]
        marks = marks or [(-1, self.references_ns[-1] if self.references_ns else self._assumed_ns)]
        edges = [(-1, marks[0][1]), *marks, (len(grouped), marks[-1][1])]
        outcomes = []
        for (start, before_ns), (end, after_ns) in itertools.pairwise(edges):
            self.references_ns.append(max(before_ns, after_ns))
            between = zip(batch.layout[start + 1 : max(end, 0)], grouped[start + 1 : max(end, 0)])
            outcomes += [_outcome(task, group, self.references_ns[-1]) for task, group in between if task]
        return Settled(outcomes, round(median(ns for _, ns in marks)))


def _outcome(task: Task, results: Sequence[Result], reference_ns: int) -> RoundResult:
    task.error = next((result.error for result in results if result.error), None)
    if task.error:
        return RoundResult(task.trial, None, error=task.error)
    cost_ns = sum(result.total_ns for result in results)
    latencies_ns = tuple(burst_latency(result.samples_ns) for result in results)
    task.trial.rounds.append(Round(latencies_ns, reference_ns, any(each.disturbed for each in results), cost_ns))
    task.cost_s = cost_ns / 1e9
    return RoundResult(task.trial, task.trial.rounds[-1], results)
