"""`lathost pair`, and what it stores."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from agents import ROOT, RunningAgent

from device_agent import hardware
from device_agent.identity import State, StateError
from host import cli
from host.devices import open_device, pairings
from host.devices.link import Address
from host.system.errors import UserError
from protocol.pairing import new_code

FIXTURES = Path(__file__).parent / "fixtures"


def test_pairing_lasts_until_the_code_is_reset(tmp_path, capsys, monkeypatch):
    with RunningAgent(tmp_path, "--name", "Shelf") as agent:
        assert cli.run(["pair", agent.spec, new_code()]) == 1
        assert "does not match" in capsys.readouterr().err and pairings.load() == {}
        assert cli.run(["pair", agent.spec, *agent.code.lower().split("-")]) == 0
        if os.name == "posix":
            files = [*pairings.folder().iterdir(), tmp_path / "agent.json"]
            assert [file.stat().st_mode & 0o777 for file in files] == [0o600, 0o600]

        monkeypatch.setitem(sys.modules, "zeroconf", None)
        monkeypatch.setattr("host.devices.discovery.SEARCH_S", 1.0)
        with open_device("shelf") as device:
            assert device.info.name == "Shelf" and not device.is_local
            assert cli.run(["devices"]) == 0
            row = capsys.readouterr().out.splitlines()[1].split()
            assert row[:2] == ["Shelf", agent.spec] and row[-2:] == ["yes", "yes"]

        reset = [sys.executable, "-m", "device_agent", "--state", tmp_path, "--reset-code"]
        code = subprocess.check_output(reset, cwd=ROOT, text=True).strip()
        with pytest.raises(UserError, match="does not match"):
            open_device("shelf").__enter__()
        monkeypatch.setenv("LATHOST_PAIRING_CODE", f"{new_code()}, {code}")
        with open_device("shelf") as again:
            assert again.info.id == device.info.id


@pytest.mark.parametrize(
    ("device", "code", "cause"),
    [
        ("127.0.0.1:1", "short", "20 letters"),
        ("127.0.0.1:99999", "0" * 20, "is not a device"),
        ("http://127.0.0.1:80", "0" * 20, "is not a device"),
        ("local", "0" * 20, "needs no pairing"),
        ("nobody", "0" * 20, "no device called nobody"),
    ],
)
def test_a_bad_device_or_code_is_named(device, code, cause, capsys, monkeypatch):
    monkeypatch.setattr("host.devices.discovery.SEARCH_S", 0.05)
    assert cli.run(["pair", device, code]) == 1
    assert cause in capsys.readouterr().err


def test_a_version_1_pairing_opens_and_a_newer_one_is_named(capsys):
    pairings.folder().mkdir(parents=True)
    shutil.copy(FIXTURES / "pairing-v1.json", pairings.folder())
    (pairings.folder() / "newer.json").write_text('{"version": 2}')
    (pairing,) = pairings.load().values()
    address = Address("127.0.0.1", 7433)
    assert pairing == pairings.Pairing("3fa2c1d09be47a65", "raspberrypi", address, "00000-11111-22222-33333")
    assert "newer.json is damaged or from a newer lathost" in capsys.readouterr().err


def test_a_version_1_agent_state_opens_and_clones_of_it_stay_distinct(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    shutil.copy(FIXTURES / "agent-v1.json", tmp_path / "agent.json")
    original = State(tmp_path).identity()
    assert (original.id, original.code) == ("35355e01355aa705", "00000-11111-22222-33333")
    (tmp_path / "proc/device-tree").mkdir(parents=True)
    (tmp_path / "proc/device-tree/serial-number").write_text("10000000aabbccdd\0")
    assert State(tmp_path).identity().id != original.id
    (tmp_path / "agent.json").write_text("{")
    with pytest.raises(StateError, match="damaged"):
        State(tmp_path).identity()
