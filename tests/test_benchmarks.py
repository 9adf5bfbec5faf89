"""The benchmarks' entry point, and its hold on docs/benchmarks.md. No figure is measured here."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from host import __version__
from scripts.benchmarks import BENCHMARKS, load
from scripts.benchmarks import __main__ as entry
from scripts.benchmarks.common import tables

ROOT = Path(__file__).parent.parent
MANUAL = tables.PAGE.read_text(encoding="utf-8")
PAGE = """Above
<!-- table: boards/adapt -->
old
<!-- end -->
Between
<!-- table: boards/other -->
kept
<!-- end -->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A page of two tables, of which a stand-in for `boards` makes the first and misses its target."""
    table = tables.Table(("Board", "Error"), rows=[["a|b", "30%"]], misses=["an error of at most 20%"])
    monkeypatch.setattr(entry, "load", lambda _: SimpleNamespace(PARTS={"adapt": lambda _: table}))
    monkeypatch.setattr(tables, "PAGE", tmp_path / "page.md")
    tables.PAGE.write_text(PAGE)
    return tables.PAGE


def test_the_listing_names_every_benchmark_and_needs_no_package():
    listed = subprocess.check_output([sys.executable, "-S", "-m", "scripts.benchmarks"], cwd=ROOT, text=True)
    modules = {path.stem.replace("_", "-") for path in (ROOT / "scripts/benchmarks").glob("[a-z]*.py")}
    assert set(re.findall(r"^  (\S+)  +\S", listed, re.M)) == modules


def test_a_missed_target_exits_with_1_and_the_page_is_left_alone(page, capsys):
    assert entry.main(["boards"]) == 1
    printed = capsys.readouterr()
    assert "30%" in printed.out and "at most 20%" in printed.err
    assert page.read_text() == PAGE


def test_write_replaces_only_its_own_table(page):
    for _ in range(2):
        entry.main(["boards", "--write", "--processor", "Z80"])
    table = f"| Board | Error |\n|---|--:|\n| a\\|b | 30% |\n\nMeasured with lathost {__version__} on Z80."
    assert page.read_text() == PAGE.replace("old", table)


def test_write_refuses_a_table_whose_end_is_lost(page, capsys):
    damaged = PAGE.replace("<!-- end -->", "", 1)
    page.write_text(damaged)
    entry.main(["boards", "--write"])
    assert "no place for boards/adapt" in capsys.readouterr().err
    assert page.read_text() == damaged


def test_the_manual_has_one_table_for_each_part_and_no_other():
    pytest.importorskip("onnx")
    parts = {f"{name}/{part}" for name in BENCHMARKS for part in load(name).PARTS}
    assert sorted(re.findall(r"<!-- table: (\S+) -->", MANUAL)) == sorted(parts - {"accuracy/plot"})


def test_the_manual_has_a_command_that_parses_for_each_benchmark():
    pytest.importorskip("onnx")
    commands = [shlex.split(line) for line in re.findall(r"python -m scripts\.benchmarks ([a-z].*)", MANUAL)]
    assert sorted(name for name, *_ in commands) == sorted(BENCHMARKS)
    for name, *arguments in commands:
        entry.parse(name, load(name), arguments)
