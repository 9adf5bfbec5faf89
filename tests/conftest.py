import pytest


@pytest.fixture(autouse=True)
def _private_settings(tmp_path_factory, monkeypatch):
    """No test reads the user's pairings, or looks for devices on a real network."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("LATHOST_INTERFACE", "127.0.0.1")
    monkeypatch.delenv("LATHOST_PAIRING_CODE", raising=False)
