"""The workspace's SQLite file: opening it, its version, and its failures as short messages."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from host.system.errors import UserError
from predictor import Target

VERSION = 2
FILE_NAME = "workspace.sqlite"

_SCHEMA = """
CREATE TABLE targets (id INTEGER PRIMARY KEY, description TEXT NOT NULL);
-- Sweeps of one target with the same `series` are fitted together; `--fresh` starts the next series.
CREATE TABLE sweeps (
    id INTEGER PRIMARY KEY, target INTEGER NOT NULL REFERENCES targets, series INTEGER NOT NULL,
    started TEXT NOT NULL, device TEXT NOT NULL,
    budget_s REAL NOT NULL, spent_s REAL NOT NULL, finished INTEGER NOT NULL
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY, sweep INTEGER NOT NULL REFERENCES sweeps,
    role TEXT NOT NULL, source TEXT NOT NULL, error TEXT, graphs BLOB NOT NULL
);
CREATE INDEX trials_by_source ON trials (sweep, role, source, error);
-- `samples` is msgpack: for each of the trial's graphs, the nanoseconds of every timed run.
CREATE TABLE rounds (
    trial INTEGER NOT NULL REFERENCES trials, batch INTEGER NOT NULL REFERENCES batches,
    samples BLOB NOT NULL, reference_ns INTEGER NOT NULL, disturbed INTEGER NOT NULL, cost_ns INTEGER NOT NULL
);
CREATE INDEX rounds_by_trial ON rounds (trial);
-- The device's condition after each batch, and the median time of the reference kernel during it.
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, sweep INTEGER NOT NULL REFERENCES sweeps, device_id TEXT NOT NULL, at_s REAL NOT NULL,
    reference_ns INTEGER NOT NULL, temperature_c REAL, throttled INTEGER, frequency_khz INTEGER, load REAL
);
-- One run of `lathost check`. Outside git, `hash` is empty and `committed_s` is the time of the run.
CREATE TABLE checks (
    id INTEGER PRIMARY KEY, started TEXT NOT NULL,
    hash TEXT NOT NULL, subject TEXT NOT NULL, committed_s INTEGER NOT NULL, dirty INTEGER NOT NULL
);
CREATE TABLE cells (id INTEGER PRIMARY KEY, suite TEXT NOT NULL, model TEXT NOT NULL, target TEXT NOT NULL);
-- A cell's results lie together in commit order, so that its newest are read without the rest. `layers` is JSON.
CREATE TABLE results (
    cell INTEGER NOT NULL REFERENCES cells, committed_s INTEGER NOT NULL, run INTEGER NOT NULL REFERENCES checks,
    failed_stage TEXT, message TEXT NOT NULL, verdict TEXT, latency_ms REAL, change REAL, noise REAL,
    spread REAL, reference_ms REAL, model_hash TEXT NOT NULL, setup_hash TEXT NOT NULL,
    is_baseline INTEGER NOT NULL, layers TEXT NOT NULL,
    PRIMARY KEY (cell, committed_s, run)
) WITHOUT ROWID;
CREATE INDEX baselines ON results (cell, committed_s, run) WHERE is_baseline;
"""
# What brings a workspace from each version to the next. A new one is made at version 1 and then takes these steps too.
_MIGRATIONS = {
    # Whether the sweep was started with --fresh, and whether it times kernels for --for, so that either is resumed.
    1: """
ALTER TABLE sweeps ADD COLUMN is_fresh INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sweeps ADD COLUMN is_cuts INTEGER NOT NULL DEFAULT 0;
""",
}


@contextmanager
def open_database(folder: Path, create: bool = True) -> Iterator[sqlite3.Connection]:
    """Without `create` it is only read, and an older version is left as it is."""
    path = folder / FILE_NAME
    if not create and not path.is_file():
        raise UserError(f"there is no workspace in {folder}", "Name it with --workspace, or run: lathost sweep")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            _prepare(connection, path, VERSION if create else 1)
            yield connection
    except sqlite3.DatabaseError as error:
        if isinstance(error, sqlite3.OperationalError):
            next_step = (
                "What was stored before is safe. Check the disk's free space and rights, then repeat the command."
            )
        else:
            next_step = "Restore it from a copy, or choose another folder with --workspace."
        raise UserError(f"cannot use {path}: {error}", next_step) from error


@contextmanager
def sweeping(folder: Path, target: Target) -> Iterator[None]:
    """Keeps other sweeps of this target out of the workspace. The lock ends with the process, however that ends."""
    name = hashlib.sha256(repr(replace(target, device="")).encode()).hexdigest()[:12]
    # SQLite's is the one file lock that the standard library has on every system.
    with closing(sqlite3.connect(folder / f"sweep-{name}.lock", timeout=0)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            cause = f"another sweep of {target} is running in {folder}"
            raise UserError(cause, "Wait until it ends, or stop it and repeat this command.") from error
        yield


def _prepare(connection: sqlite3.Connection, path: Path, wanted_version: int) -> None:
    if _version(connection) < wanted_version:
        with connection:
            connection.execute("BEGIN IMMEDIATE")  # another command may be doing the same at this moment
            for version in range(_version(connection), wanted_version):
                for statement in (_MIGRATIONS[version] if version else _SCHEMA).split(";\n"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version + 1}")
    if _version(connection) > VERSION:
        cause = f"{path} has format version {_version(connection)}, and this lathost reads up to {VERSION}"
        raise UserError(cause, "Upgrade lathost.")


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]
