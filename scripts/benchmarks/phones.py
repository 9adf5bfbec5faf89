"""Scores `fit --from`, `adapt --from` and the fusion rule on timings that others published from real phones."""

from __future__ import annotations

import argparse
import random
from collections import Counter
from collections.abc import Sequence
from math import isnan, nan
from statistics import NormalDist, mean, median
from typing import NamedTuple

from host.fitting.adapting import adapt_to_models
from host.fitting.fusions import judge
from host.fitting.priors import fit_from_priors
from predictor import Predictor, Target
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED
from scripts.benchmarks.common import corpus
from scripts.benchmarks.common.scores import Timings, figures_of, predicted_rows
from scripts.benchmarks.common.tables import Table, percent
from scripts.benchmarks.helpers import phone_data

BLOCKS, NETWORKS, FEW = 50, 20, 5  # the rows that a fit is given
SPLITS = {"blocks": 20, "networks": 3, "adapt": 2}
# The fitter's priors were chosen on a third of the blocks and a third of the 105 phones, with other splits.
SEEN_EVERY = 3
SEEN_BLOCKS = frozenset(random.Random("dev").sample(range(1788), 596))
ROUNDS = 8  # the fewest with which the fusion rule gives a verdict
LEAST_NOISE = 0.01  # of a time: some published deviations are 0 because they were rounded or not recorded
COLUMNS = ("Hits", "Mean error", "Own estimate", "Interval holds", "Half-width", "Refused")


class SplitScore(NamedTuple):
    """Shares, in the order of COLUMNS."""

    hits: float
    mean_error: float
    own_estimate: float  # of the mean error, which the fit makes from the rows that it was given
    holds: float
    half_width: float
    refused: float


def configure(parser: argparse.ArgumentParser) -> None:
    defaults = ", ".join(f"{count} for {part}" for part, count in SPLITS.items())
    parser.add_argument("--splits", type=int, metavar="N", help=f"of each phone's rows (default: {defaults})")


def split(timings: Timings, count: int, seed: str) -> tuple[Timings, Timings]:
    shuffled = random.Random(seed).sample(timings, len(timings))
    return shuffled[:count], shuffled[count:]


def fitted(timings: Timings) -> Predictor:
    return fit_from_priors([graph for graph, _ in timings], [ms for _, ms in timings], Target())


def adapted(base: Predictor, timings: Timings) -> Predictor:
    return adapt_to_models(base, [graph for graph, _ in timings], [ms for _, ms in timings], Target())


def score_on(predictor: Predictor, unseen: Timings) -> SplitScore:
    found = figures_of(predicted_rows(predictor, unseen))
    own_estimate = predictor.evidence["networks"]["mean_error"]
    refused = found.refused / len(unseen)
    return SplitScore(found.hits, found.mean_error, own_estimate, found.holds, found.half_width, refused)


def averaged(scores: Sequence[SplitScore]) -> list[str]:
    return [percent(mean(column), 1) for column in zip(*scores)]


def over_splits(name: str, timings: Timings, count: int, splits: int) -> list[SplitScore]:
    parts = (split(timings, count, f"{name} {number}") for number in range(splits))
    return [score_on(fitted(seen), unseen) for seen, unseen in parts]


def blocks(args: argparse.Namespace) -> Table:
    table = Table(("Phone", "Blocks", *COLUMNS, "Hits in the worst split"), labels=2)
    for phone, title in phone_data.BLOCK_PHONES.items():
        every = phone_data.blocks(phone)
        untouched = [row for index, row in enumerate(every) if index not in SEEN_BLOCKS]
        for name, timings in ((f"All {len(every):,}", every), (f"{len(untouched):,} untouched", untouched)):
            scores = over_splits(phone, timings, BLOCKS, args.splits or SPLITS["blocks"])
            table.add(title, name, *averaged(scores), percent(min(each.hits for each in scores), 1))
    return table


