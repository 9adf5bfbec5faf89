"""The figures of the ONNX and nn-Meter IR readers, against a TFLite predictor of this machine.

    python scripts/onnx_readers.py predictor.json [exports] [ir] [corpus] [size]

exports  MobileNetV2 and ResNet-18 from PyTorch, against the measured time of the same networks as .tflite
ir       nn-Meter's IR samples in $LATHOST_CORPUS, against the measured time of their graphs written as .tflite
corpus   every ONNX file in $LATHOST_CORPUS is read and predicted
size     the memory that a 500 MB model takes, and the time of a graph ten times as large (Linux only)
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from tests.files import write_model

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from environments import ROOT, environment, run
from onnx_runtimes import SHAPES

from device_agent.values import join
from host.devices import open_device
from host.measuring.validation import validate
from host.networks.zoo import architecture
from host.scoring.latency import is_hit
from predictor import Graph, LathostError, Network, Predictor, read_model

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


def _against_tflite(predictor: Predictor, twins: Mapping[Path, Graph]) -> bool:
    with open_device(predictor.target.device) as device:
        rows = validate(predictor, device, [(path.name, graph) for path, graph in twins.items()])
    hits = []
    for path, row in zip(twins, rows):
        predicted_ms, measured_ms = predictor.predict(path).latency_ms, row.measured_ms or float("nan")
        hits.append(is_hit(measured_ms, predicted_ms))
        figures = (
            f"{predicted_ms:7.2f} ms predicted, {measured_ms:7.2f} ms measured, {predicted_ms / measured_ms - 1:+.1%}"
        )
        print(f"{path.name:28} {figures}{'' if hits[-1] else ' miss'}")
    return all(hits)


def exports(predictor: Predictor, args: argparse.Namespace) -> bool:
    folder = args.exports
    if not list(folder.glob("*.onnx")):
        folder.mkdir(parents=True, exist_ok=True)
        python = args.torch_python or environment(".venv-torch", "torch==2.13.0", "onnx", "onnxscript")
        run(python, ROOT / "scripts" / "onnx_exports.py", folder)
    paths = sorted(folder.glob("*.onnx"))
    return _against_tflite(predictor, {path: architecture(path.name.partition(".")[0]) for path in paths})


def ir(predictor: Predictor, args: argparse.Namespace) -> bool:
    paths = sorted(Path(os.environ["LATHOST_CORPUS"], "data", "nnmeter-ir").glob("*.json"))
    return _against_tflite(predictor, {path: read_model(path) for path in paths})


def corpus(predictor: Predictor, args: argparse.Namespace) -> bool:
    passed = True
    for path in sorted(Path(os.environ["LATHOST_CORPUS"], "models", "onnx").glob("*.onnx")):
        started = time.process_time()
        try:
            found = predictor.predict(path, shapes=SHAPES.get(path.stem))
            print(f"{path.name:36} {len(found.kernels):4} kernels, in {(time.process_time() - started) * 1e3:3.0f} ms")
        except LathostError as error:
            print(error)
            passed = False
    return passed


def _stack(layers: int, width: int) -> bytes:
    net = Network()
    x = net.input(1, 8, 8, width)
    for _ in range(layers):
        x = net.conv(x, width, activation="relu")
    return join(write_model(net.graph(x), "onnx"), Path())


def size(predictor: Predictor, args: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.onnx")
        megabytes = path.write_bytes(_stack(120, 1024)) / 1e6
        peak_mb = int(subprocess.check_output([sys.executable, "-c", _PEAK, args.predictor, path], cwd=ROOT)) / 1e3
    print(f"a model of {megabytes:.0f} MB: the process peaks at {peak_mb:.0f} MB beyond its mapped files")
    for layers in (100, 1000, 10_000):
        model, started = _stack(layers, 8), time.process_time()
        predictor.predict(model)
        print(f"{layers:6} layers: {time.process_time() - started:.3f} s")
    return peak_mb < MOST_MEMORY_MB


def main() -> int:
    parts = {part.__name__: part for part in (exports, ir, corpus, size)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictor", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--exports", type=Path, default=ROOT / "build" / "exports", help="where to keep them")
    parser.add_argument("--torch-python", help="a Python that has torch, onnx and onnxscript (default: make one)")
    args = parser.parse_args()
    predictor = Predictor.load(args.predictor)
    outcomes = [parts[name](predictor, args) for name in args.parts]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
