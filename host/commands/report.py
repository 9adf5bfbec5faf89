"""`lathost report`"""

from __future__ import annotations

import argparse
from pathlib import Path

from host.commands import arguments
from host.fitting.regions import Sample
from host.fitting.samples import samples_of
from host.pages.markup import PAGE
from host.pages.report import report
from host.pages.report.staircases import staircase_families
from host.system.files import require_replaceable, write_output
from host.system.terminal import printable, say_error
from host.workspace import Series, open_database
from host.workspace.database import FILE_NAME
from host.workspace.trials import KERNEL
from predictor import LathostError, Prediction, Predictor

_SAMPLES_LOADED = 8000  # a few hundred for each staircase are narrow enough to show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="each gets a layer timeline and a memory curve")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html", help="default: report.html"
    )
    arguments.add_prediction_options(parser)
    arguments.add_workspace(parser)


def run(args: argparse.Namespace) -> int:
    require_replaceable(args.output, PAGE)
    predictor = Predictor.load(args.predictor)
    errors: list[str] = []

    def outcome(model: str) -> Prediction | str:
        try:
            return predictor.predict_many(
                [model], shapes=dict(args.shape), signature=args.signature, precision=args.precision, partial=True
            )[0]
        except LathostError as error:
            say_error(str(error))
            errors.append(model)
            return str(error).replace(model, names[model])

    # A report gets passed round, so it shows no more of a path than it takes to tell the models apart.
    short = {model: Path(model).name or model for model in args.models}
    names = {model: name if list(short.values()).count(name) == 1 else model for model, name in short.items()}
    models = [(name, outcome(model)) for model, name in names.items()]
    write_output(args.output, PAGE, report(predictor, models, _samples(args.workspace, predictor), args.on_chip))
    print(printable(f"Wrote {args.output}"))
    return int(bool(errors))


def _samples(workspace: Path, predictor: Predictor) -> dict[str, list[Sample]]:
    """Of the predictor's own target only."""
    wanted = dict.fromkeys(staircase_families(predictor), 1.0)
    if not wanted or not (workspace / FILE_NAME).is_file():
        return {}
    with open_database(workspace, create=False) as connection:
        series = Series(connection, predictor.target)
        trials = (trial for trial in series.trials(KERNEL, _SAMPLES_LOADED, wanted) if trial.source in wanted)
        return samples_of(trials, series.pace(), predictor)
