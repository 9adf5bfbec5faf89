"""Compares two models by timing them in turn, so that whatever the device is going through hits both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.devices import Device
from host.measuring import repeats
from host.measuring.rounds import Rounds, Task
from host.system.errors import UserError
from host.workspace.trials import MODEL, Round, Trial
from protocol import Job, RuntimeOptions

# A smaller change is no change.
BAND = 0.05
# Below this, a difference is in the timer and the call, not in the model.
RESOLUTION_MS = 0.001

# Short, so that both of a pair fall in one phase of the device's noise.
_BURST_MS = 8.0
# A round holds two pairs. No change is reported on as few rounds as show that there is none.
_ROUNDS_FOR_NO_CHANGE, _ROUNDS_FOR_A_CHANGE, _MOST_ROUNDS = 4, 12, 80
# Device time after which a slow model's comparison ends with the rounds that it has.
_LONGEST_S = 30.0
# Three standard errors of a median, in median absolute deviations.
_MEDIAN_ERRORS = 3 * 1.2533 * 1.4826


class Change(NamedTuple):
    share: float  # by which the new time is longer
    noise: float  # how large a change the measurements could not tell from none

    @property
    def is_real(self) -> bool:
        return abs(self.share) > max(BAND, self.noise)


def compare_in_turns(device: Device, options: RuntimeOptions, old: Job, new: Job) -> Change:
    """Goes on until the change is clearly inside or outside the band. Raises a UserError, which may be DeviceBusy."""
    jobs = [replace(job, burst_ms=_BURST_MS, max_runs=200_000, timeout_s=600) for job in (old, new, new, old)]
    task = Task(Trial(MODEL, "comparison", ()), jobs, 0.0)
    rounds = Rounds(None)  # a slow phase cancels out of a ratio, so only a lost core or throttling spoils a round

    def clean_rounds() -> list[Round]:
        return [each for each in task.trial.rounds if not each.disturbed]

    def wants_round(_: Task) -> bool:
        clean, taken = clean_rounds(), len(task.trial.rounds)
        if len(clean) < _ROUNDS_FOR_NO_CHANGE:
            return taken < _ROUNDS_FOR_A_CHANGE or rounds.spent_s < repeats.PATIENCE_S
        change, error = _change(clean)
        is_decided = abs(abs(change.share) - BAND) > error or rounds.spent_s > _LONGEST_S
        is_enough = len(clean) >= _ROUNDS_FOR_A_CHANGE or (not change.is_real and error < BAND)
        return taken < _MOST_ROUNDS and not (is_decided and is_enough)

    for _ in rounds.take(device, options, [task], wants_round):
        pass
    if task.error:
        raise UserError(f"it does not run on {device.spec}: {task.error}")
    if len(clean_rounds()) < _ROUNDS_FOR_NO_CHANGE:
        raise repeats.DeviceBusy.throughout(device, "the change")
    return _change(clean_rounds())[0]


def _change(rounds: Sequence[Round]) -> tuple[Change, float]:
    """The median ratio of the pairs, and three of its standard errors."""
    old, new, new_again, old_again = np.maximum([each.latencies_ns for each in rounds], 1).T
    ratios = np.concatenate([new / old, new_again / old_again])
    middle = float(np.median(ratios))
    error = _MEDIAN_ERRORS * float(np.median(np.abs(ratios - middle))) / len(ratios) ** 0.5
    return Change(middle - 1, max(error, RESOLUTION_MS * 1e6 / float(old.min()))), error
