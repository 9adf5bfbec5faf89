"""The manual's commands, examples and links are real."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from test_reader import file_of, small_network

from host import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/commands.md").read_text()


def blocks(text, language=r"\w*"):
    return [
        body for kind, body in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S) if re.fullmatch(language, kind)
    ]


def examples(text, language=r"\w*"):
    """Commands as they are typed. A synopsis, with its [options] or DOTS..., is not one."""
    lines = (line for block in blocks(text, language) for line in block.replace("\\\n", "").splitlines())
    found = (re.match(r"(?:\S*/)?lathost (.*)", line) for line in lines)
    return [shlex.split(each[1], comments=True) for each in found if each and not re.search(r"\[|\.\.\.", each[1])]


@pytest.fixture
def folder(swept, tmp_path, monkeypatch):
    shutil.copytree(swept, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.tflite").write_bytes(file_of(small_network()))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    text = page.read_text()
    for arguments in examples(text):
        assert cli.parse(arguments).command == arguments[0]
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_the_reference_names_every_option(command, capsys):
    with pytest.raises(SystemExit):
        cli.parse([command, "--help"])
    usage = capsys.readouterr().out.split("\n\n")[0]
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", REFERENCE, re.M | re.S))
    documented = sections[f"lathost {command}"] + sections["Shared options"]
    assert [flag for flag in re.findall(r"[\[ (](--?[a-z][\w-]*)", usage) if flag not in documented] == []


def test_the_tour_runs(folder):
    tour = examples(REFERENCE, "sh")
    assert len(tour) > 10
    for arguments in tour:
        assert cli.run(arguments) == 0, arguments


def test_the_readmes_python_runs(folder, capsys):
    (code,) = blocks((ROOT / "README.md").read_text(), "python")
    exec(code, {})
    assert float(capsys.readouterr().out.split()[0]) > 0
