"""Judges lathost one operator at a time: on the ONNX standard's node tests, and on each TFLite builtin that it prices.

shapes  the output shapes of each node test that ONNX Runtime runs
times   each operator after a convolution, predicted and measured, for each --predictor

It needs the onnx package and ONNX Runtime.
"""

from __future__ import annotations

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from device_agent.values import join
from host.backends import backend_of
from host.catalog import Family, subject
from host.catalog.draw import Draw
from host.devices import open_device
from host.measuring.validation import ValidationRow, validate
from host.sweeping.sampler import work_of
from host.system.terminal import format_ms, say
from predictor import Graph, Network, Predictor
from predictor.graph import NO_ID, Node, graph_of
from predictor.precision import PRECISIONS
from scripts.benchmarks.common import options
from scripts.benchmarks.common.tables import Table, percent, signed
from scripts.benchmarks.helpers import node_shapes, node_tests

CLOSE, LEAST_CLOSE_SHARE = 0.25, 0.9
_SMALLEST_SIZE = 8000  # a case that cannot be enlarged to this many values is left out, and counted
_DRAWS, _MOST_WORK = 3, 3e8  # for each TFLite builtin


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser, required=False, several=True)
    options.add_keep(parser, "the models that are timed")
    parser.add_argument("--seed", type=int, default=0, help="of the TFLite kernels' shapes (default: 0)")


def shapes(_: argparse.Namespace) -> Table:
    details, counts = Table(("Test", "Verdict", "Read as"), labels=3), Counter[str]()
    for case, results in node_tests.runnable_cases():
        found, detail = node_shapes.verdict(case, results)
        counts[found] += 1
        if detail:
            details.add(case.name, found, detail)
    details.show("The tests whose shapes are not read exactly")
    table = Table(("Tests that ONNX Runtime runs", "Same shapes", "An upper bound", "Refused", "Other shapes"), 0)
    kinds = node_shapes.AGREES, node_shapes.IS_LARGER, node_shapes.REFUSED, node_shapes.DIFFERS
    table.add(counts.total(), *(counts[kind] for kind in kinds))
    table.require(not counts[node_shapes.DIFFERS], "no test is read with other shapes")
    return table


def onnx_models(args: argparse.Namespace, _: Predictor) -> Iterator[tuple[str, bytes]]:
    """One for each operator and set of attributes, in float32 where the standard tests that."""
    single = (case for case, _ in node_tests.runnable_cases() if len(case.model.graph.node) == 1 and case.inputs)
    of_numbers = [case for case in single if all(getattr(each, "dtype", "O") != "O" for each in case.inputs.values())]
    distinct: dict[str, node_tests.Case] = {}
    for case in sorted(of_numbers, key=lambda case: next(iter(case.inputs.values())).dtype != np.float32):
        distinct.setdefault(f"{case.operator} {case.model.graph.node[0].attribute}", case)
    too_small = 0
    for case in map(node_tests.enlarged, map(node_tests.in_single_precision, distinct.values())):
        if next(iter(case.inputs.values())).size >= _SMALLEST_SIZE:
            yield case.name.removeprefix("test_"), node_tests.after_a_convolution(case).SerializeToString()
        else:
            too_small += 1
    say(f"{too_small} of {len(distinct)} cases fix their own size, and are left out.")


def _after_a_convolution(graph: Graph) -> Graph:
    """It makes the kernel's first float input or, if there is none, runs before it."""
    net = Network()
    net.last_id = max(value for value, _ in graph.tensors())
    port = next((port for port in graph.inputs if port.tensor.dtype == "float32" and port.tensor.shape), None)
    shape = port.tensor.shape if port else (1024, 16)
    x = net.reshape(net.conv(net.input(1, int(np.prod(shape[:-1])), 1, 8), shape[-1]), *shape)
    made = {port.id: x.id} if port else {NO_ID: NO_ID}
    nodes = (
        Node(op, tuple(made.get(value, value) for value in inputs), outputs) for op, inputs, outputs, _ in graph.nodes
    )
    return graph_of(*net.nodes, *nodes)


def _is_realistic(graph: Graph, family: Family) -> bool:
    op = subject(graph, family.name)
    largest = max(tensor.size for tensor in (*op.inputs, *op.outputs) if tensor)
    return largest >= _SMALLEST_SIZE and work_of(graph) < _MOST_WORK


def tflite_models(args: argparse.Namespace, predictor: Predictor) -> Iterator[tuple[str, bytes]]:
    """TFLite ships no tests of that kind, so these are drawn as a sweep draws them, with another seed."""
    backend, draw = backend_of(predictor.target), Draw(f"operators {args.seed}")
    first: dict[str, Family] = {}
    for family in backend.families(PRECISIONS):
        first.setdefault(family.entry.operator, family)
    for operator, family in first.items():
        drawn = (graphs[0] for graphs in family.samples(draw) if _is_realistic(graphs[0], family))
        for number, graph in enumerate(itertools.islice(drawn, _DRAWS), 1):
            yield f"{operator}_{number}", join(backend.write(_after_a_convolution(graph)), Path())


_MODELS = {"onnx": onnx_models, "tflite": tflite_models}


def _timed(args: argparse.Namespace, predictor: Predictor) -> list[ValidationRow]:
    model_format = predictor.target.model_format
    folder = options.kept_folder(args, f"{model_format} {args.seed}")
    if not any(folder.iterdir()):
        for name, content in _MODELS[model_format](args, predictor):
            (folder / f"{name}.{model_format}").write_bytes(content)
    with open_device(predictor.target.device) as device:
        return validate(predictor, device, [(path.stem, path) for path in sorted(folder.iterdir())])


def times(args: argparse.Namespace) -> Table | None:
    if not args.predictor:
        say("The part `times` is left out, since no --predictor is given.")
        return None
    predictors = [Predictor.load(path) for path in args.predictor]
    header = "Runtime", "Models", "Refused", f"Within {CLOSE:.0%}", "Off by a factor of 2"
    table = Table(header, measured_on=[each.target for each in predictors])
    for predictor in predictors:
        runtime, details = predictor.target.runtime, Table(("Model", "Measured", "Error"))
        rows = _timed(args, predictor)
        for row in (row for row in rows if not row.measured_ms):
            say(f"Not measured: {row.error}".splitlines()[0])
        rows = [row for row in rows if row.measured_ms]
        ratios = {row.model: row.predicted_ms / row.measured_ms for row in rows if row.predicted_ms}
        for row in rows:
            if abs(ratios.get(row.model, 0) - 1) > CLOSE and not row.hit:
                error = (
                    signed(ratios[row.model] - 1)
                    if row.predicted_ms
                    else row.error.splitlines()[0].rpartition("/")[2][:100]
                )
                details.add(row.model, format_ms(row.measured_ms), error)
        details.show(f"The models that are not within {CLOSE:.0%} on {runtime}")
        close = 1 - len(details.rows) / len(rows)
        far = sum(
            not 0.5 < ratio < 2 for ratio in (ratios[row.model] for row in rows if row.predicted_ms and not row.hit)
        )
        table.add(runtime, len(rows), len(rows) - len(ratios), percent(close), far)
        table.require(close >= LEAST_CLOSE_SHARE, f"{LEAST_CLOSE_SHARE:.0%} within {CLOSE:.0%} on {runtime}")
        table.require(not far, f"none off by a factor of 2 on {runtime}")
    return table


PARTS = {"shapes": shapes, "times": times}
