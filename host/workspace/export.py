"""A workspace's measurements as one table, with a row for each graph that was timed."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from host.catalog import subject
from host.system.files import FileKind
from host.system.terminal import printable
from host.workspace.samples import Series
from host.workspace.trials import CUT, KERNEL, NETWORK, PACK, PROBE
from predictor.graph import Graph, Operation, Tensor, format_shape

VERSION = 1
COLUMNS = (
    *("target", "trial", "role", "source", "graph", "latency_ms", "rounds", "clean_rounds", "rounds_ms"),
    *("operators", "inputs", "outputs", "options", "format_version"),
)
EXPORT = FileKind("an export", rb"(\xef\xbb\xbf)?" + ",".join(COLUMNS[:4]).encode())
_FORMULA_STARTS = ("=", "+", "-", "@")


def export_csv(every: Iterable[Series]) -> str:
    text = io.StringIO()

    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for series in every:
        writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in _rows(series))
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Names come from devices and models, and a spreadsheet would run one that looks like a formula."""
    cell = printable(cell).replace(";", ",")  # in much of the world, a semicolon would start a new cell
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _rows(series: Series) -> Iterator[tuple]:
    pace, target = series.pace(), str(series.target)
    for role in (KERNEL, CUT, NETWORK, PACK, PROBE):
        for trial in series.trials(role):
            clean = sum(map(pace.is_clean, trial.rounds))
            latencies = [round(ms, 6) for ms in trial.latencies_ms(pace)]
            for index, (graph, ms) in enumerate(zip_longest(trial.graphs, latencies)):
                rounds = " ".join(f"{each.latencies_ns[index] / 1e6:.6f}" for each in trial.rounds)
                timing = ms, len(trial.rounds), clean, rounds
                described = (
                    _kernel(subject(graph, trial.source)) if role in (KERNEL, CUT) and not index else _whole(graph)
                )
                yield target, trial.id, role, trial.source, index, *timing, len(graph.nodes), *described, VERSION


def _shapes(tensors: Iterable[Tensor | None]) -> str:
    return " ".join(f"{tensor.dtype}[{format_shape(tensor.shape)}]" for tensor in tensors if tensor is not None)


def _kernel(op: Operation) -> tuple[str, str, str]:
    options = (
        f"{name}={value}" for name, value in op.options.items() if value is not None and not isinstance(value, Graph)
    )
    return _shapes(op.inputs), _shapes(op.outputs), " ".join(options)


def _whole(graph: Graph) -> tuple[str, str, str]:
    tensors = dict(graph.tensors())
    return _shapes(port.tensor for port in graph.inputs), _shapes(map(tensors.get, graph.outputs)), ""
