"""The library's speed and memory. Run it on one quiet core.

large       the memory for a large file, and the time for a long graph
candidates  how many of a search's candidates it predicts in a second
nn-meter    speed and size beside nn-Meter, which it installs and trains on the samples in --workspace
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Sequence
from statistics import mean, median

from docs.examples import search
from host.networks.zoo import architecture
from host.system.errors import UserError
from host.system.terminal import say
from host.workspace import Series, open_database
from predictor import Graph, Network, Predictor
from scripts.benchmarks.common import options
from scripts.benchmarks.common.model_files import save
from scripts.benchmarks.common.processes import python_output, seconds_of, time_lathost
from scripts.benchmarks.common.tables import Table
from scripts.benchmarks.helpers.peer import Peer

CANDIDATES, SINGLE_CALLS = 10_000, 1000
COMPARED = ("mobilenet-v2", "mobilenet-v3", "resnet-18", "resnet-50")
MOST_MEMORY_MB = 150
MOST_GROWTH = 13  # in time, for a graph ten times as long
FEWEST_A_SECOND = 3000
# lathost should be so many times as quick or as small as nn-Meter.
PREDICTION_RATIO, START_RATIO, FILE_RATIO = 100, 10, 500

# In a new process, as for nn-Meter.
_START = """
import sys, time
started = time.perf_counter()
from predictor import Predictor
predictor = Predictor.load(sys.argv[1])
print(time.perf_counter() - started)
"""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser)
    options.add_workspace(parser)


def chain(operators: int) -> Graph:
    rng, net = random.Random(operators), Network()
    x = net.input(1, 14, 14, 16)
    for _ in range(operators // 4):
        y = net.activate(net.depthwise(net.conv(x, rng.randint(8, 64)), rng.choice((3, 5))), "relu")
        x = net.conv(y, rng.randint(8, 32))
    return net.graph(x)


def heavy() -> Graph:
    net = Network()
    x = net.input(1, 4096)
    for _ in range(8):
        x = net.dense(x, 4096, "relu")
    return net.graph(x)


def large(args: argparse.Namespace) -> Table:
    table = Table(("Case", "Result", "Target"))
    path = save(heavy(), args.scratch / "large.tflite")
    peak_mb = time_lathost("predict", args.predictor, path, "--layers").peak_mb
    case = f"Memory to predict a {path.stat().st_size / 1e6:.0f} MB .tflite with `--layers`"
    table.add(case, f"{peak_mb:.0f} MB", f"{MOST_MEMORY_MB} MB")
    table.require(peak_mb < MOST_MEMORY_MB, f"a large file in under {MOST_MEMORY_MB} MB")

    predictor = Predictor.load(args.predictor)
    paths = [save(chain(count), args.scratch / f"{count}.tflite") for count in (1000, 10_000)]
    short_s, long_s = (min(seconds_of(predictor.predict, path) for _ in range(3)) for path in paths)
    say(f"1,000 operators take {short_s:.3f} s, and 10,000 take {long_s:.2f} s.")
    table.add("Time for 10,000 operators, against 1,000", f"{long_s / short_s:.1f} times", f"{MOST_GROWTH} times")
    table.require(long_s / short_s < MOST_GROWTH, f"ten times the operators in under {MOST_GROWTH} times as long")
    return table


def batch_rate(predictor: Predictor, picks: Sequence[list[int]], precision: str) -> float:
    started = time.perf_counter()
    found = predictor.predict_many(search.build(each, precision) for each in picks)
    rate = len(picks) / (time.perf_counter() - started)
    different, layers = len({each.latency_ms for each in found}), mean(len(each.graph.nodes) for each in found)
    say(f"The {precision} candidates had {different:,} different latencies, and {layers:.0f} layers on average.")
    return rate


def with_free_widths(candidate: list[int], rng: random.Random) -> list[int]:
    """The worst case, since layers then seldom repeat."""
    pairs = zip(candidate, search.CHOICES)
    return [rng.randint(min(choices), max(choices)) if choices in search.WIDTHS else pick for pick, choices in pairs]


def candidates(args: argparse.Namespace) -> Table:
    predictor, rng = Predictor.load(args.predictor), random.Random(1)
    picks = [[rng.choice(each) for each in search.CHOICES] for _ in range(CANDIDATES)]
    table = Table(("Candidates", "A second", "Target"))
    for precision in ("float32", "int8"):
        rate = batch_rate(predictor, picks, precision)
        table.add(f"{precision}, with `predict_many`", f"{rate:,.0f}", f"{FEWEST_A_SECOND:,}")
        table.require(rate >= FEWEST_A_SECOND, f"{FEWEST_A_SECOND:,} {precision} candidates a second")
    single_s = seconds_of(lambda: [predictor.predict(search.build(each)).latency_ms for each in picks[:SINGLE_CALLS]])
    table.add("float32, with a call of `predict` for each", f"{SINGLE_CALLS / single_s:,.0f}")
    rate = batch_rate(predictor, [with_free_widths(each, rng) for each in picks], "float32")
    table.add("float32, with any whole number for each width, so that layers seldom repeat", f"{rate:,.0f}")
    return table


def unshared(graph: Graph) -> Graph:
    """With nothing remembered from an earlier prediction, and no layer standing for another."""
    return graph._replace(nodes=tuple(node._replace(op=node.op.replace()) for node in graph.nodes))


def nn_meter(args: argparse.Namespace) -> Table:
    if not args.workspace:
        raise UserError("nn-Meter is trained on the sweep's samples", "Give the predictor's --workspace.")
    predictor, peer = Predictor.load(args.predictor), Peer(args.scratch / "peer")
    with open_database(args.workspace, create=False) as connection:
        samples = peer.train(Series(connection, predictor.target), predictor.evidence["call_ms"], ("float32",))
    graphs = [architecture(name) for name in COMPARED]
    runs = [peer.predict(graphs, predictor) for _ in range(3)]
    table = Table(("Case", "lathost", "nn-Meter", "Ratio", "Target"))

    def compare(case: str, ours: str, theirs: str, ratio: float, least: int) -> None:
        table.add(case, ours, theirs, f"{ratio:,.0f}", least)
        table.require(ratio >= least, f"{case}: a ratio of at least {least}")

    for index, (name, graph) in enumerate(zip(COMPARED, graphs)):
        ours_ms = 1e3 * median(seconds_of(predictor.predict, unshared(graph)) for _ in range(21))
        theirs_ms = 1e3 * median(run.predict_s[index] for run in runs)
        times = f"{ours_ms:.2f} ms", f"{theirs_ms:.0f} ms"
        compare(f"One prediction of {name}", *times, theirs_ms / ours_ms, PREDICTION_RATIO)
    first_ms = 1e3 * seconds_of(Predictor.load(args.predictor).predict, unshared(graphs[0]))
    table.add("The first prediction after loading", f"{first_ms:.1f} ms")

    ours_ms = 1e3 * median(float(python_output("-c", _START, args.predictor)) for _ in range(7))
    theirs_ms = 1e3 * median(run.import_s + run.load_s["float32"] for run in runs)
    compare("Import and load", f"{ours_ms:,.0f} ms", f"{theirs_ms:,.0f} ms", theirs_ms / ours_ms, START_RATIO)

    our_bytes, their_bytes = args.predictor.stat().st_size, peer.stored_bytes("float32")
    ours = f"{our_bytes / 1e3:.0f} KB, every precision"
    theirs = f"{their_bytes / 1e6:.0f} MB, {samples:,} float32 samples"
    compare("The file", ours, theirs, their_bytes / our_bytes, FILE_RATIO)
    return table


PARTS = {"large": large, "candidates": candidates, "nn-meter": nn_meter}
DEFAULT_PARTS = ("large", "candidates")
