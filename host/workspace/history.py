"""Stores suites' results by commit, with the model files that later results are judged against."""

from __future__ import annotations

import hashlib
import itertools
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from host.system.files import write_atomically

STAGES = PREPARE, ACCURACY, PERFORMANCE = "prepare", "accuracy", "performance"
# BUSY is both a stage's status and a verdict: the device was too disturbed to tell a pass from a regression.
PASS, FAILED, IDLE, BUSY = "pass", "failed", "idle", "busy"
REGRESSED, IMPROVED, SIMILAR, NO_BASELINE = "regressed", "improved", "similar", "no baseline"

# A baseline's time is the median of its first results. More would steady it no further, and would let it creep.
_BASELINE_RESULTS = 7


class Commit(NamedTuple):
    hash: str  # empty outside git
    subject: str
    committed_s: int  # its date, or a later one of what it follows, so that history is in the order of descent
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


class CommitRecord(NamedTuple):
    commit: Commit
    record: Record


class Baseline(NamedTuple):
    commit: Commit
    model_hash: str
    model_path: Path | None  # None if the workspace has lost its copy of the file
    alike: tuple[Record, ...]  # the first results since then with the cell's present model file and setup
    own: tuple[Record, ...]  # the same with the baseline's model file
    place_s: int  # where it stands in the cell's history


class Standing(NamedTuple):
    """A cell's newest result. If it failed: the first in its unbroken run of such failures, and the one before."""

    cell: CellName
    newest: CommitRecord
    first_bad: Commit | None
    last_good: Commit | None


def hash_of(model: bytes) -> str:
    return hashlib.sha256(model).hexdigest()[:32]


class History:
    """`other_branches` picks, from the stored commits' hashes, those whose results are to be passed over."""

    def __init__(
        self, connection: sqlite3.Connection, folder: Path, other_branches: Callable[[Iterable[str]], set[str]]
    ) -> None:
        self._db, self._models = connection, folder / "baselines"
        rows = connection.execute("SELECT id, hash, subject, committed_s, dirty FROM checks").fetchall()
        hidden = other_branches({row[1] for row in rows if row[1]})
        self._every_commit = {row[0]: Commit._make((*row[1:4], bool(row[4]))) for row in rows}
        self.commits = {run: commit for run, commit in self._every_commit.items() if commit.hash not in hidden}
        self.hidden_checks = len(rows) - len(self.commits)
        self._cells = self._stored_cells()

    def _stored_cells(self) -> dict[CellName, int]:
        return {CellName(*row[1:]): row[0] for row in self._db.execute("SELECT * FROM cells ORDER BY id")}

    def _records(self, cell: CellName, clauses: str, *values: object) -> Iterator[tuple[int, Record]]:
        """Each with its run, from any branch."""
        query = f"SELECT run, {', '.join(Record._fields)} FROM results WHERE cell = ? {clauses}"
        for run, *fields, is_baseline, layers in self._db.execute(query, (self._cells.get(cell), *values)):
            changes = tuple(LayerChange(*each) for each in json.loads(layers)) if layers else ()
            yield run, Record._make((*fields, bool(is_baseline), changes))

    def baseline(self, cell: CellName, model_hash: str, setup_hash: str) -> Baseline | None:
        """The newest on this branch, whatever its date. An amended commit's is on none, and serves if no other does."""
        query = """SELECT committed_s, run, model_hash FROM results INDEXED BY baselines
            WHERE cell = ? AND is_baseline ORDER BY committed_s DESC, run DESC"""
        rows = [row for row in self._db.execute(query, [self._cells.get(cell)]) if row[1] in self._every_commit]
        if not rows:
            return None
        place_s, run, baseline_hash = next((row for row in rows if row[1] in self.commits), rows[0])

        def first_results(of_model: str) -> tuple[Record, ...]:
            clauses = """AND (committed_s, run) >= (?, ?) AND model_hash = ? AND setup_hash = ?
                AND latency_ms IS NOT NULL AND (is_baseline OR verdict != ?) ORDER BY committed_s, run"""
            found = self._records(cell, clauses, place_s, run, of_model, setup_hash, REGRESSED)
            own_branch = (record for each, record in found if each in self.commits or run not in self.commits)
            return tuple(itertools.islice(own_branch, _BASELINE_RESULTS))

        path = self._models / baseline_hash if self._has_model(baseline_hash) else None
        results = first_results(model_hash), first_results(baseline_hash)
        return Baseline(self._every_commit[run], baseline_hash, path, *results, place_s)

    def _has_model(self, model_hash: str) -> bool:
        path = self._models / model_hash
        return path.is_file() and hash_of(path.read_bytes()) == model_hash

    def keep_model(self, model_hash: str, content: bytes) -> None:
        if not self._has_model(model_hash):
            write_atomically({self._models / model_hash: content})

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
        self.commits[run] = self._every_commit[run] = commit

    def newest_first(self, cell: CellName, until_s: float = float("inf")) -> Iterator[CommitRecord]:
        found = self._records(cell, "AND committed_s <= ? ORDER BY committed_s DESC, run DESC", until_s)
        return (CommitRecord(self.commits[run], record) for run, record in found if run in self.commits)

    def standing(self, cell: CellName, until_s: float = float("inf")) -> Standing | None:
        entries = self.newest_first(cell, until_s)
        newest = next(entries, None)
        if newest is None or newest.record.failed_stage is None:
            return newest and Standing(cell, newest, None, None)
        first_bad, stage = newest.commit, newest.record.failed_stage
        for commit, record in entries:
            if record.failed_stage == stage:
                first_bad = commit
            elif record.verdict == BUSY and stage == PERFORMANCE:
                continue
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
