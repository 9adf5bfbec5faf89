"""nn-Meter 2.0, trained on a lathost workspace's kernel samples, for the benchmarks to compare with.

    peer = Peer(scratch_folder)           # installs it on first use
    peer.train(series)
    run = peer.predict(graphs, predictor)

Where nn-Meter's features fall short, the translation favours it:
- It takes images, windows and strides to be square and the batch to be 1, so it gets the squares of equal area.
- It has no notion of precision, so it gets one set of forests for each.
- Graphs reach it with lathost's fusion rules applied, since it cannot fold a padding into the next operator.
- Its forest for global pooling is always asked about a 1x1 image, so MEAN uses the one for squeeze-and-excitation.
- MUL uses the forest for batch norm, and the cost of the call itself is added to its sum.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from host.catalog import subject
from host.workspace import Series
from host.workspace.trials import KERNEL, with_clean_rounds
from predictor import Graph, Predictor
from predictor.graph import Operation, Shape
from predictor.operators import precision
from scripts.installing.environments import environment

DEFAULT_ENVIRONMENT = Path(os.environ.get("LATHOST_PEER_ENV") or Path.home() / ".cache" / "lathost" / "nn-meter")
PRECISIONS = ("float32", "int8", "uint8", "dynamic", "int16")

# Each operator's type in nn-Meter's IR.
_TYPES = {
    "CONV_2D": "conv",
    "DEPTHWISE_CONV_2D": "dwconv",
    "FULLY_CONNECTED": "fc",
    "MAX_POOL_2D": "maxpool",
    "AVERAGE_POOL_2D": "avgpool",
    "MEAN": "se",
    "ADD": "add",
    "MUL": "bn",
    "RELU": "relu",
    "RELU6": "relu",
    "HARD_SWISH": "hswish",
    "CONCATENATION": "concat",
    "SPLIT": "split",
}
_FORESTS = {"conv": "conv-bn-relu", "dwconv": "dwconv-bn-relu"}
# nn-Meter counts an operator that it has no forest for as 0 ms. It is taken to know a model where those, by
# lathost's prediction, take at most this share of the time: a final softmax or a reshape should not rule a model out.
NEGLIGIBLE_SHARE = 0.02


@dataclass(frozen=True)
class Run:
    """One process of nn-Meter. The lists have an entry for each graph."""

    latency_ms: list[float]
    knows: list[bool]
    predict_s: list[float]
    import_s: float
    load_s: dict[str, float]  # by precision


def _square(shape: Shape) -> list[float]:
    channels = shape[-1] if shape else 1
    side = (prod(shape) / max(channels, 1)) ** 0.5
    return [1, side, side, channels]


def describe(op: Operation) -> dict[str, Any] | None:
    """The operation as the attributes of a node in nn-Meter's IR, or None if its features cannot express it."""
    kind = _TYPES.get(op.type)
    if kind is None:
        return None
    source, result = _square(op.inputs[op.type == "SPLIT"].shape), _square(op.outputs[0].shape)
    sources, attributes = [source], {}
    if kind in ("conv", "dwconv", "maxpool", "avgpool"):
        if kind == "conv" and op.inputs[1].shape[3] != source[3]:
            return None  # it has no groups
        if kind == "dwconv" and result[3] != source[3]:
            return None  # nor a depth multiplier
        window = prod(op.options.get("window") or op.inputs[1].shape[1:3]) ** 0.5
        stride = prod(op.options.get("stride", (1, 1))) ** 0.5
        attributes = {"ks": [window, window], "strides": [1, stride, stride, 1]}
        if "conv" in kind:  # it works out the arithmetic from the input's size, as if padded
            sources = [[1, result[1] * stride, result[1] * stride, source[3]]]
    elif kind == "fc":
        units, depth = op.inputs[1].shape
        if op.outputs[0].size != units:
            return None  # it has no rows
        sources, result = [[1, depth]], [1, units]
    elif kind in ("add", "bn"):
        sources = [result, result]
    elif kind == "concat":
        sources = [[*result[:3], tensor.size / result[1] ** 2] for tensor in op.inputs]
    return {"type": kind, "attr": attributes, "input_shape": sources, "output_shape": [result]}


