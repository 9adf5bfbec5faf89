"""A suite of ten real models on two agents on loopback.

reruns  checks again and again with no change
faults  plants three faults in one commit

With --keep, a later run goes on with the same repository, unless faults were planted in it.
"""

from __future__ import annotations

import argparse
import copy
import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from host.devices import open_device
from host.system.errors import UserError
from host.system.terminal import say
from protocol import Job, RuntimeOptions
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.devices import measure_jobs, running_agents
from scripts.benchmarks.common.processes import python_output, run_lathost
from scripts.benchmarks.common.tables import Table, percent, signed, yes_or_no

ALTERED, UNRUNNABLE, SLOWED = "resnet8_cifar_f32", "kws_ds_cnn_int8", "mobilenet_v1_025_224_f32"
OTHERS = (
    *("autoencoder_toycar_f32", "blazeface_front_int8", "blazeface_short_range_f16", "hand_recrop_f32"),
    *("mobilenet_v1_050_160_uint8", "vww_96_int8", "yolo_face_int8"),
)
FILES = {name: f"{name}.tflite" for name in (ALTERED, UNRUNNABLE, SLOWED, *OTHERS)}
AGENTS = 2

Cell = dict  # as `lathost check --json` gives it


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reruns", type=int, default=30, metavar="N", help="default: 30")
    options.add_keep(parser, "the suite's repository")


def check(folder: Path) -> list[Cell]:
    return json.loads(python_output("-m", "host", "check", "suite.toml", "--json", cwd=folder))["cells"]


def commit(folder: Path, subject: str) -> str:
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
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
        plain_ms, *times_ms = measure_jobs(device, RuntimeOptions(), [Job(0, (each,)) for each in (data, *versions)])
    slowdowns = [ms / plain_ms - 1 for ms in times_ms]
    return min(zip(versions, slowdowns), key=lambda pair: abs(pair[1] - 0.1))


@contextmanager
def running_suite(args: argparse.Namespace) -> Iterator[Path]:
    """The suite's repository, with its baselines. One that an earlier part or run left is pointed at new agents."""
    folder = options.kept_folder(args, "project")
    suite = folder / "suite.toml"
    is_new = not suite.exists()
    with running_agents(AGENTS) as agents:
        if is_new:
            for file in FILES.values():
                shutil.copyfile(corpus.path("models", "everyday", file), folder / file)
            run_lathost("check", "suite.toml", "--init", *FILES.values(), cwd=folder)
            subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
        text = suite.read_text()
        targets = "".join(f'[targets.agent{n}]\ndevice = "{agent.spec}"\n' for n, agent in enumerate(agents, 1))
        suite.write_text(targets + text[text.index("[models.") :])
        commit(folder, "Name the agents")
        if is_new and any(cell["accuracy"] != "pass" or cell["verdict"] != "no baseline" for cell in check(folder)):
            raise UserError("the suite's first check did not pass")
        yield folder


def reruns(args: argparse.Namespace) -> Table:
    cells = []
    with running_suite(args) as folder:
        started = time.monotonic()
        for number in range(1, args.reruns + 1):
            commit(folder, f"Change nothing ({number})")
            cells += check(folder)
        each_s = (time.monotonic() - started) / args.reruns
    alarms = [cell for cell in cells if cell["failed_stage"]]
    others = [cell for cell in cells if not cell["failed_stage"] and cell["verdict"] != "similar"]
    for cell in alarms + others:
        say(f"Not similar: {cell}")
    changes = np.abs([cell["change"] or 0 for cell in cells])
    noise = np.median([cell["noise"] or 0 for cell in cells])
    say(f"The median change is {np.median(changes):.1%}, the largest {changes.max():.1%}, and the noise {noise:.1%}.")
    table = Table(("Reruns", "Cells", "One check", "False alarms", "Other verdicts than `similar`"), labels=0)
    table.add(args.reruns, len(cells), f"{each_s:.0f} s", len(alarms), len(others))
    table.require(not alarms and not others, "every cell of a rerun is similar")
    return table


def plant_faults(folder: Path) -> float:
    """Returns the slowdown that was planted."""
    slowed, altered = folder / FILES[SLOWED], folder / FILES[ALTERED]
    slower, slowdown = a_tenth_slower(slowed.read_bytes())
    slowed.write_bytes(slower)
    altered.write_bytes(with_altered_weights(altered.read_bytes()))
    crashing = corpus.path("models", "unrunnable", "keyword_scrambled_8bit_svdf.tflite")
    shutil.copyfile(crashing, folder / FILES[UNRUNNABLE])
    return slowdown


def is_blamed(cell: Cell, bad_commit: str) -> bool:
    """Whether it names the commit and, for the slower model, the layer."""
    first_layer = [layer["name"] for layer in cell["layers"][:1]]
    return cell["first_bad_commit"] == bad_commit and (cell["model"] != SLOWED or first_layer == ["planted"])


def faults(args: argparse.Namespace) -> Table:
    with running_suite(args) as folder:
        slowdown = plant_faults(folder)
        bad_commit = commit(folder, "Plant three faults")
        first = check(folder)
        commit(folder, "Change nothing again")
        still_failing = [cell for cell in check(folder) if cell["failed_stage"]]
        say(python_output("-m", "host", "history", "--html", "history.html", cwd=folder))
    planted = {
        ALTERED: ("One in twenty weights of one layer set to zero", "accuracy"),
        UNRUNNABLE: ("A model that crashes the runtime", "prepare"),
        SLOWED: (f"An added layer that costs {percent(slowdown, 1)}", "performance"),
    }
    table = Table(("Fault", "Stage", "Agents on which it fails", "Blamed rightly", "Change in time"), labels=2)
    for model, (fault, stage) in planted.items():
        caught = [cell for cell in first if cell["model"] == model and cell["failed_stage"] == stage]
        blamed = [cell for cell in still_failing if cell["model"] == model and is_blamed(cell, bad_commit)]
        changes = ", ".join(signed(cell["change"]) for cell in caught) if model == SLOWED else ""
        table.add(fault, stage, f"{len(caught)} of {AGENTS}", yes_or_no(len(blamed) == AGENTS), changes)
        table.require(len(caught) == len(blamed) == AGENTS, f"the fault in {model} is caught and blamed on both agents")
    bystanders = [cell for cell in first + still_failing if cell["failed_stage"] and cell["model"] not in planted]
    table.require(not bystanders, "no other cell fails")
    return table


PARTS = {"reruns": reruns, "faults": faults}
