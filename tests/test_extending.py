"""Runs the examples in docs/extending.md, and the command runtime's and plug-ins' faults."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from device_agent.runtimes.command import times_ns
from host.devices import open_device
from host.system.errors import UserError
from predictor import Predictor
from protocol import Job, RuntimeOptions, piece_bytes
from tests.agents import ROOT, lathost, one_operator, wait_for

COMMAND = RuntimeOptions("command")


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """A folder with the page's files, on the path, with the entry points registered as pip would."""
    pytest.importorskip("ai_edge_litert")
    page = (ROOT / "docs" / "extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    groups = re.findall(r'\[project.entry-points."(.*)"\]\n(.*) = "(.*)"', (tmp_path / "pyproject.toml").read_text())
    (record := tmp_path / "lathost_example-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: lathost-example\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*group) for group in groups))
    pieces = one_operator()
    (tmp_path / "model.tflite").write_bytes(pieces[0] + bytes(piece_bytes(pieces[1])))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    return tmp_path


@pytest.mark.skipif(os.name != "posix", reason="the example is a shell script")
def test_the_example_tool_is_timed_through_the_command_runtime(examples, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    script = 'lathost() { python -m host "$@"; }; . ./bench.sh'
    done = subprocess.run(["sh", "-c", script], cwd=examples, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)
    assert row["runs"] % 10 == 0
    assert 0 < row["latency_ms"] < row["load_ms"] / 10  # the tool's own times, and not its start-up


def test_the_example_runtime_is_listed_and_runs(examples):
    with open_device() as device:
        with pytest.raises(UserError, match=r"Available there: tflite.*reference"):
            device.runtime("no-such")
        (result,) = device.run(RuntimeOptions("reference"), [Job(0, one_operator(), want_outputs=True)])
        assert result.samples_ns and result.outputs["y"].shape == (64,)
        (refused,) = device.run(RuntimeOptions("reference", settings={"a": "b"}), [Job(0, one_operator())])
        assert refused.error == "reference takes no signature and no options"


# In a process of its own, since plug-ins are loaded once.
SWEEP = """
from pathlib import Path
from host.sweeping.sweep import sweep
from host.workspace import open_database
from tests.simulated import SimulatedDevice, bench_of

with open_database(Path("workspace")) as connection:
    print(sweep(bench_of(SimulatedDevice(), connection), 3, ["float32"]).to_json())
"""


def test_the_example_entry_and_probe_reach_the_predictor(examples):
    done = subprocess.run([sys.executable, "-c", SWEEP], cwd=examples, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    predictor = Predictor.from_json(done.stdout)
    assert predictor.kernels["ATAN2/float32"].samples > 0
    assert ("CONV_2D/float32", "ELU/float32") in [rule.pattern for rule in predictor.fusions]


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [('"out:C"', '"rows"', "ATAN2 has no quantity rows"), ('("conv",', '("convolution",', "'convolution'")],
)
def test_a_faulty_plug_in_is_named(examples, right, wrong, cause):
    source = examples / "example_kernels.py"
    source.write_text(source.read_text().replace(right, wrong))
    done = lathost("sweep", "--budget", "2s", "-o", examples / "p.json", "--workspace", examples / "w")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "the plug-in example" in done.stderr and cause in done.stderr


@pytest.mark.parametrize(
    ("output", "template", "expected"),
    [
        ("loading 3 layers\n1.5 ms\n 20us \n7\ntotal 9 ms\n", "", (1_500_000, 20_000)),
        ("Init: 90, Warmup (avg): 70, Inference (avg): 1.5e+03\n", "Inference (avg): {us}", (1_500_000,)),
        ("mean =   0.25 ms, max = 9 ms", "mean = {ms} ms", (250_000,)),
        ("12 ms/run, 13.5 ms/run", "{ms} ms/run", (12_000_000, 13_500_000)),
        ("took 1,234 us\ntook -5 us\ntook 0 us", "took {us}", ()),
        ("took 1,234 us", "{us} us", ()),
    ],
)
def test_times_are_read_as_tools_print_them_and_never_in_part(output, template, expected):
    assert times_ns(output, template) == expected


def with_tool(code, *more):
    return open_device(agent_args=["--command", shlex.join([sys.executable, "-S", "-c", code, "{model}"]), *more])


def test_a_tool_that_fails_costs_one_job_and_gets_nothing_from_the_host_but_the_model():
    with with_tool("import sys; text = open(sys.argv[1]).read(); print(text); sys.exit(text == 'broken')") as device:
        failed, mute, timed = device.run(COMMAND, [Job(0, (text,)) for text in (b"broken", b"hello", b"2 ms\n3 ms")])
        assert failed.error.endswith("ended with status 1: broken")
        assert "printed no time" in mute.error
        assert timed.samples_ns == (2_000_000, 3_000_000)
        (result,) = device.run(RuntimeOptions("command", settings={"command": "echo"}), [Job(0, (b"2 ms",))])
        assert "takes no --option" in result.error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_a_tool_that_hangs_is_ended(tmp_path):
    record = tmp_path / "pid"
    with with_tool(f"import os, time; print(os.getpid(), file=open({str(record)!r}, 'w')); time.sleep(60)") as device:
        assert "did not finish" in device.run(COMMAND, [Job(0, (b"",), timeout_s=1)])[0].error

    def is_gone():
        try:
            return ") Z" in Path(f"/proc/{int(record.read_text())}/stat").read_text()
        except OSError:
            return True

    wait_for(is_gone)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((), "without --command"), (("--command", "no-such-tool {model}"), "not a program")],
)
def test_a_command_that_is_not_set_up_says_why(arguments, cause):
    with open_device(agent_args=arguments) as device, pytest.raises(UserError, match=cause):
        device.runtime("command")
