"""What format version 1 stored must open whole in every later release. Never regenerate these fixtures."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from host import cli
from host.fitting.fit import fit
from host.networks.zoo import architecture
from host.workspace import find_series, open_database
from host.workspace.database import FILE_NAME
from host.workspace.trials import CUT, KERNEL, NETWORK, PROBE
from predictor import Predictor

FIXTURES = Path(__file__).parent / "fixtures"
FIGURES = (5.83978, 7.59145, 9.86854)  # low, latency and high for MobileNetV2, as predicted by the writing release


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(gzip.decompress((FIXTURES / "workspace-v1.sqlite.gz").read_bytes()))
    return tmp_path


def test_a_version_1_predictor_gives_the_figures_that_it_gave_when_written():
    prediction = Predictor.load(FIXTURES / "predictor-v1.json").predict(architecture("mobilenet-v2"))
    assert (prediction.low_ms, prediction.latency_ms, prediction.high_ms) == pytest.approx(FIGURES, rel=1e-4)


def test_every_sample_of_a_version_1_workspace_loads_and_fits(workspace):
    with closing(sqlite3.connect(workspace / FILE_NAME)) as raw:
        (stored_rounds,) = raw.execute("SELECT count(*) FROM rounds").fetchone()
    with open_database(workspace, create=False) as connection:
        series = find_series(connection, None)
        by_role = [list(series.trials(role)) for role in (KERNEL, NETWORK, PROBE, CUT)]
        refitted = fit(series)
    assert all(by_role) and sum(len(trial.rounds) for trials in by_role for trial in trials) == stored_rounds
    written = Predictor.load(FIXTURES / "predictor-v1.json")
    assert refitted.target == written.target and refitted.kernels.keys() == written.kernels.keys()
    assert refitted.predict(architecture("mobilenet-v2")).latency_ms == pytest.approx(FIGURES[1], rel=0.1)


def test_a_version_1_workspace_that_is_opened_for_writing_is_migrated_whole(workspace):
    def contents():
        with closing(sqlite3.connect(workspace / FILE_NAME)) as raw:
            tables = [name for (name,) in raw.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            rows = {table: raw.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
            return raw.execute("PRAGMA user_version").fetchone()[0], rows

    first_version, before = contents()
    with open_database(workspace) as connection:
        refitted = fit(find_series(connection, None))
    version, after = contents()
    assert (first_version, version) == (1, 2)
    for table, rows in before.items():
        assert [new[: len(old)] for old, new in zip(rows, after[table], strict=True)] == rows
    assert refitted.predict(architecture("mobilenet-v2")).latency_ms == pytest.approx(FIGURES[1], rel=0.1)


def test_the_suite_history_of_a_version_1_workspace_loads(workspace, capsys):
    assert cli.run(["history", "--workspace", str(workspace)]) == 0
    assert "model" in capsys.readouterr().out
