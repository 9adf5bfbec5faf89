"""The report's two matrices: which operators fuse, and which have been measured."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from host.pages.layers import chain_text, saving_text
from host.pages.markup import Html, folded, grid, note, section, table, tag
from predictor import Predictor
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule
from predictor.operators import operator_in, precision_in

_MARKS = {FUSED: ("●", "good"), NOT_FUSED: ("○", "muted"), UNDECIDED: ("?", "warn")}
# A matrix grows with the square of its sides. A sweep fills a third of this; the rest would go in the list.
_LONGEST_SIDE = 60
_PRECISIONS = ("float32", "int8", "uint8", "int16", "dynamic")
_MAIN_OPERATORS = 14


def _mark(rule: FusionRule | None) -> Html | None:
    if rule is None:
        return None
    sign, tone = _MARKS[rule.verdict]
    tip = f"{chain_text(rule, ' → ')}: {rule.verdict}" + (f", saving {saving_text(rule)}" if rule.saving else "")
    return tag("span", sign, class_=tone, title=tip)


def _matrix(precision: str, rules: Sequence[FusionRule]) -> Html:
    pairs = {tuple(map(operator_in, rule.pattern)): rule for rule in rules}
    # Sorted by how often they fuse, so that what matters is in the corner that a phone shows.
    firsts, seconds = (
        sorted(counts, key=lambda name: -counts[name])[:_LONGEST_SIDE]
        for counts in (_fused_counts(pairs, side) for side in (0, 1))
    )
    rows = ([first, *(_mark(pairs.get((first, second))) for second in seconds)] for first in firsts)
    header = ["first ↓ then →", *(tag("span", name, class_="upright") for name in seconds)]
    return tag("div", tag("h3", precision), table(header, rows), class_="matrix")


def _fused_counts(pairs: dict[tuple[str, ...], FusionRule], side: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for pair, rule in pairs.items():
        counts[pair[side]] += rule.verdict == FUSED
    return counts


def fusions(predictor: Predictor) -> Html:
    if not predictor.fusions:
        return section("Fusions", note("No fusion was tested, so every operator counts as a kernel of its own."))
    pairs: dict[str, list[FusionRule]] = {}
    for rule in predictor.fusions:
        if len(rule.pattern) == 2 and rule.form == "chain":
            pairs.setdefault(precision_in(rule.pattern[0]), []).append(rule)
    rows = (
        (chain_text(rule, " → "), precision_in(rule.pattern[0]), [_mark(rule), " ", rule.verdict], saving_text(rule))
        for rule in sorted(predictor.fusions, key=lambda rule: rule.verdict != FUSED)
    )
    matrices = [_matrix(precision, rules) for precision, rules in sorted(pairs.items(), key=lambda p: -len(p[1]))]
    key = ([tag("span", sign, class_=tone), f" {verdict}, "] for verdict, (sign, tone) in _MARKS.items())
    return section(
        "Fusions",
        note("Found by timing two operators apart and together: ", key, "empty if not tested."),
        matrices[:1],
        grid(matrices[1:]),
        folded(
            f"All {len(predictor.fusions)} tests, with longer chains and carried activations",
            table(("chain", "precision", "verdict", "saving (interval)"), rows, right=(2, 3)),
        ),
    )


def coverage(predictor: Predictor) -> Html:
    listed = predictor.noted("unsupported")
    unsupported = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    cells: dict[str, dict[str, Html]] = {}
    shares: dict[str, float] = defaultdict(float)
    for name in sorted({*predictor.kernels, *unsupported}):
        operator, _, precision = name.rpartition("/")
        model, share = predictor.kernels.get(name), predictor.noted_amount("shares", name)
        cell = tag("span", "does not run", class_="muted")
        if model is not None and model.corrected_only:  # it has no fit whose error could be measured
            cell = tag("span", "timed layers only", class_="muted")
        elif model is not None:
            error = tag("span", f"{model.error:.0%}", class_="warn" if model.error > 0.1 else None)
            cell = tag("span", error, tag("small", f" ({model.samples:,})", class_="muted"))
            shares[operator] += share or model.samples * 1e-9
        cells.setdefault(operator, {})[precision] = cell
    columns = [name for name in _PRECISIONS if any(name in each for each in cells.values())]

    def matrix(operators: Sequence[str]) -> Html:
        rows = (
            [
                operator,
                *(cells[operator].get(name) for name in columns),
                (tag("div", name, " ", cell) for name, cell in cells[operator].items() if name not in columns),
            ]
            for operator in operators
        )
        others = any(name not in columns for operator in operators for name in cells[operator])
        return table(("operator", *columns, "others" if others else ""), rows, right=range(1, len(columns) + 2))

    main = sorted(shares, key=lambda operator: -shares[operator])[:_MAIN_OPERATORS]
    rest = [operator for operator in cells if operator not in main]
    return section(
        "Coverage",
        note(
            "Each family's mean error, with its number of samples. A model that needs an empty cell is refused "
            "until lathost sweep --for has measured it."
        ),
        matrix(main),
        folded(f"The other {len(rest)} operators", matrix(rest)) if rest else None,
    )
