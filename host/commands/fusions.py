"""`lathost fusions`"""

from __future__ import annotations

import argparse
from dataclasses import asdict

from host.commands import arguments
from host.system.terminal import format_ms, print_json, print_table
from predictor import Predictor
from predictor.fusion import FusionRule

_FORMS = {"shared": " (with a second reader)", "option": " (as its own option)", "gated": " (by its own input)"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    rules = Predictor.load(args.predictor).fusions
    if args.json:
        print_json([asdict(rule) for rule in rules])
    else:
        header = ("chain", "precision", "verdict", "apart", "together", "saving (interval)", "rounds")
        print_table(header, map(_row, rules), right=(3, 4, 5, 6))
    return 0


def _row(rule: FusionRule) -> tuple[str, ...]:
    operators, _, precisions = zip(*(name.rpartition("/") for name in rule.pattern))
    saving = "{1:.0%} ({0:.0%} to {2:.0%})".format(*rule.saving) if rule.saving else ""
    times = " + ".join(map(format_ms, rule.alone_ms)), format_ms(rule.together_ms) if rule.rounds else ""
    return (
        " > ".join(operators) + _FORMS.get(rule.form, ""),
        precisions[0],
        rule.verdict,
        *times,
        saving,
        str(rule.rounds),
    )
