"""Starting, checking and bundling the agent. LATHOST_BOARD_PYTHON names a board's Python for the bundle to run on."""

import os
import subprocess
import sys

import pytest
from agents import ROOT, RunningAgent, quick_jobs

from host.devices import open_device
from host.devices.bundle import bundle
from protocol import RuntimeOptions


def agent_says(state, *args, hide=()):
    """Runs the agent to its end, with the modules in `hide` missing for it and its worker."""
    (state / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hide!r}))")
    command = [sys.executable, "-m", "device_agent", "--state", state, "--bind", "127.0.0.1", "--port", "0", *args]
    environment = {**os.environ, "PYTHONPATH": str(state)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode, done.stdout + done.stderr


def test_the_bundle_is_small_and_serves_on_its_own(tmp_path, monkeypatch):
    file = tmp_path / "agent.pyz"
    file.write_bytes(bundle())
    assert file.stat().st_size < 100_000
    python = os.path.abspath(os.environ.get("LATHOST_BOARD_PYTHON", sys.executable))
    with RunningAgent(tmp_path / "state", launcher=(python, "-I", file), cwd=tmp_path) as agent:
        monkeypatch.setenv("LATHOST_PAIRING_CODE", agent.code)
        with open_device(agent.spec) as device:
            (result,) = device.run(RuntimeOptions(), quick_jobs(1, want_outputs=True))
    assert result.samples_ns and result.outputs["y"].shape == (64,) and result.fallback_ops == 0


def test_check_passes_here_even_without_zeroconf(tmp_path):
    status, text = agent_says(tmp_path, "--check", hide=("zeroconf",))
    assert status == 0 and "ok    tflite" in text and "pip install zeroconf" in text


@pytest.mark.parametrize(
    ("hide", "advice"),
    [
        (("msgpack",), "pip install msgpack"),
        (("numpy",), "pip install numpy"),
        (("ai_edge_litert", "tflite_runtime"), "run: pip install"),
        (("ai_edge_litert.interpreter", "tflite_runtime.interpreter"), "run: pip install"),
    ],
)
def test_check_names_what_to_install(tmp_path, hide, advice):
    status, text = agent_says(tmp_path, "--check", hide=(*hide, "onnxruntime", "openvino"))
    assert status == 1 and advice in text


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and signals")
def test_agents_side_by_side_are_distinct_and_a_stopped_one_leaves_no_models(tmp_path, monkeypatch):
    with RunningAgent(tmp_path) as first, RunningAgent(tmp_path) as second:
        status, text = agent_says(tmp_path, "--port", str(first.port))
        assert status == 1 and "Choose another --port" in text
        assert agent_says(tmp_path, "--show-code") == (0, first.code + "\n")
        monkeypatch.setenv("LATHOST_PAIRING_CODE", first.code)
        with open_device(first.spec) as one, open_device(second.spec) as other:
            assert one.info.id != other.info.id
            assert one.run(RuntimeOptions(), quick_jobs(1))[0].samples_ns
            first.process.terminate()
            assert first.process.wait() == 0
        assert [path.name for path in tmp_path.glob("scratch-*")] == ["scratch-1"]
