"""No command replaces a file that is not its own kind of output, and none finds out only after its work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from agents import ROOT
from known import lathost
from trained import small_cnn

from host.commands import check, sweep

WRITERS = [
    "bundle -o",
    "check --junit",
    "check --markdown",
    "history --html",
    "report predictor.json -o",
    "export -o",
    "fit -o",
    "sweep --budget 2s -o",
]
VALUABLE = ["m.tflite", "suite.toml", "notes.md", "page.html", "lathost-workspace/workspace.sqlite"]


@pytest.fixture(scope="module")
def project(swept, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(swept, folder, dirs_exist_ok=True)
    (folder / "m.tflite").write_bytes(small_cnn())
    (folder / "suite.toml").write_text('models.net.path = "m.tflite"\ntargets.desk.predictor = "predictor.json"')
    (folder / "notes.md").write_text("### `net` is our model\n")
    (folder / "page.html").write_text("<!doctype html><title>Ours</title>")
    return folder


@pytest.fixture(autouse=True)
def _in_a_checked_copy(project, tmp_path, monkeypatch, capsys):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert lathost(capsys, "check")[0] == 0


@pytest.mark.parametrize("command", WRITERS)
def test_a_file_of_another_kind_is_refused_and_kept(capsys, command):
    for name in VALUABLE:
        before = Path(name).read_bytes()
        status, _, err = lathost(capsys, *command.split(), name)
        assert status == 1 and f"{name} exists and is not" in err and Path(name).read_bytes() == before


@pytest.mark.parametrize("command", WRITERS[:-2])
def test_a_command_replaces_its_own_earlier_output(capsys, command):
    assert [lathost(capsys, *command.split(), "new/out")[0] for _ in range(2)] == [0, 0]
    assert os.listdir("new") == ["out"]


@pytest.mark.parametrize("command", ["check --junit", "check --markdown", "sweep -o"])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(capsys, monkeypatch, command):
    monkeypatch.setattr(check, "run_suite", lambda *_, **__: pytest.fail("the suite ran"))
    monkeypatch.setattr(sweep, "open_device", lambda *_, **__: pytest.fail("the sweep started"))
    status, _, err = lathost(capsys, *command.split(), "m.tflite/out")
    assert status == 1 and "cannot write m.tflite/out" in err


def test_reports_are_written_even_when_nobody_reads_the_table():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-u", "-m", "host", "check", "--junit", "out.xml"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode in (0, 1) and ElementTree.parse("out.xml").getroot().get("failures") == "0"