def _configuration(node: dict[str, Any]) -> dict[str, float]:
    """The same node as nn-Meter's builder wants it for training. Each kind of kernel picks what it needs."""
    sources, attributes = node["input_shape"], node["attr"]
    config = {"HW": sources[0][1], "CIN": sources[0][-1], "COUT": node["output_shape"][0][-1]}
    if attributes:
        stride = attributes["strides"][1]
        config.update(KERNEL_SIZE=attributes["ks"][1], STRIDES=stride, POOL_STRIDES=stride)
    parts = [source[-1] for source in sources]
    config["PARTS"] = len(parts) if len(parts) <= 4 else 6
    return config | {f"CIN{number}": channels for number, channels in enumerate([*parts, 0, 0, 0][:4], 1)}


def to_ir(graph: Graph, predictor: Predictor, wanted: str) -> dict[str, Any]:
    """The graph in nn-Meter's IR, with the predictor's fusions applied and only the kernels of one precision typed."""
    absorbed = predictor.splitter.absorbed(graph)
    made_by = {port.id: ["input"] for port in graph.inputs}
    blank: dict[str, Any] = {"attr": {}, "input_shape": [], "output_shape": []}
    nodes: dict[str, Any] = {"input": {"attr": {**blank, "type": "Placeholder"}, "inbounds": []}}
    for index, node in enumerate(graph.nodes):
        names = list(dict.fromkeys(name for value in node.inputs for name in made_by.get(value, ())))
        if index not in absorbed:
            described = describe(node.op) if precision(node.op) == wanted else None
            nodes[f"node{index}"] = {"attr": described or {**blank, "type": "other"}, "inbounds": names}
            names = [f"node{index}"]
        made_by.update(dict.fromkeys(node.outputs, names))
    return nodes


class Peer:
    def __init__(self, folder: Path, environment_folder: Path = DEFAULT_ENVIRONMENT) -> None:
        """The forests go in `folder`, one subfolder for each precision. It also serves as nn-Meter's home."""
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._python = environment(str(environment_folder.resolve()), "nn-meter==2.0", "setuptools<81")

    def _ask(self, command: str, request: object) -> Any:
        worker = [self._python, "-W", "ignore", Path(__file__).with_name("peer_worker.py"), command, self.folder]
        home = {**os.environ, "HOME": str(self.folder), "USERPROFILE": str(self.folder)}
        done = subprocess.run([*map(str, worker)], input=json.dumps(request), env=home, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"nn-Meter failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout)

    def train(self, series: Series, call_ms: float = 0.0, precisions: Collection[str] = PRECISIONS) -> int:
        """Trains on every kernel sample that its features can express, less `call_ms`, and returns how many."""
        pace = series.pace()
        samples: dict[str, dict[str, list]] = {}
        for trial in with_clean_rounds(series.trials(KERNEL), pace):
            op = subject(trial.graphs[0], trial.source)
            if precision(op) in precisions and (node := describe(op)):
                measured, without, *_ = *trial.latencies_ms(pace), call_ms
                rows = samples.setdefault(precision(op), {}).setdefault(_FORESTS.get(node["type"], node["type"]), [])
                rows.append((_configuration(node), max(measured - without, 1e-6)))
        self._ask("train", samples)
        return sum(len(rows) for kinds in samples.values() for rows in kinds.values())

    def stored_bytes(self, wanted: str) -> int:
        return sum(path.stat().st_size for path in (self.folder / wanted).iterdir())

    def _has_forest(self, op: Operation) -> bool:
        node = describe(op)
        forest = node and _FORESTS.get(node["type"], node["type"])
        return bool(forest) and (self.folder / precision(op) / f"{forest}.pkl").exists()

    def predict(self, graphs: Sequence[Graph], predictor: Predictor) -> Run:
        """`predictor` gives the fusion rules and the cost of a call, and tells which operators are negligible."""
        owners, requests, knows = [], [], []
        for index, ours in enumerate(predictor.predict_many(graphs, partial=True)):
            covered = [kernel for kernel in ours.kernels if self._has_forest(kernel.node.op)]
            share = sum(kernel.latency_ms or 0 for kernel in covered) / ours.latency_ms
            knows.append(not ours.unmeasured and share >= 1 - NEGLIGIBLE_SHARE)
            for wanted in {precision(kernel.node.op) for kernel in covered}:
                owners.append(index)
                requests.append((wanted, to_ir(ours.graph, predictor, wanted)))
        answer = self._ask("predict", requests)
        latency_ms, predict_s = [predictor.evidence.get("call_ms", 0.0)] * len(graphs), [0.0] * len(graphs)
        for index, ms, seconds in zip(owners, answer["ms"], answer["predict_s"]):
            latency_ms[index] += ms
            predict_s[index] += seconds
        return Run(latency_ms, knows, predict_s, answer["import_s"], answer["load_s"])
