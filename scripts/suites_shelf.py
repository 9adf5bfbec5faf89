"""A suite of ten real models on two agents: reruns with no change, then three planted faults.

LATHOST_CORPUS=... python scripts/suites_shelf.py [--reruns 30] [--folder DIR] [--no-faults]
"""

import argparse
import copy
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from agents import RunningAgent
from ai_edge_litert.tools import flatbuffer_utils

from host import cli
from host.devices import open_device
from host.measuring.bench import measure
from protocol import Job, RuntimeOptions

ALTERED, UNRUNNABLE, SLOWED = "resnet8_cifar_f32", "kws_ds_cnn_int8", "mobilenet_v1_025_224_f32"
OTHERS = (
    *("autoencoder_toycar_f32", "blazeface_front_int8", "blazeface_short_range_f16", "hand_recrop_f32"),
    *("mobilenet_v1_050_160_uint8", "vww_96_int8", "yolo_face_int8"),
)
FILES = {name: Path(f"{name}.tflite") for name in (ALTERED, UNRUNNABLE, SLOWED, *OTHERS)}


def lathost(*args: str) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()):
        cli.run(args)
    return output.getvalue()


def check() -> list[dict]:
    return json.loads(lathost("check", "suite.toml", "--json"))["cells"]


def commit(subject: str) -> str:
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "add", "--", "*.tflite", "suite.toml"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", subject], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def with_altered_weights(data: bytes) -> bytes:
    """One in twenty of the largest layer's weights is set to zero."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(data))
    buffer = max((each for each in model.buffers if each.data is not None), key=lambda each: len(each.data))
    weights = np.frombuffer(bytes(buffer.data), np.float32).copy()
    weights[::20] = 0
    buffer.data = weights.view(np.uint8)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def with_side_branch(data: bytes, filters: int) -> bytes:
    """The first convolution again, on fewer pixels, as one more output. The model's own outputs stay as they are."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(data))
    graph, stride = model.subgraphs[0], 8
    operator = copy.deepcopy(graph.operators[0])
    operator.builtinOptions.strideH = operator.builtinOptions.strideW = stride
    side = graph.tensors[operator.inputs[0]].shape[1] // stride
    added = []
    for name, shape in (("weights", [filters, 3, 3, 3]), ("bias", [filters]), ("planted", [1, side, side, filters])):
        tensor, buffer = copy.deepcopy(graph.tensors[operator.outputs[0]]), type(model.buffers[0])()
        tensor.name, tensor.shape, tensor.buffer = name, shape, len(model.buffers)
        buffer.data = None if name == "planted" else np.full(np.prod(shape), 0.01, np.float32).view(np.uint8)
        added.append(len(graph.tensors))
        graph.tensors.append(tensor)
        model.buffers.append(buffer)
    operator.inputs, operator.outputs = [operator.inputs[0], *added[:2]], added[2:]
    graph.operators.append(operator)
    graph.outputs = [*graph.outputs, added[2]]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def a_tenth_slower(data: bytes) -> tuple[bytes, float]:
    """Of several widths of the branch, the one that `lathost bench` finds nearest to 10%, with its figure."""
    versions = [with_side_branch(data, filters) for filters in range(64, 321, 16)]
    with open_device() as device:
        found = measure(device, RuntimeOptions(), [Job(0, (each,)) for each in (data, *versions)])
    slowdowns = [each.latency_ms / found[0].latency_ms - 1 for each in found[1:]]
    return min(zip(versions, slowdowns), key=lambda pair: abs(pair[1] - 0.1))


def start(corpus: Path, agents: list[RunningAgent]) -> None:
    """Makes the repository and its baselines, or points an earlier run's at the new agents."""
    new = not Path("suite.toml").exists()
    if new:
        for file in FILES.values():
            shutil.copyfile(corpus / "everyday" / file, file)
        lathost("check", "suite.toml", "--init", *map(str, FILES.values()))
        subprocess.run(["git", "init", "-q"], check=True)
    models = Path("suite.toml").read_text().partition("[models.")
    targets = "".join(f'[targets.agent{n}]\ndevice = "{agent.spec}"\n' for n, agent in enumerate(agents, 1))
    Path("suite.toml").write_text(targets + "".join(models[1:]))
    commit("Name the agents")
    assert not new or all(cell["accuracy"] == "pass" and cell["verdict"] == "no baseline" for cell in check())


def rerun(count: int) -> bool:
    started, cells = time.monotonic(), []
    for number in range(count):
        commit(f"Change nothing ({number + 1})")
        cells += check()
    alarms = [cell for cell in cells if cell["failed_stage"] or cell["verdict"] != "similar"]
    changes, noises = (np.abs([cell[key] or 0 for cell in cells]) for key in ("change", "noise"))
    print(f"{count} reruns, {len(cells)} cells, {(time.monotonic() - started) / count:.1f} s a run: ", end="")
    print(f"{len(alarms)} verdicts other than similar", *alarms, sep="\n")
    print(f"change: median {np.median(changes):.1%}, most {changes.max():.1%}; median noise {np.median(noises):.1%}")
    return not alarms


def plant_faults(corpus: Path) -> bool:
    slower, slowdown = a_tenth_slower(FILES[SLOWED].read_bytes())
    FILES[SLOWED].write_bytes(slower)
    FILES[ALTERED].write_bytes(with_altered_weights(FILES[ALTERED].read_bytes()))
    shutil.copyfile(corpus / "unrunnable" / "keyword_scrambled_8bit_svdf.tflite", FILES[UNRUNNABLE])
    bad = commit("Plant three faults")
    planted = {ALTERED: "accuracy", UNRUNNABLE: "prepare", SLOWED: "performance"}
    right = all(cell["failed_stage"] == planted.get(cell["model"]) for cell in check())
    commit("Change nothing again")
    failed = [cell for cell in check() if cell["failed_stage"]]
    right &= len(failed) == 6 and all(cell["first_bad_commit"] == bad for cell in failed)
    right &= all(cell["layers"][0]["name"] == "planted" for cell in failed if cell["model"] == SLOWED)
    print(lathost("history", "--html", "history.html"))
    print(f"planted slowdown {slowdown:+.1%}; all three faults caught and blamed on both agents, and no other: {right}")
    return right


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--reruns", type=int, default=30)
    parser.add_argument("--folder", type=Path, help="keep the repository here, and go on with it if it exists")
    parser.add_argument("--no-faults", action="store_true", help="stop after the reruns, to go on later")
    args = parser.parse_args()
    corpus = Path(os.environ["LATHOST_CORPUS"]).resolve() / "models"
    with tempfile.TemporaryDirectory() as scratch, RunningAgent(f"{scratch}/a") as a, RunningAgent(f"{scratch}/b") as b:
        os.environ.update(LATHOST_PAIRING_CODE=f"{a.code},{b.code}", XDG_CONFIG_HOME=scratch)
        folder = args.folder or Path(scratch, "project")
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        start(corpus, [a, b])
        passed = [not args.reruns or rerun(args.reruns), args.no_faults or plant_faults(corpus)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
