"""What happens to one cell in one check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from host.measuring.repeats import DeviceBusy
from host.scoring.outputs import Comparison
from host.suites.suite import Cell
from host.suites.workload import Workload
from host.system.errors import UserError
from host.workspace.history import BUSY, FAILED, IDLE, STAGES, Baseline, Commit, Record
from predictor import LathostError


@dataclass
class CellResult:
    cell: Cell
    stages: dict[str, str] = field(default_factory=lambda: dict.fromkeys(STAGES, IDLE))
    record: Record = field(default_factory=Record)
    runtime: str | None = None  # known once the target has been reached
    workload: Workload | None = None
    comparison: Comparison | None = None
    baseline: Baseline | None = None
    first_bad: Commit | None = None
    last_good: Commit | None = None

    @property
    def failed(self) -> bool:
        return self.record.failed_stage is not None

    @property
    def is_busy(self) -> bool:
        return self.record.verdict == BUSY

    @property
    def passed(self) -> bool:
        return not self.failed and not self.is_busy

    @property
    def loaded(self) -> Workload:
        assert self.workload is not None
        return self.workload

    def update(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)

    def fail(self, stage: str, cause: object) -> None:
        """A busy device is no fault of the model, and what was measured on it is not kept."""
        if isinstance(cause, DeviceBusy):
            self.stages[stage] = BUSY
            untimed = dict.fromkeys(("latency_ms", "change", "noise", "spread", "reference_ms"))
            self.update(verdict=BUSY, message=str(cause), is_baseline=False, **untimed)
            return
        self.stages[stage] = FAILED
        self.update(failed_stage=stage, message=str(cause))

    @contextmanager
    def guarding(self, stage: str) -> Iterator[None]:
        """A fault in the block fails this stage of this cell, and nothing else."""
        try:
            yield
        except (UserError, LathostError) as error:
            self.fail(stage, error)
