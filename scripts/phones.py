"""Scores `fit --from`, `adapt --from` and the fusion rule on timings that others published from real phones.

LATHOST_CORPUS=FOLDER python scripts/phones.py [blocks] [networks] [adapt] [fusions] [--splits N]
"""

from __future__ import annotations

import argparse
import os
import random
import sys
from collections import Counter
from collections.abc import Sequence
from math import isnan, nan
from pathlib import Path
from statistics import NormalDist, mean, median

from host.fitting.priors import fit_from_priors

sys.path.insert(0, str(Path(__file__).parents[1]))

import phone_data
from phone_data import Rows

from host.fitting.adapting import adapt_to_models
from host.fitting.fusions import judge
from host.scoring.latency import score
from host.system.terminal import print_table
from predictor import Predictor, Target
from predictor.fusion import FUSED, UNDECIDED

BLOCKS, NETWORKS, FEW = 50, 20, 5
# The fitter's priors were chosen on a third of the blocks and a third of the 105 phones, with other splits.
SEEN_EVERY = 3
SEEN_BLOCKS = frozenset(random.Random("dev").sample(range(1788), 596))
ROUNDS = 8  # the fewest with which the fusion rule gives a verdict
LEAST_NOISE = 0.01  # of a time: some published deviations are 0 because they were rounded or not recorded
FIGURES = ("hits", "mean error", "own estimate", "interval holds", "half-width", "refused")


def split(rows: Rows, count: int, seed: str) -> tuple[Rows, Rows]:
    shuffled = random.Random(seed).sample(rows, len(rows))
    return shuffled[:count], shuffled[count:]


def fitted(rows: Rows) -> Predictor:
    return fit_from_priors([graph for graph, _ in rows], [ms for _, ms in rows], Target())


def adapted(base: Predictor, rows: Rows) -> Predictor:
    return adapt_to_models(base, [graph for graph, _ in rows], [ms for _, ms in rows], Target())


def figures(predictor: Predictor, unseen: Rows) -> list[float]:
    """In the order of FIGURES, from the predictor as its file holds it. A refused model is a miss."""
    predictions = Predictor.from_json(predictor.to_json()).predict_many([graph for graph, _ in unseen], partial=True)
    pairs = [(ms, None if each.unmeasured else each) for (_, ms), each in zip(unseen, predictions)]
    scored = score((ms, each.latency_ms if each else None) for ms, each in pairs)
    return [
        scored.hits,
        scored.mean_error or 0.0,
        predictor.evidence["networks"]["mean_error"],
        mean(each.low_ms <= ms <= each.high_ms for ms, each in pairs if each),
        median(each.high_ms / each.latency_ms - 1 for _, each in pairs if each),
        mean(each is None for _, each in pairs),
    ]


def averaged(runs: Sequence[list[float]]) -> list[str]:
    return [f"{mean(column):.2%}" for column in zip(*runs)]


def over_splits(name: str, rows: Rows, count: int, splits: int) -> list[list[float]]:
    parts = (split(rows, count, f"{name} {number}") for number in range(splits))
    return [figures(fitted(seen), unseen) for seen, unseen in parts]


def blocks(data: Path, splits: int) -> None:
    print(f"{BLOCKS} blocks predict the others, mean of {splits} splits")
    lines = []
    for phone in phone_data.BLOCK_PHONES:
        every = phone_data.blocks(data, phone)
        untouched = [row for index, row in enumerate(every) if index not in SEEN_BLOCKS]
        for name, rows in ((f"all {len(every)}", every), (f"{len(untouched)} not used to choose priors", untouched)):
            runs = over_splits(phone, rows, BLOCKS, splits)
            lines.append([phone, name, *averaged(runs), f"{min(run[0] for run in runs):.2%}"])
    print_table(("phone", "blocks", *FIGURES, "fewest hits"), lines, right=range(2, 9))


def networks(data: Path, splits: int) -> None:
    print(f"{NETWORKS} networks predict the others, mean of {splits} splits")
    runs = [over_splits(phone, rows, NETWORKS, splits) for phone, rows in sorted(phone_data.networks(data).items())]
    untouched = [each for index, each in enumerate(runs) if index % SEEN_EVERY]
    groups = {f"all {len(runs)}": runs, f"{len(untouched)} not used to choose priors": untouched}
    lines = [[name, *averaged([run for each in group for run in each])] for name, group in groups.items()]
    print_table(("phones", *FIGURES), lines, right=range(1, 7))
    errors = sorted(mean(run[1] for run in each) for each in runs)
    print(f"Mean error by phone: {errors[0]:.1%} at best, median {median(errors):.1%}, {errors[-1]:.1%} at worst")


