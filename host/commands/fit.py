"""`lathost fit`"""

from __future__ import annotations

import argparse
from pathlib import Path

from host.commands import arguments
from host.commands.summary import DEFAULT_OUTPUT, existing_predictor, print_summary, require_replaceable, save
from host.errors import UserError
from host.fitting.corrections import keep_extensions
from host.fitting.fit import fit
from host.terminal import print_json
from host.workspace import find_series, open_database


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="NAME", help="which of the workspace's targets, if it has several")
    parser.add_argument(
        "-o", "--output", type=Path, default=DEFAULT_OUTPUT, metavar="FILE", help="default: %(default)s"
    )
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    require_replaceable(args.output)
    existing = existing_predictor(args.output)
    with open_database(args.workspace, create=False) as connection:
        series = find_series(connection, args.target)
        if existing and existing.target != series.target:
            raise UserError(
                f"{args.output} describes another target, {existing.target}", "Choose another file with -o."
            )
        predictor = keep_extensions(fit(series), existing)
    summary = save(predictor, args.output)
    if args.json:
        print_json(summary)
    else:
        print_summary(predictor, summary)
    return 0
