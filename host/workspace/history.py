"""Stores suites' results by commit, with the model files that later results are judged against."""

from __future__ import annotations

import itertools
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from host.files import write_atomically

STAGES = PREPARE, ACCURACY, PERFORMANCE = "prepare", "accuracy", "performance"
PASS, FAILED, IDLE = "pass", "failed", "idle"
REGRESSED, IMPROVED, SIMILAR, NO_BASELINE = "regressed", "improved", "similar", "no baseline"

# A baseline's time is the median of its first results. More would steady it no further, and would let it creep.
_BASELINE_RESULTS = 7


class Commit(NamedTuple):
    hash: str  # empty outside git
    subject: str
    committed_s: int
    dirty: bool

    def __str__(self) -> str:
        if not self.hash:
            return f"{datetime.fromtimestamp(self.committed_s, timezone.utc):%Y-%m-%d %H:%M} UTC"
        return self.hash[:8] + "+edits" * self.dirty


class CellName(NamedTuple):
    suite: str
    model: str
    target: str


class LayerChange(NamedTuple):
    name: str
    before: str  # what the layer was, or nothing if it is new
    after: str  # what it is, or nothing if it is gone
    change_ms: float


class Record(NamedTuple):
    """One cell's result in one check."""

    failed_stage: str | None = None
    message: str = ""
    verdict: str | None = None  # None if it was not timed
    latency_ms: float | None = None
    change: float | None = None  # from the baseline, as a share
    noise: float | None = None  # how large a change the measurements could not tell from none
    spread: float | None = None  # how much slower its median round was than its best
    reference_ms: float | None = None  # the reference kernel's time beside it
    model_hash: str = ""
    setup_hash: str = ""  # of the target and the input shapes: times are compared only where it is equal
    is_baseline: bool = False
    layers: tuple[LayerChange, ...] = ()


class Entry(NamedTuple):
    commit: Commit
    record: Record


class Baseline(NamedTuple):
    commit: Commit
    model_hash: str
    model_path: Path
    alike: tuple[Record, ...]  # the first results since then with the cell's present model file and setup


class Standing(NamedTuple):
    """A cell's newest result. If it failed: the first in its unbroken run of such failures, and the one before."""

    cell: CellName
    newest: Entry
    first_bad: Commit | None
    last_good: Commit | None


class History:
    """`other_branches` picks, from the stored commits' hashes, those whose results are to be passed over."""

    def __init__(
        self, connection: sqlite3.Connection, folder: Path, other_branches: Callable[[Iterable[str]], set[str]]
    ) -> None:
        self._db, self._models = connection, folder / "baselines"
        rows = connection.execute("SELECT id, hash, subject, committed_s, dirty FROM checks").fetchall()
        hidden = other_branches({row[1] for row in rows if row[1]})
        self.commits = {row[0]: Commit._make((*row[1:4], bool(row[4]))) for row in rows if row[1] not in hidden}
        self.hidden_checks = len(rows) - len(self.commits)
        self._cells = self._stored_cells()

    def _stored_cells(self) -> dict[CellName, int]:
        return {CellName(*row[1:]): row[0] for row in self._db.execute("SELECT * FROM cells ORDER BY id")}

    def _entries(self, cell: CellName, clauses: str, *values: object) -> Iterator[Entry]:
        query = f"SELECT run, {', '.join(Record._fields)} FROM results WHERE cell = ? {clauses}"
        for run, *fields, is_baseline, layers in self._db.execute(query, (self._cells.get(cell), *values)):
            if run in self.commits:
                changes = tuple(LayerChange(*each) for each in json.loads(layers)) if layers else ()
                yield Entry(self.commits[run], Record._make((*fields, bool(is_baseline), changes)))

    def baseline(self, cell: CellName, now: Commit, model_hash: str, setup_hash: str) -> Baseline | None:
        query = """SELECT committed_s, run, model_hash FROM results INDEXED BY baselines
            WHERE cell = ? AND is_baseline AND committed_s <= ? ORDER BY committed_s DESC, run DESC"""
        rows = self._db.execute(query, (self._cells.get(cell), now.committed_s))
        start = next((row for row in rows if row[1] in self.commits), None)
        if start is None:
            return None
        alike = self._entries(
            cell,
            """AND (committed_s, run) >= (?, ?) AND model_hash = ? AND setup_hash = ?
            AND (is_baseline OR verdict != ?) ORDER BY committed_s, run""",
            *(*start[:2], model_hash, setup_hash, REGRESSED),
        )
        records = tuple(entry.record for entry in itertools.islice(alike, _BASELINE_RESULTS))
        return Baseline(self.commits[start[1]], start[2], self._models / start[2], records)

    def keep_model(self, model_hash: str, content: bytes) -> None:
        if not (self._models / model_hash).is_file():
            write_atomically(self._models / model_hash, content)

    def record(self, commit: Commit, records: Mapping[CellName, Record]) -> None:
        """One check, all or nothing."""
        with self._db as db:
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            run = db.execute("INSERT INTO checks VALUES (NULL, ?, ?, ?, ?, ?)", (now, *commit)).lastrowid or 0
            self._cells = self._stored_cells()  # another check may have added some before this one took the lock
            for cell, record in records.items():
                if cell not in self._cells:
                    self._cells[cell] = db.execute("INSERT INTO cells VALUES (NULL, ?, ?, ?)", cell).lastrowid or 0
                layers = json.dumps(record.layers) if record.layers else ""
                row = (self._cells[cell], commit.committed_s, run, *record[:-1], layers)
                db.execute(f"INSERT INTO results VALUES ({', '.join('?' * len(row))})", row)
        self.commits[run] = commit

    def newest_first(self, cell: CellName, until_s: float = float("inf")) -> Iterator[Entry]:
        return self._entries(cell, "AND committed_s <= ? ORDER BY committed_s DESC, run DESC", until_s)

    def standing(self, cell: CellName, until_s: float = float("inf")) -> Standing | None:
        entries = self.newest_first(cell, until_s)
        newest = next(entries, None)
        if newest is None or newest.record.failed_stage is None:
            return newest and Standing(cell, newest, None, None)
        first_bad, stage = newest.commit, newest.record.failed_stage
        for commit, record in entries:
            if record.failed_stage == stage:
                first_bad = commit
            elif record.failed_stage is None or STAGES.index(record.failed_stage) > STAGES.index(stage):
                return Standing(cell, newest, first_bad, commit)
            # A failure at an earlier stage, such as a board that was off, says nothing about this one.
        return Standing(cell, newest, first_bad, None)

    def standings(self) -> list[Standing]:
        return [found for cell in self._cells if (found := self.standing(cell))]

    def series(self, cell: CellName) -> list[tuple[int, float, bool, bool]]:
        """In commit order, each timed result's run, its latency, whether it failed and whether it is a baseline."""
        query = """SELECT run, latency_ms, failed_stage IS NOT NULL, is_baseline FROM results
            WHERE cell = ? AND latency_ms IS NOT NULL ORDER BY committed_s, run"""
        return [row for row in self._db.execute(query, [self._cells[cell]]) if row[0] in self.commits]
