"""`lathost fusions`"""

from __future__ import annotations

import argparse
from dataclasses import asdict

from host.commands import arguments
from host.pages.layers import chain_text, saving_text
from host.system.terminal import format_ms, print_json, print_table
from predictor import Predictor
from predictor.fusion import FusionRule
from predictor.operators import precision_in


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


def _row(rule: FusionRule) -> tuple[object, ...]:
    times = " + ".join(map(format_ms, rule.alone_ms)), format_ms(rule.together_ms) if rule.rounds else ""
    return chain_text(rule, " > "), precision_in(rule.pattern[0]), rule.verdict, *times, saving_text(rule), rule.rounds
