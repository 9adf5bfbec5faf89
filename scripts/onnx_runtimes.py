"""Scores a predictor of ONNX Runtime or OpenVINO on the ONNX models in $LATHOST_CORPUS.

    lathost sweep --runtime onnxruntime -o ort.json
    python scripts/onnx_runtimes.py ort.json

For ONNX Runtime it also compares the detected fusions with the optimised graphs that the runtime saves.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from host.networks.probes import reader_of
from tests.files import write_model

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from device_agent.values import join
from host.backends.onnx import PROBES
from host.devices import open_device
from host.measuring.validation import ValidationRow, summarize, validate
from host.networks.probes import chain_of
from predictor import Graph, Predictor
from predictor.fusion import FUSED, UNDECIDED
from predictor.graph import graph_of

SHAPES = {
    "ppocr_cls_mobilenet_v3_f32": {"x": (1, 3, 48, 192)},
    "yunet_s_dynamic_shape_f32": {"input": (1, 3, 320, 320)},
    "silero_vad_f32": {"input": (1, 576), "state": (2, 1, 128)},
}
FEWEST_HITS = {"onnxruntime": 8, "openvino": 7}
LEAST_AGREEMENT = 0.95
_NO_KERNELS = ("ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear")


def compare_models(predictor: Predictor, folder: Path) -> list[ValidationRow]:
    paths = sorted(folder.glob("*.onnx"))
    with open_device(predictor.target.device) as device:
        rows = validate(predictor, device, [(path.stem, path) for path in paths if path.stem not in SHAPES])
        for path in paths:
            if path.stem in SHAPES:
                rows += validate(predictor, device, [(path.stem, path)], SHAPES[path.stem])
    return sorted(rows, key=lambda row: row.model)


def saved_kernels(graph: Graph) -> list[str]:
    """The operators that ONNX Runtime makes of the graph, without its changes of layout."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = os.path.join(folder, "saved.onnx"), 3
        onnxruntime.InferenceSession(join(write_model(graph, "onnx"), Path()), options, ["CPUExecutionProvider"])
        nodes = onnx.load(options.optimized_model_filepath).graph.node
    return [node.op_type for node in nodes if node.op_type not in _NO_KERNELS]


def compare_fusions(predictor: Predictor) -> Iterator[tuple[str, str, list[str]]]:
    """For each decided probe: its chain, the verdict from timing, and the kernels that ONNX Runtime makes of it."""
    verdicts = {rule.pattern: rule.verdict for rule in predictor.fusions}
    for probe in PROBES:
        for precision in probe.precisions:
            source, nodes, leading = chain_of(probe, precision)
            verdict = verdicts.get(tuple(json.loads(source)[0]), UNDECIDED)
            if verdict != UNDECIDED:
                # As it was timed, with an operator after it: some chains are not fused at a model's end.
                saved = saved_kernels(graph_of(*(*nodes, reader_of(nodes[-1], nodes[-1].outputs[0] + 1))))
                yield f"{' + '.join(probe.steps)} ({precision})", verdict, saved[leading : saved.index("Sin")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictor")
    predictor = Predictor.load(parser.parse_args().predictor)
    print(predictor.target)
    rows = compare_models(predictor, Path(os.environ["LATHOST_CORPUS"], "models", "onnx"))
    for row in rows:
        if row.predicted_ms and row.measured_ms:
            figures = f"{row.predicted_ms:8.4f} ms predicted, {row.measured_ms:8.4f} ms measured"
            print(
                f"{row.model:28} {figures}, {row.predicted_ms / row.measured_ms - 1:+6.1%}{'' if row.hit else ' miss'}"
            )
        else:
            print(f"{row.model:28} {row.error}")
    print(summarize(rows))
    passed = sum(row.hit for row in rows) >= FEWEST_HITS[predictor.target.runtime]
    if predictor.target.runtime == "onnxruntime":
        probes = list(compare_fusions(predictor))
        wrong = [(chain, verdict, saved) for chain, verdict, saved in probes if (verdict == FUSED) != (len(saved) == 1)]
        for chain, verdict, saved in wrong:
            print(f"{chain}: timed as {verdict}, saved as {', '.join(saved)}")
        print(
            f"fusions: {len(probes) - len(wrong)} of {len(probes)} decided probes agree ({len(predictor.fusions)} ran)"
        )
        passed &= len(wrong) <= (1 - LEAST_AGREEMENT) * len(probes)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
