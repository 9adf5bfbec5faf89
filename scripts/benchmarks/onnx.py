"""Scores predictors of ONNX Runtime and OpenVINO, each from one sweep of this machine.

models   the published ONNX models
fusions  ONNX Runtime's detected fusions, against the optimised graphs that it saves
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from host.backends import backend_of
from host.measuring.validation import ValidationRow, summarize
from host.networks.probes import chain_of, reader_of
from host.system.errors import UserError
from host.system.terminal import format_ms, say
from predictor import Graph, Predictor
from predictor.fusion import FUSED, UNDECIDED
from predictor.graph import graph_of
from scripts.benchmarks.common import options
from scripts.benchmarks.common.model_files import save
from scripts.benchmarks.common.scores import error_cell
from scripts.benchmarks.common.tables import Table, percent
from scripts.benchmarks.helpers.study import Study, published_models

TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
FEWEST_HITS = {"onnxruntime": 8, "openvino": 7}
LEAST_AGREEMENT = 0.95
_NO_KERNELS = ("ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser, several=True)
    options.add_keep(parser, "the measurements")


def set_up(args: argparse.Namespace) -> argparse.Namespace:
    """Adds `args.predictors`, by runtime."""
    loaded = [Predictor.load(path) for path in args.predictor]
    args.predictors = {predictor.target.runtime: predictor for predictor in loaded}
    if len(args.predictors) < len(loaded) or not args.predictors.keys() <= TITLES.keys():
        cause = f"this benchmark takes at most one predictor for each of {' and '.join(TITLES)}"
        raise UserError(cause, "Make one with: lathost sweep --runtime onnxruntime -o ort.json")
    args.targets = [predictor.target for predictor in loaded]
    return args


def model_table(results: dict[str, Sequence[ValidationRow]]) -> Table:
    """`results` holds the same models in the same order for each column's title."""
    table = Table(("Model", *(column for title in results for column in (f"{title}: measured", "Error"))))
    for rows in zip(*results.values()):
        cells = [(format_ms(row.measured_ms) if row.measured_ms else "", error_cell(row)) for row in rows]
        table.add(rows[0].model.partition("/")[2], *(cell for pair in cells for cell in pair))
    totals = []
    for rows in results.values():
        totals += [f"{sum(row.hit for row in rows)} of {len(rows)}", percent(summarize(rows).mean_error, 1)]
    table.add("Hits, and mean error", *totals)
    return table


def models(args: argparse.Namespace) -> Table:
    results = {}
    for runtime, predictor in args.predictors.items():
        members = published_models(predictor)
        results[runtime] = Study(predictor, members, options.kept_folder(args, runtime)).rows(members)
    table = model_table({TITLES[runtime]: rows for runtime, rows in results.items()})
    table.measured_on = args.targets
    for runtime, rows in results.items():
        fewest = FEWEST_HITS[runtime]
        table.require(sum(row.hit for row in rows) >= fewest, f"at least {fewest} hits on {TITLES[runtime]}")
    return table


def saved_kernels(graph: Graph, folder: Path) -> list[str]:
    """The operators that ONNX Runtime makes of the graph, without its changes of layout."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.SessionOptions()
    session.optimized_model_filepath = str(folder / "saved.onnx")
    session.log_severity_level = 3  # errors only
    onnxruntime.InferenceSession(save(graph, folder / "probe.onnx"), session, ["CPUExecutionProvider"])
    nodes = onnx.load(session.optimized_model_filepath).graph.node
    return [node.op_type for node in nodes if node.op_type not in _NO_KERNELS]


def decided_probes(predictor: Predictor, folder: Path) -> Iterator[tuple[str, str, list[str]]]:
    """For each: its chain, the verdict from timing, and the kernels that ONNX Runtime makes of it."""
    backend = backend_of(predictor.target)
    verdicts = {rule.pattern: rule.verdict for rule in predictor.fusions}
    for probe in backend.probes:
        for precision in probe.precisions:
            source, nodes = chain_of(probe, precision, backend.probe_size)
            pattern, _, _ = json.loads(source)
            verdict = verdicts.get(tuple(pattern), UNDECIDED)
            if verdict == UNDECIDED:
                continue
            # As it was timed, with an operator after it: some chains are not fused at a model's end.
            saved = saved_kernels(graph_of(*nodes, reader_of(nodes[-1], nodes[-1].outputs[0] + 1)), folder)
            first = 1 if "skip" in probe.steps else 0  # a convolution that is no part of the chain makes the shortcut
            yield f"{' + '.join(probe.steps)} ({precision})", verdict, saved[first : saved.index("Sin")]


def fusions(args: argparse.Namespace) -> Table | None:
    predictor = args.predictors.get("onnxruntime")
    if not predictor:
        say("The part `fusions` is left out, since only ONNX Runtime saves its optimised graphs.")
        return None
    probes = list(decided_probes(predictor, args.scratch))
    agreeing = 0
    for chain, verdict, saved in probes:
        if (verdict == FUSED) == (len(saved) == 1):
            agreeing += 1
        else:
            say(f"{chain} was timed as {verdict}, and saved as {', '.join(saved)}.")
    table = Table(("Probes", "Decided", "Agree with the saved graph"), 0, [predictor.target])
    table.add(len(predictor.fusions), len(probes), agreeing)
    table.require(agreeing >= LEAST_AGREEMENT * len(probes), f"{LEAST_AGREEMENT:.0%} of the decided probes agree")
    return table


PARTS = {"models": models, "fusions": fusions}
