"""Repeats a given set of trials until each has a latency to be trusted, or the device has proved too busy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from host.devices import Device
from host.measuring.rounds import Rounds, Settled, Task
from host.measuring.targets import backend_on
from host.networks.fixed import reference_graph
from host.system.errors import UserError
from host.workspace.trials import ANY_PACE, MOST_DRIFT, Pace, Round, Trial, latency_of, same_pace
from protocol import RuntimeOptions

# Slow phases last for seconds. However few the trials, their rounds take this long together.
SHORTEST_SPAN_S = 2.0
# How much longer a trial that lacks clean rounds is retaken, and how long each turn then lasts at least.
PATIENCE_S = 15.0
_RETAKE_TURN_MS = 200.0
_AGREEMENT = 0.02  # between the quicker half of the rounds that a trial needs
_MOST_RUNS = 200_000
# The model before it has pushed the reference kernel out of the caches.
_REFERENCE_WARMUP_MS = 1.0


class Effort(NamedTuple):
    fewest: int  # clean rounds
    most: int  # rounds, before the retakes of a trial that has too few clean ones
    shortest_burst_ms: float
    waits_out_boosts: bool = False  # for a time that is reported as it was measured, and not scaled to the usual pace


MODELS = Effort(fewest=6, most=12, shortest_burst_ms=25.0, waits_out_boosts=True)
KERNELS = Effort(fewest=4, most=7, shortest_burst_ms=1.0)


class DeviceBusy(UserError):
    """The device was too disturbed for there to be a figure."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Stop the other programs on it, or let it cool, and repeat the command.")

    @classmethod
    def throughout(cls, device: Device, subject: str) -> DeviceBusy:
        return cls(f"{device.spec} was busy or hot throughout, so {subject} could not be timed")


class Repeats:
    """`reference_ms` is the reference kernel's time in a sweep whose pace is to be kept, if there is one."""

    def __init__(
        self,
        device: Device,
        options: RuntimeOptions,
        effort: Effort,
        reference_ms: float | None = None,
        with_reference: bool = True,
    ) -> None:
        self._device, self._options, self._effort = device, options, effort
        self._is_paced = reference_ms is not None
        self.pace = Pace.at(reference_ms * 1e6) if reference_ms else ANY_PACE
        reference = None
        with suppress(UserError):  # a plug-in's runtime may load a format that lathost cannot write
            job = backend_on(device, options).job(reference_graph())
            reference = replace(job, warmup_ms=_REFERENCE_WARMUP_MS) if with_reference else None
        self._rounds = Rounds(reference, assumed_ns=round((reference_ms or 0) * 1e6) or 1)
        self.has_reference = reference is not None

    def run(self, tasks: Sequence[Task], doubt_s: Callable[[Task], float] = lambda _: 0.0) -> Iterator[Settled]:
        """Yields after each batch. `doubt_s` says for how long a task that has its latency is retaken all the same."""
        rounds, effort = self._rounds, self._effort
        self._lengthen(tasks, max(effort.shortest_burst_ms, 1000 * SHORTEST_SPAN_S / effort.fewest / len(tasks)))
        yield from self._take(tasks, self._is_unsettled)

        started_s = rounds.spent_s

        def wants_retake(task: Task) -> bool:
            is_short = len(self.clean_rounds(task.trial)) < max(effort.fewest // 2, 1)
            return rounds.spent_s - started_s < (PATIENCE_S if is_short else doubt_s(task))

        if retaken := [task for task in tasks if not task.error and wants_retake(task)]:
            self._lengthen(retaken, _RETAKE_TURN_MS / len(retaken))
            yield from self._take(retaken, wants_retake)

    def clean_rounds(self, trial: Trial) -> list[Round]:
        clean = list(filter(self.pace.is_clean, trial.rounds))
        if not (self._is_paced and self._effort.waits_out_boosts):
            return clean
        at_pace = [each for each in clean if same_pace(each.reference_ns / self.pace.usual_ns)]
        boosted_ns = [self.pace.at_usual_pace(each)[0] for each in clean if each not in at_pace]
        if not boosted_ns:
            return at_pace
        # While the clock is boosted, a disturbance can bring the reference kernel back to its usual time by chance.
        expected_ns = max(latency_of(boosted_ns), 1)
        return [each for each in at_pace if same_pace(each.latencies_ns[0] / expected_ns)]

    def usable_rounds(self, trial: Trial) -> list[Round]:
        """The clean ones. Where waiting brought none, a small drift of the pace is how the device is now."""
        return self.clean_rounds(trial) or list(filter(self.drifted_pace.is_clean, trial.rounds))

    @property
    def drifted_pace(self) -> Pace:
        return self.pace._replace(limit_ns=max(self.pace.limit_ns, self.pace.usual_ns * (1 + MOST_DRIFT)))

    def _take(self, tasks: Sequence[Task], wants_round: Callable[[Task], bool]) -> Iterator[Settled]:
        for settled in self._rounds.take(self._device, self._options, tasks, wants_round):
            if not self._is_paced:
                self.pace = Pace.of(self._rounds.references_ns)
            yield settled

    def _is_unsettled(self, task: Task) -> bool:
        fewest, most = self._effort.fewest, self._effort.most
        if len(task.trial.rounds) >= most:
            return False
        times = sorted(each.latencies_ns[0] for each in self.clean_rounds(task.trial))
        return len(times) < fewest or times[(fewest - 1) // 2] > times[0] * (1 + _AGREEMENT)

    @staticmethod
    def _lengthen(tasks: Sequence[Task], burst_ms: float) -> None:
        for task in tasks:
            task.jobs = [
                replace(job, burst_ms=max(job.burst_ms, burst_ms), max_runs=max(job.min_runs, _MOST_RUNS))
                for job in task.jobs
            ]
            task.cost_s = max(task.cost_s, burst_ms / 1000)