def networks(args: argparse.Namespace) -> Table:
    splits = args.splits or SPLITS["networks"]
    phones = [over_splits(phone, rows, NETWORKS, splits) for phone, rows in sorted(phone_data.networks().items())]
    untouched = [scores for index, scores in enumerate(phones) if index % SEEN_EVERY]
    table = Table(("Phones", *COLUMNS, "Mean error of the best, median and worst phone"))
    for name, group in ((f"All {len(phones)}", phones), (f"{len(untouched)} untouched", untouched)):
        errors = [mean(each.mean_error for each in scores) for scores in group]
        spread = ", ".join(percent(pick(errors), 1) for pick in (min, median, max))
        table.add(name, *averaged([each for scores in group for each in scores]), spread)
    return table


def alone_and_adapted(phones: dict[str, Timings], splits: int) -> tuple[list[SplitScore], list[SplitScore]]:
    """The base phone is the next by name, so it is not picked for likeness. It never saw the scored models."""
    alone, from_base = [], []
    names = list(phones)
    for phone, base_phone in zip(names, names[1:] + names[:1]):
        base_ms = {id(graph): ms for graph, ms in phones[base_phone]}
        for number in range(splits):
            seen, unseen = split(phones[phone], BLOCKS, f"{phone} {number}")
            base = fitted([(graph, base_ms[id(graph)]) for graph, _ in seen])
            alone.append(score_on(fitted(seen[:FEW]), unseen))
            from_base.append(score_on(adapted(base, seen[:FEW]), unseen))
    return alone, from_base


def adapt(args: argparse.Namespace) -> Table:
    sets = {
        "Blocks": {phone: phone_data.blocks(phone) for phone in phone_data.BLOCK_PHONES},
        "Networks": dict(sorted(phone_data.networks().items())[1::SEEN_EVERY]),
    }
    table = Table(("Models", "Command", *COLUMNS), labels=2)
    for kind, phones in sets.items():
        alone, from_base = alone_and_adapted(phones, args.splits or SPLITS["adapt"])
        table.add(f"{kind}, {len(phones)} phones", "`fit --from`", *averaged(alone))
        table.add("", "`adapt --from`", *averaged(from_base))
    return table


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
        return "One operator was timed at 0 ms"
    if verdict == UNDECIDED and noise > 0.5:
        return "The noise exceeds half the cheaper operator's time"
    if verdict == UNDECIDED:
        return "The saving is too near a half for its noise"
    if verdict == FUSED and saving > 1 + 2 * noise:
        return "The pair beats its dearer half alone, which no fusion explains"
    return "The published verdict goes against its own timings"


def fusions(_: argparse.Namespace) -> Table:
    differing = Table(("Backend", "Pair", "Published", "lathost", "Why", "Saving", "Noise"), labels=5)
    agreeing, by_reason = Counter(), {}
    for row in corpus.csv_rows("fusion-timings", "pairs.csv"):
        verdict, saving, noise = verdict_on(row)
        published = row["published_verdict"].replace("_", " ")
        if verdict == published:
            agreeing[published] += 1
            continue
        pair, why = f"{row['first_op']} > {row['second_op']}", reason(verdict, saving, noise)
        differing.add(row["backend"], pair, published, verdict, why, f"{saving:.2f}", f"{noise:.2f}")
        by_reason.setdefault((why, verdict), Counter())[published] += 1
    differing.rows.sort()
    differing.show("The verdicts that differ from the published ones")

    table = Table(("Case", "lathost", "Published fused", "Published not fused"), labels=2)
    table.add("The verdicts agree", "the same", agreeing[FUSED], agreeing[NOT_FUSED])
    for (why, verdict), counts in sorted(by_reason.items(), key=lambda item: -item[1].total()):
        table.add(why, verdict, counts[FUSED], counts[NOT_FUSED])
    return table


PARTS = {"blocks": blocks, "networks": networks, "adapt": adapt, "fusions": fusions}
