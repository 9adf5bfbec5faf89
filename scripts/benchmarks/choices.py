"""Whether choices that are made from predictions hold on the device.

ranking  the order of a search's candidates
hints    the savings that hints promise, on generated networks and, if LATHOST_CORPUS is set, on the everyday models
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator
from itertools import islice

import numpy as np

from docs.examples import search
from host.networks.blocks import inverted_residual, residual
from host.scoring.latency import score
from host.system.terminal import say
from predictor import Graph, LathostError, Network, Predictor, read_model
from predictor.hints import Hint
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.devices import measure_graphs
from scripts.benchmarks.common.tables import Table, percent

RANKED, HINTED = 100, 40
LEAST_SPEARMAN = 0.99
KEPT = 0.75  # a hint keeps its promise if the measured saving is at least this share of the promised one
LEAST_KEPT = 0.8  # of the hints


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="default: 1 for ranking, and 2 for hints")
    parser.add_argument("--count", type=int, metavar="N", help=f"default: {RANKED} candidates and {HINTED} hints")


def ranks(times: list[float]) -> np.ndarray:
    return np.argsort(np.argsort(times))


def ranking(args: argparse.Namespace) -> Table:
    predictor, rng = Predictor.load(args.predictor), random.Random(1 if args.seed is None else args.seed)
    graphs = [search.build([rng.choice(each) for each in search.CHOICES]) for _ in range(args.count or RANKED)]
    predicted = [each.latency_ms for each in predictor.predict_many(graphs)]
    measured = measure_graphs(predictor, graphs)
    spearman = np.corrcoef(ranks(predicted), ranks(measured))[0, 1]
    scored = score(zip(measured, predicted))
    say(f"The candidates' predictions: {scored}")
    table = Table(("Candidates", "Measured", "Spearman correlation", "Hits"), 0, [predictor.target])
    table.add(len(graphs), f"{min(measured):.0f} to {max(measured):.0f} ms", f"{spearman:.3f}", percent(scored.hits))
    table.require(spearman >= LEAST_SPEARMAN, f"a Spearman correlation of at least {LEAST_SPEARMAN}")
    return table


def untidy(rng: random.Random) -> Graph:
    """A small network whose widths come from a multiplier, unrounded, as pruning and scaling leave them."""
    net, size, scale, mobile = Network(), rng.choice((48, 64, 96)), rng.uniform(0.4, 1.4), rng.random() < 0.5
    x = net.conv(net.input(1, size, size, 3), round(24 * scale), 3, 2, "relu")
    for stage, base in enumerate((24, 40, 80, 128)):
        for block in range(rng.randint(1, 3)):
            channels, stride = round(base * scale), 2 if stage and not block else 1
            if mobile:
                x = inverted_residual(net, x, x.channels * rng.choice((3, 4, 6)), channels, 3, stride, "relu6")
            else:
                x = residual(net, x, channels, stride, bottleneck=False)
    return net.graph(net.dense(net.mean(x), 10), precision=rng.choice(("float32", "int8")))


def models(rng: random.Random) -> Iterator[tuple[str, Graph]]:
    for name, path in corpus.everyday() if corpus.is_given() else ():
        yield name, read_model(path)
    for number in range(20 * HINTED):  # enough even for a device on which few networks get a hint
        yield f"generated {number}", untidy(rng)


def drawn_hints(predictor: Predictor, rng: random.Random) -> Iterator[tuple[str, Hint, Graph]]:
    """One hint for each model that gets any, drawn at random so that the small promises are tried too."""
    for name, graph in models(rng):
        try:
            prediction = predictor.predict(graph)
            found = predictor.hints(prediction)
        except LathostError as error:
            say(str(error))
            continue
        if found:
            yield name, rng.choice(found), prediction.graph


def hints(args: argparse.Namespace) -> Table:
    predictor, rng = Predictor.load(args.predictor), random.Random(2 if args.seed is None else args.seed)
    cases = list(islice(drawn_hints(predictor, rng), args.count or HINTED))
    times = measure_graphs(predictor, [each for _, hint, graph in cases for each in (graph, hint.follow(graph))])
    details, ratios = Table(("Model", "Hint", "Measured saving"), labels=2), []
    for (name, hint, _), before_ms, after_ms in zip(cases, times[::2], times[1::2]):
        saving = 1 - after_ms / before_ms
        ratios.append(saving / hint.saving)
        details.add(name, hint, percent(saving, 1) + ("" if ratios[-1] >= KEPT else ", not kept"))
    details.show("Each hint")
    kept = sum(ratio >= KEPT for ratio in ratios)
    close = sum(KEPT <= ratio <= 2 - KEPT for ratio in ratios)
    header = "Hints", "Kept their promise", "Within a quarter of it", "Median of measured over promised"
    table = Table(header, 0, [predictor.target])
    table.add(len(ratios), kept, close, f"{np.median(ratios):.2f}")
    table.require(kept >= LEAST_KEPT * len(ratios) > 0, f"{LEAST_KEPT:.0%} of the hints keep their promise")
    return table


PARTS = {"ranking": ranking, "hints": hints}
