"""What people really type, and the consoles that they type it in."""

import os
import subprocess
import sys

import pytest
from agents import ROOT
from known import block, known_predictor, lathost, save
from onnx_models import onnx_of

from host import cli
from host.system.units import size_bytes
from predictor import ModelError, Network


@pytest.fixture
def files(tmp_path):
    return save(known_predictor(), tmp_path / "p.json"), save(block(), tmp_path / "模型.tflite")


def launched(*arguments, before="", **environment):
    program = f"import sys; from host.launch import main\n{before}\nsys.exit(main())"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True)


def test_options_may_stand_before_and_between_the_files(files, capsys):
    predictor, model = files
    usual = lathost(capsys, "predict", predictor, model, model, "--json", "--precision", "int8")
    assert usual[0] == 0
    assert lathost(capsys, "predict", "--json", predictor, model, "--precision", "int8", model) == usual


def test_the_version_is_the_changelogs_newest(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.run(["--version"])
    newest = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].split()[0]
    assert capsys.readouterr().out == f"lathost {newest}\n"


def test_a_name_that_the_console_cannot_show_is_escaped(files):
    done = launched("predict", *files, PYTHONIOENCODING="cp1252")
    assert (done.returncode, done.stderr) == (0, b"") and rb"\u6a21\u578b.tflite" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("module", ["argparse", "numpy"])
def test_ctrl_c_while_the_modules_load_is_no_traceback(files, module):
    interrupt = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
"""
    done = launched("predict", *files, before=interrupt)
    assert done.returncode == 130 and b"Traceback" not in done.stderr


def test_the_builder_takes_padding_as_a_number_and_names_what_it_cannot_take():
    net = Network()
    x = net.input(1, 8, 8, 3)
    assert net.conv(x, 4, 3, padding=1).shape == (1, 8, 8, 4)
    assert net.conv(x, 4, 3, 2, padding=2).shape == (1, 5, 5, 4)
    with pytest.raises(ModelError, match="padding"):
        net.conv(x, 4, 3, padding="mirrored")


def test_a_model_over_two_gigabytes_is_told_the_limit(tmp_path, capsys):
    with open(tmp_path / "huge.onnx", "wb") as file:
        file.write(onnx_of("m (float[1] x) => (float[1] y) { y = Relu (x) }"))
        file.write(b"\x32\x80\x80\x80\x80\x08")  # a doc_string of 2 GB, which takes no space on the disk
        file.truncate(file.tell() + 2**31)
    status, _, err = lathost(capsys, "bench", tmp_path / "huge.onnx")
    assert status == 1 and "limit of 2 GiB" in err


@pytest.mark.parametrize(
    ("text", "size"),
    [("500", 500), ("2KB", 2000), ("2 kib", 2048), ("2K", 2048), ("1.5MB", 1_500_000), ("1G", 1 << 30)],
)
def test_a_size_has_one_meaning(text, size):
    assert size_bytes(text) == size
