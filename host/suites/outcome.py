"""What happens to one cell in one check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from host.errors import UserError
from host.suites.compare import Comparison
from host.suites.suite import Cell
from host.suites.workload import Workload
from host.workspace.history import FAILED, IDLE, STAGES, Baseline, Commit, Record
from predictor import LathostError


@dataclass
class Outcome:
    cell: Cell
    stages: dict[str, str] = field(default_factory=lambda: dict.fromkeys(STAGES, IDLE))
    record: Record = field(default_factory=Record)
    workload: Workload | None = None
    comparison: Comparison | None = None
    baseline: Baseline | None = None
    first_bad: Commit | None = None
    last_good: Commit | None = None

    @property
    def failed(self) -> bool:
        return self.record.failed_stage is not None

    @property
    def loaded(self) -> Workload:
        assert self.workload is not None
        return self.workload

    def update(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)

    def fail(self, stage: str, cause: object) -> None:
        self.stages[stage] = FAILED
        self.update(failed_stage=stage, message=str(cause))

    @contextmanager
    def guarding(self, stage: str) -> Iterator[None]:
        """A fault in the block fails this stage of this cell, and nothing else."""
        try:
            yield
        except (UserError, LathostError) as error:
            self.fail(stage, error)
