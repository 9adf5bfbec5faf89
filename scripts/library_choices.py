"""Whether choices made from predictions hold on the device: a search's ranking, and hints.

python scripts/library_choices.py PREDICTOR ranking|hints [--seed N]

With LATHOST_CORPUS set, the hints for its models are tried too.
"""

import argparse
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tests.files import graph_job

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "docs" / "examples")]

import search  # noqa: E402

from host.devices import open_device  # noqa: E402
from host.measuring.bench import measure  # noqa: E402
from host.measuring.targets import require_target  # noqa: E402
from host.networks.blocks import inverted_residual, residual  # noqa: E402
from host.scoring.latency import score  # noqa: E402
from predictor import Graph, LathostError, Network, Predictor, read_model  # noqa: E402

RANKED, HINTED = 100, 40
# A hint keeps its promise if the measured saving is at least this share of the promised one.
KEPT = 0.75


def measured_ms(predictor: Predictor, graphs: Sequence[Graph]) -> list[float]:
    with open_device(predictor.target.device) as device:
        options = require_target(device, predictor.target, predictor.source)
        outcomes = measure(device, options, [graph_job(graph, predictor.target.model_format) for graph in graphs])
    return [sys.exit(str(each)) if isinstance(each, Exception) else each.latency_ms for each in outcomes]


def ranking(predictor: Predictor, rng: random.Random) -> bool:
    graphs = [search.build([rng.choice(each) for each in search.CHOICES]) for _ in range(RANKED)]
    predicted, measured = [each.latency_ms for each in predictor.predict_many(graphs)], measured_ms(predictor, graphs)
    spearman = np.corrcoef(*(np.argsort(np.argsort(times)) for times in (predicted, measured)))[0, 1]
    print(f"{RANKED} candidates of {min(measured):.1f} to {max(measured):.1f} ms: Spearman {spearman:.4f}")
    print(score(zip(measured, predicted)))
    return spearman >= 0.99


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
    corpus = os.environ.get("LATHOST_CORPUS")
    for path in sorted(Path(corpus, "models", "everyday").glob("*.tflite")) if corpus else ():
        yield path.name, read_model(path)
    for number in range(20 * HINTED):
        yield f"generated {number}", untidy(rng)


def hints(predictor: Predictor, rng: random.Random) -> bool:
    """One hint for each model that gets any, drawn at random so that the small promises are tried too."""
    cases, graphs = [], []
    for name, graph in models(rng):
        try:
            found = predictor.hints(prediction := predictor.predict(graph))
        except LathostError as error:
            print(error)
            continue
        if found:
            cases.append((name, hint := rng.choice(found)))
            graphs += [prediction.graph, hint.follow(prediction.graph)]
        if len(cases) == HINTED:
            break
    times = measured_ms(predictor, graphs)
    ratios = []
    for (name, hint), before, after in zip(cases, times[::2], times[1::2]):
        ratios.append((1 - after / before) / hint.saving)
        print(f"{name}: {hint}; measured {1 - after / before:.1%}{'' if ratios[-1] >= KEPT else '  MISSED'}")
    kept, close = sum(ratio >= KEPT for ratio in ratios), sum(KEPT <= ratio <= 2 - KEPT for ratio in ratios)
    print(
        f"{kept} of {len(ratios)} gave at least {KEPT:.0%} of the promised saving, {close} within {1 - KEPT:.0%} of it"
    )
    print(f"median of measured over promised: {np.median(ratios):.2f}")
    return kept >= 0.8 * len(ratios) > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor")
    parser.add_argument("check", choices=("ranking", "hints"))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    check = {"ranking": ranking, "hints": hints}[args.check]
    sys.exit(not check(Predictor.load(args.predictor), random.Random(args.seed)))
