"""Stores one target's raw samples as they arrive, and loads them for fitting."""

from __future__ import annotations

import dataclasses
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from math import ceil
from typing import NamedTuple

import msgpack

from host.system.errors import UserError
from host.workspace.graphs import pack_graphs, unpack_graphs
from host.workspace.trials import Pace, Round, RoundResult, Trial, burst_latency
from predictor import Target
from predictor.target import stored_target
from protocol import Condition, DeviceInfo

_FEWEST_LOADED = 80  # of each source, however low the limit


class Sweep(NamedTuple):
    id: int
    budget_s: float
    spent_s: float


class BatchCondition(NamedTuple):
    reference_ns: int
    temperature_c: float | None
    throttled: bool | None
    frequency_khz: int | None
    load: float | None


def stored_targets(connection: sqlite3.Connection) -> dict[int, Target]:
    rows = connection.execute("SELECT id, description FROM targets ORDER BY id")
    return {number: stored_target(json.loads(text)) for number, text in rows}


def find_series(connection: sqlite3.Connection, name: str | None) -> Series:
    """The newest series of the target with this number or device name, or of the only target."""
    targets = stored_targets(connection)
    found = [target for number, target in targets.items() if name in (None, str(number), target.device)]
    if len(found) == 1:
        return Series(connection, found[0])
    if not targets:
        raise UserError("the workspace holds no sweep", "Run: lathost sweep")
    cause = "the workspace holds several targets" if found else f"the workspace has no target named {name}"
    listed = "".join(f"\n  --target {number}  {target}" for number, target in targets.items())
    raise UserError(cause, f"Choose one:{listed}")


