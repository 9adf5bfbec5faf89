"""The part of the comparison that runs inside nn-Meter's own environment. peer.py starts it.

python peer_worker.py train|predict FOLDER < request.json > answer.json
"""

from __future__ import annotations

import json
import pickle
import sys
import time
from pathlib import Path
from typing import Any


def train(folder: Path, samples: dict[str, dict[str, list]]) -> None:
    """`samples` holds configurations with their milliseconds, by precision and kind of kernel."""
    from nn_meter.builder.backend_meta.utils import Latency
    from nn_meter.builder.kernel_predictor_builder import build_predictor_by_data
    from nn_meter.builder.kernel_predictor_builder.predictor_builder.extract_feature import feature_for_kernel

    # It trains concat on five features and predicts from six, which crashes. These are the six.
    feature_for_kernel["concat"] = ["HW", "PARTS", "CIN1", "CIN2", "CIN3", "CIN4"]
    for precision, kinds in samples.items():
        (folder / precision).mkdir(parents=True, exist_ok=True)
        # The graphs arrive with lathost's fusion rules applied, so nothing is left to fuse.
        (folder / precision / "fusion_rules.json").write_text("{}")
        for kind, rows in kinds.items():
            data = {n: {"model": "", "config": config, "latency": Latency(ms)} for n, (config, ms) in enumerate(rows)}
            forest, _, _ = build_predictor_by_data(kind, {kind: data}, "tflite_cpu", final_predictor=True)
            (folder / precision / f"{kind}.pkl").write_bytes(pickle.dumps(forest))


def predict(folder: Path, graphs: list[tuple[str, dict]]) -> dict[str, Any]:
    """`graphs` are pairs of a precision and a graph in nn-Meter's IR."""
    started = time.perf_counter()
    from nn_meter.predictor.nn_meter_predictor import nnMeterPredictor
    from nn_meter.predictor.utils import loading_customized_predictor

    answer: dict[str, Any] = {"import_s": time.perf_counter() - started, "load_s": {}, "ms": [], "predict_s": []}
    predictors = {}
    for precision, graph in graphs:
        if precision not in predictors:
            started = time.perf_counter()
            stored = {"name": precision, "package_location": str(folder / precision), "kernel_predictors": []}
            predictors[precision] = nnMeterPredictor(*loading_customized_predictor(stored))
            answer["load_s"][precision] = time.perf_counter() - started
        started = time.perf_counter()
        answer["ms"].append(float(predictors[precision].predict(graph, "nnmeter-ir")))
        answer["predict_s"].append(time.perf_counter() - started)
    return answer


if __name__ == "__main__":
    results, sys.stdout = sys.stdout, sys.stderr  # nn-Meter logs to stdout
    command: Any = {"train": train, "predict": predict}[sys.argv[1]]
    json.dump(command(Path(sys.argv[2]), json.load(sys.stdin)), results)