def adapt(data: Path, splits: int) -> None:
    """The other phone is the next by name, so it is not picked for likeness. It never saw the scored models."""
    print(f"{FEW} models, alone or to adapt another phone's predictor, mean of {splits} splits")
    sets = {"blocks": {phone: phone_data.blocks(data, phone) for phone in phone_data.BLOCK_PHONES}}
    sets["networks"] = dict(sorted(phone_data.networks(data).items())[1::SEEN_EVERY])
    lines = []
    for kind, phones in sets.items():
        runs: dict[str, list[list[float]]] = {"fit": [], "adapt": []}
        for phone, other in zip(phones, [*list(phones)[1:], next(iter(phones))]):
            for number in range(splits):
                seen, unseen = split(phones[phone], BLOCKS, f"{phone} {number}")
                times = {id(graph): ms for graph, ms in phones[other]}
                base = fitted([(graph, times[id(graph)]) for graph, _ in seen])
                runs["fit"].append(figures(fitted(seen[:FEW]), unseen))
                runs["adapt"].append(figures(adapted(base, seen[:FEW]), unseen))
        lines += [[f"{kind}, {len(phones)} phones", way, *averaged(found)] for way, found in runs.items()]
    print_table(("models", "command", *FIGURES), lines, right=range(2, 8))


def verdict_on(row: dict[str, str]) -> tuple[str, float, float]:
    """The verdict, the saving and its deviation, both as shares of the cheaper operator.

    Only means and deviations are published, so the rule gets rounds that are spread as those say.
    """
    times = [float(row[f"{part}_ms"]) for part in ("first", "second", "pair")]
    deviations = [float(row[f"{part}_std"]) for part in ("first", "second", "pair")]
    cheaper = min(times[:2])
    if not cheaper:
        return UNDECIDED, nan, nan
    saving = (times[0] + times[1] - times[2]) / cheaper
    noise = sum(max(deviation, LEAST_NOISE * ms) ** 2 for ms, deviation in zip(times, deviations)) ** 0.5 / cheaper
    verdict, _ = judge([NormalDist(saving, noise).inv_cdf((rank + 0.5) / ROUNDS) for rank in range(ROUNDS)])
    return verdict, saving, noise


def reason(verdict: str, saving: float, noise: float) -> str:
    if isnan(saving):
        return "one operator was timed at 0 ms, so there is nothing to save"
    if verdict == UNDECIDED and noise > 0.5:
        return "noise hides the cheaper operator"
    if verdict == UNDECIDED:
        return "the saving is too near a half for its noise"
    if verdict == FUSED and saving > 1 + 2 * noise:
        return "the pair beats its dearer half alone, so more than a fusion changed"
    return "the published verdict goes against its own timings"


def fusions(data: Path, _: int) -> None:
    print("Fusion verdicts that differ from the published ones")
    rows = phone_data.read_rows(data / "fusion-timings" / "pairs.csv")
    lines = []
    for row in rows:
        (verdict, saving, noise), published = verdict_on(row), row["published_verdict"].replace("_", " ")
        if verdict != published:
            pair, why = f"{row['first_op']} > {row['second_op']}", reason(verdict, saving, noise)
            lines.append([row["backend"], pair, published, verdict, f"{saving:.2f}", f"{noise:.2f}", why])
    print_table(("backend", "pair", "published", "lathost", "saving", "noise", "why"), sorted(lines), right=(4, 5))
    print(f"{len(rows) - len(lines)} of {len(rows)} agree")
    for (published, why), count in Counter((line[2], line[-1]) for line in lines).most_common():
        print(f"{count} published as {published}: {why}")


def main() -> None:
    parts = {part.__name__: part for part in (blocks, networks, adapt, fusions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    if "LATHOST_CORPUS" not in os.environ or not set(args.parts) <= set(parts):
        parser.error(f"set LATHOST_CORPUS, and choose from {', '.join(parts)}")
    for name in args.parts or parts:
        parts[name](Path(os.environ["LATHOST_CORPUS"]) / "data", args.splits)
        print(flush=True)


if __name__ == "__main__":
    main()
