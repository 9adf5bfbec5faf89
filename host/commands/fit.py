"""`lathost fit`"""

from __future__ import annotations

import argparse
from pathlib import Path

from host.commands import arguments
from host.commands.summary import DEFAULT_OUTPUT, PREDICTOR, predictor_to_replace, save_and_print
from host.commands.timed_models import target_named, timed_models
from host.fitting.fit import fit
from host.fitting.merging import merge
from host.fitting.priors import FEWEST_MODELS, fit_from_priors
from host.models.files import FILE_FORMATS
from host.system.errors import UserError
from host.system.files import require_replaceable
from host.system.terminal import say
from host.workspace import find_series, open_database
from predictor import Predictor, Target


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--target", metavar="NAME", help="which of the workspace's targets, if it has several")
    source.add_argument("--from", dest="table", type=Path, metavar="CSV", help="rows of model,latency_ms")
    parser.add_argument(
        "-o", "--output", type=Path, default=DEFAULT_OUTPUT, metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--fresh", action="store_true", help="keep nothing of the predictor that it replaces")
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    require_replaceable(args.output, PREDICTOR)
    save_and_print(_from_table(args) if args.table else _from_workspace(args), args.output, args.json)
    return 0


def _from_workspace(args: argparse.Namespace) -> Predictor:
    with open_database(args.workspace, create=False) as connection:
        series = find_series(connection, args.target)
        existing = predictor_to_replace(args.output, series.target)
        if series.go_back_to_finished():
            say("The newest `sweep --fresh` is unfinished, so this fits the sweeps before it.")
        return merge(fit(series), None if args.fresh else existing, series.starts())


def _from_table(args: argparse.Namespace) -> Predictor:
    models = timed_models(args.table)
    if len(models.graphs) < FEWEST_MODELS:
        raise UserError(
            f"a fit needs {FEWEST_MODELS} different models, and {args.table} lists {len(models.graphs)}",
            f"Add more, or start from a similar device: lathost adapt PREDICTOR --from {args.table} -o FILE",
        )
    # The models were timed as they are only if they are all of one format that a runtime loads.
    model_format, *others = models.formats
    as_they_are = not others and model_format in FILE_FORMATS
    target = target_named(
        args.table, Target(runtime="", model_format=model_format) if as_they_are else Target(runtime="")
    )
    predictor_to_replace(args.output, target)
    return fit_from_priors(models.graphs, models.measured_ms, target)
