"""Real mDNS between network namespaces."""

import subprocess
import sys

import pytest
from agents import ROOT, lathost, listed_devices
from lan import NoNamespaces, private_lan

from host.workspace import open_database
from predictor import Predictor

HOLD = """
import sys
from host.devices import open_device
with open_device(sys.argv[1]) as device:
    print(device.info.id, flush=True)
    input()
    device.condition()
    print(device.info.id, device.reconnects)
"""


@pytest.fixture
def lan(monkeypatch):
    monkeypatch.delenv("LATHOST_INTERFACE")
    try:
        with private_lan() as network:
            yield network
    except NoNamespaces as reason:
        pytest.skip(f"no network namespaces: {reason}")


def test_a_host_finds_pairs_and_follows_two_boards_of_one_name(lan, tmp_path):
    boards = [lan.board(number, tmp_path / str(number), "--name", "raspberrypi") for number in (11, 12)]
    found = sorted(listed_devices(lan.on_host), key=lambda row: row["address"])
    assert [row["address"] for row in found] == [f"192.0.2.{n}:{board.port}" for n, board in zip((11, 12), boards)]
    assert not any(row["paired"] or row["busy"] for row in found) and "tflite" in found[0]["runtimes"][0]
    names = [row["name"] for row in found]
    refusal = lathost("pair", "raspberrypi", boards[0].code, prefix=lan.on_host).stderr
    assert names[0] != names[1] and all(name in refusal for name in names)
    for name, board in zip(names, boards):
        assert lathost("pair", name, board.code, prefix=lan.on_host).returncode == 0

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*lan.on_host, sys.executable, "-c", HOLD, names[0]], cwd=ROOT, **pipes) as holder:
        assert holder.stdout.readline().strip() == found[0]["id"]
        boards[0].kill()  # its advertisement outlives it
        lan.move(11, 21)
        boards[0].start()
        assert holder.communicate("\n")[0].split() == [found[0]["id"], "1"]

    lan.move(12, 22)
    for _ in range(4):  # a running agent looks at its addresses every few seconds
        moved = sorted(listed_devices(lan.on_host), key=lambda row: row["address"])
        if len(moved) == 2:
            break
    assert [(row["name"], row["address"][:10], row["paired"]) for row in moved] == [
        (names[0], "192.0.2.21", True),
        (names[1], "192.0.2.22", True),
    ]


def test_a_host_finds_pairs_and_sweeps_two_boards(lan, tmp_path):
    boards = {name: lan.board(11 + n, tmp_path / name, "--name", name) for n, name in enumerate(("left", "right"))}
    for name, board in boards.items():
        assert lathost("pair", name, board.code, prefix=lan.on_host).returncode == 0
    options = ["--budget", "4s", "--precision", "float32", "--workspace", tmp_path, "-o", tmp_path / "p.json"]
    sweep = lathost("sweep", *boards, *options, prefix=lan.on_host)
    assert sweep.returncode == 0, sweep.stderr
    with open_database(tmp_path) as workspace:
        sql = "SELECT count(DISTINCT device_id) FROM batches JOIN rounds ON batch = batches.id"
        assert workspace.execute(sql).fetchone() == (2,)
    assert "CONV_2D/float32" in Predictor.load(tmp_path / "p.json").kernels
