import os
from pathlib import Path

import pytest

from host import cli
from host.measuring import repeats
from host.sweeping import sweep


@pytest.fixture(autouse=True)
def _private_settings(tmp_path_factory, monkeypatch):
    """No test reads the user's pairings, or looks for devices on a real network."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("LATHOST_INTERFACE", "127.0.0.1")
    monkeypatch.delenv("LATHOST_PAIRING_CODE", raising=False)


@pytest.fixture
def at_any_pace(monkeypatch):
    """For tests of what a command says and stores, which a neighbour that slows this machine must not fail."""
    monkeypatch.setattr(repeats, "SHORTEST_SPAN_S", 0.05)
    monkeypatch.setattr(repeats, "PATIENCE_S", 2.0)
    for module in (repeats, sweep):
        monkeypatch.setattr(module, "MOST_DRIFT", 2.0)


@pytest.fixture(scope="session")
def corpus():
    """The folder of outside models and data."""
    if "LATHOST_CORPUS" not in os.environ:
        pytest.skip("LATHOST_CORPUS is not set")
    return Path(os.environ["LATHOST_CORPUS"])


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """A folder with `predictor.json` and `lathost-workspace` from one short, real sweep. Copy what you change."""
    return _sweep_into(tmp_path_factory.mktemp("swept"))


@pytest.fixture(scope="session")
def swept_onnx(tmp_path_factory):
    """The same from ONNX Runtime."""
    pytest.importorskip("onnxruntime")
    return _sweep_into(tmp_path_factory.mktemp("swept_onnx"), "--runtime", "onnxruntime")


def _sweep_into(folder, *options):
    output, workspace = folder / "predictor.json", folder / "lathost-workspace"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        assert cli.run(["sweep", "--budget", "20s", "-o", str(output), "--workspace", str(workspace), *options]) == 0
    return folder