class Series:
    """The sweeps of one target that are fitted together: the newest such series, or with `fresh` a new one.

    A fresh series whose last sweep was interrupted is taken up again.
    """

    def __init__(self, connection: sqlite3.Connection, target: Target, fresh: bool = False) -> None:
        self._db, self.target, self.is_fresh = connection, target, fresh
        self._target_id = next((n for n, stored in stored_targets(connection).items() if stored == target), None)
        newest = connection.execute("SELECT max(series) FROM sweeps WHERE target = ?", [self._target_id]).fetchone()[0]
        self._number = newest or 1
        last_is_open = "SELECT is_fresh AND NOT finished FROM sweeps WHERE id IN own ORDER BY id DESC"
        if newest and fresh and not self._select(last_is_open).fetchone()[0]:
            self.start_anew()

    def start_anew(self) -> None:
        self._number += 1

    def go_back_to_finished(self) -> bool:
        """From the fragment of an interrupted --fresh to the newest series with a whole sweep, if there is one."""
        query = """SELECT max(series) FROM sweeps WHERE target = ? AND finished
            AND EXISTS (SELECT 1 FROM trials WHERE sweep = sweeps.id AND role != 'cut')"""
        newest = self._number
        self._number = self._db.execute(query, [self._target_id]).fetchone()[0] or newest
        return self._number != newest

    def _select(self, query: str, *values: object) -> sqlite3.Cursor:
        """In the query, `own` is this series' sweeps."""
        own = "WITH own AS (SELECT id FROM sweeps WHERE target = ? AND series = ?) "
        return self._db.execute(own + query, (self._target_id, self._number, *values))

    def interrupted(self, is_cuts: bool = False) -> Sweep | None:
        """One that stopped before its first batch holds nothing to resume."""
        query = """SELECT id, budget_s, spent_s FROM sweeps
            WHERE id IN own AND NOT finished AND spent_s > 0 AND is_cuts = ? ORDER BY id DESC"""
        row = self._select(query, is_cuts).fetchone()
        return row and Sweep(*row)

    def begin(self, budget_s: float, info: DeviceInfo, is_cuts: bool = False) -> Sweep:
        with self._db:
            if self._target_id is None:
                description = json.dumps(dataclasses.asdict(self.target))
                self._target_id = self._db.execute("INSERT INTO targets VALUES (NULL, ?)", [description]).lastrowid
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            row = self._target_id, self._number, now, json.dumps(dataclasses.asdict(info)), budget_s
            query = "INSERT INTO sweeps VALUES (NULL, ?, ?, ?, ?, ?, 0, 0, ?, ?)"
            number = self._db.execute(query, (*row, self.is_fresh, is_cuts)).lastrowid
        return Sweep(number or 0, budget_s, 0.0)

    def finish(self, sweep: Sweep) -> None:
        with self._db:
            self._db.execute("UPDATE sweeps SET finished = 1 WHERE id = ?", [sweep.id])

    def record(
        self,
        sweep: Sweep,
        spent_s: float,
        device_id: str,
        condition: Condition,
        reference_ns: int,
        outcomes: Sequence[RoundResult],
    ) -> None:
        """One batch, all or nothing."""
        with self._db as db:
            sensors = condition.temperature_c, condition.throttled, condition.frequency_khz, condition.load
            row = sweep.id, device_id, spent_s, reference_ns, *sensors
            batch = db.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
            db.execute("UPDATE sweeps SET spent_s = ? WHERE id = ?", (spent_s, sweep.id))
            for trial, timed, results, error in outcomes:
                if trial.id is None:
                    described = sweep.id, trial.role, trial.source, error, pack_graphs(trial.graphs)
                    trial.id = db.execute("INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?)", described).lastrowid
                if timed:
                    db.execute(
                        "INSERT INTO rounds VALUES (?, ?, ?, ?, ?, ?)",
                        (trial.id, batch, msgpack.packb([each.samples_ns for each in results]), *timed[1:]),
                    )

    def counts(self, role: str) -> dict[str, int]:
        """How many trials of each source have been timed."""
        query = "SELECT source, count(*) FROM trials WHERE sweep IN own AND role = ? AND error IS NULL GROUP BY source"
        return dict(self._select(query, role))

    def trials(self, role: str, most: int | None = None, weights: Mapping[str, float] | None = None) -> Iterator[Trial]:
        """Timed trials. Past `most`, sources give their newest, in proportion to their weights (by default, counts)."""
        counts = self.counts(role)
        claims = {source: (weights or counts).get(source, 1e-3) for source in counts}
        left, unserved = sum(counts.values()) if most is None else most, sum(claims.values())
        for source in sorted(counts, key=lambda source: (counts[source] / claims[source], source)):
            taken = min(
                counts[source], max(ceil(left * claims[source] / max(unserved, claims[source])), _FEWEST_LOADED)
            )
            left, unserved = left - taken, unserved - claims[source]
            rows = self._select(
                """, chosen AS (SELECT id FROM trials WHERE sweep IN own AND role = ? AND source = ? AND error IS NULL
                    ORDER BY id DESC LIMIT ?)
                SELECT id, graphs, samples, reference_ns, disturbed, cost_ns FROM trials JOIN rounds ON trial = id
                WHERE id IN chosen ORDER BY id""",
                *(role, source, taken),
            )
            found: dict[int, Trial] = {}
            for number, graphs, samples, reference_ns, disturbed, cost_ns in rows:
                if number not in found:
                    found[number] = Trial(role, source, unpack_graphs(graphs), id=number)
                latencies = tuple(map(burst_latency, msgpack.unpackb(samples)))
                found[number].rounds.append(Round(latencies, reference_ns, bool(disturbed), cost_ns))
            yield from found.values()

    def trial_ids(self, sweep: Sweep) -> set[int]:
        return {row[0] for row in self._db.execute("SELECT id FROM trials WHERE sweep = ?", [sweep.id])}

    def failures(self) -> dict[str, str]:
        """The families of which no kernel ran, each with one of the reasons."""
        query = "SELECT source, max(error) FROM trials WHERE sweep IN own AND role IN ('kernel', 'cut') GROUP BY source"
        return dict(self._select(query + " HAVING count(error) = count(*)"))

    def batches(self) -> list[BatchCondition]:
        columns = ", ".join(BatchCondition._fields)
        return [
            BatchCondition(*row)
            for row in self._select(f"SELECT {columns} FROM batches WHERE sweep IN own ORDER BY id")
        ]

    def pace(self) -> Pace:
        query = "SELECT r.reference_ns FROM rounds r JOIN batches b ON r.batch = b.id WHERE sweep IN own"
        return Pace.of([row[0] for row in self._select(query)])

    def starts(self) -> list[str]:
        return [started for started, _, _ in self.history()]

    def history(self) -> list[tuple[str, float, dict]]:
        """Each sweep's start, its seconds, and what the device said of itself."""
        rows = self._select("SELECT started, spent_s, device FROM sweeps WHERE id IN own ORDER BY id")
        return [(started, spent_s, json.loads(device)) for started, spent_s, device in rows]
