"""The figures of the ONNX and nn-Meter IR readers, against a TFLite predictor of this machine.

exports    MobileNetV2 and ResNet-18 from PyTorch, against the measured time of the same networks as .tflite
ir         nn-Meter's IR samples, against the measured time of their graphs written as .tflite
published  every published ONNX model is read and predicted
large      the memory that a 500 MB model takes, and the time of ever longer graphs (Linux only)
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping
from pathlib import Path

from host.devices import open_device
from host.measuring.validation import validate
from host.networks.zoo import architecture
from host.system.terminal import format_ms, say
from predictor import Graph, LathostError, Network, Predictor, read_model
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.model_files import save
from scripts.benchmarks.common.processes import python_output
from scripts.benchmarks.common.scores import error_cell, row_of
from scripts.benchmarks.common.tables import Table
from scripts.installing.environments import ROOT, environment, run

MOST_MEMORY_MB = 150
# The map outlives the prediction, so that its resident pages can be taken off the peak.
_PEAK = """
import sys
from predictor import Predictor
from predictor.readers import model_bytes
mapped = model_bytes(sys.argv[2])
Predictor.load(sys.argv[1]).predict(memoryview(mapped))
status = dict(line.split()[:2] for line in open("/proc/self/status") if line.startswith(("VmHWM", "Rss")))
print(int(status["VmHWM:"]) - int(status["RssFile:"]) - int(status["RssShmem:"]))
"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser)
    kept = ROOT / "build" / "exports"
    parser.add_argument("--exports", type=options.absolute, default=kept, metavar="DIR", help="default: build/exports")
    parser.add_argument("--torch-python", metavar="PYTHON", help="with torch, onnx and onnxscript (default: make one)")


def against_tflite(predictor: Predictor, twins: Mapping[Path, Graph]) -> Table:
    """Each file is predicted, and its twin is measured as a .tflite."""
    with open_device(predictor.target.device) as device:
        measured = validate(predictor, device, [(path.name, graph) for path, graph in twins.items()])
    table = Table(("File", "Predicted", "Measured", "Error"), measured_on=[predictor.target])
    for path, twin in zip(twins, measured):
        row = row_of(path.name, twin.measured_ms, predictor.predict(path))
        times = [format_ms(ms) if ms else "" for ms in (row.predicted_ms, row.measured_ms)]
        table.add(f"`{path.name}`", *times, error_cell(row))
        table.require(row.hit, f"a hit on {path.name}")
    return table


def exports(args: argparse.Namespace) -> Table:
    if not list(args.exports.glob("*.onnx")):
        args.exports.mkdir(parents=True, exist_ok=True)
        python = args.torch_python or environment(".venv-torch", "torch==2.13.0", "onnx", "onnxscript")
        run(python, Path(__file__).with_name("helpers") / "torch_exports.py", args.exports)
    twins = {path: architecture(path.name.partition(".")[0]) for path in sorted(args.exports.glob("*.onnx"))}
    return against_tflite(Predictor.load(args.predictor), twins)


def ir(args: argparse.Namespace) -> Table:
    paths = sorted(corpus.path("data", "nnmeter-ir").glob("*.json"))
    return against_tflite(Predictor.load(args.predictor), {path: read_model(path) for path in paths})


def published(args: argparse.Namespace) -> Table:
    predictor, paths, times_ms = Predictor.load(args.predictor), corpus.models("onnx", "onnx"), []
    for path in paths:
        started = time.process_time()
        try:
            prediction = predictor.predict(path, shapes=corpus.ONNX_SHAPES.get(path.stem))
        except LathostError as error:
            say(str(error))
            continue
        times_ms.append((time.process_time() - started) * 1e3)
        say(f"{path.name} has {len(prediction.kernels)} kernels, and took {times_ms[-1]:.0f} ms.")
    table = Table(("Models", "Read and predicted", "Time for each"), labels=0)
    table.add(len(paths), len(times_ms), f"{min(times_ms):.0f} to {max(times_ms):.0f} ms" if times_ms else "")
    table.require(len(times_ms) == len(paths), "every published ONNX model is predicted")
    return table


def stack(layers: int, width: int) -> Graph:
    net = Network()
    x = net.input(1, 8, 8, width)
    for _ in range(layers):
        x = net.conv(x, width, activation="relu")
    return net.graph(x)


def large(args: argparse.Namespace) -> Table:
    path = save(stack(120, 1024), args.scratch / "large.onnx")
    peak_mb = int(python_output("-c", _PEAK, args.predictor, path)) / 1e3
    table = Table(("Case", "Result", "Target"))
    case = f"Memory for a {path.stat().st_size / 1e6:.0f} MB model, beyond its mapped files"
    table.add(case, f"{peak_mb:.0f} MB", f"{MOST_MEMORY_MB} MB")
    table.require(peak_mb < MOST_MEMORY_MB, f"a large model in under {MOST_MEMORY_MB} MB")
    predictor = Predictor.load(args.predictor)
    for layers in (100, 1000, 10_000):
        model = save(stack(layers, 8), args.scratch / f"{layers}.onnx").read_bytes()
        started = time.process_time()
        predictor.predict(model)
        table.add(f"Time for {layers:,} layers", f"{time.process_time() - started:.2f} s")
    return table


PARTS = {"exports": exports, "ir": ir, "published": published, "large": large}
