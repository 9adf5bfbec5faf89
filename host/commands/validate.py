"""`lathost validate`"""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from host.commands import arguments
from host.devices import open_device
from host.measuring.validation import ValidationRow, summarize, validate, well_known
from host.models.arrays import read_arrays
from host.pages.layers import interval_text
from host.system.errors import UserError
from host.system.terminal import format_ms, print_json, print_table, printable, say_error
from predictor import Graph, Predictor
from predictor.readers import models_at


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR")
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL", help="default: well-known architectures")
    parser.add_argument("--device", help="default: the one that the predictor was made on")
    arguments.add_input(parser)
    arguments.add_model_options(parser)
    arguments.add_settings(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    predictor = Predictor.load(args.predictor)
    arguments.require_settings(args, predictor.target)
    models: list[tuple[str, Path | Graph]] = [(model, Path(model)) for path in args.models for model in models_at(path)]
    if not models and (args.shape or args.signature or args.input):
        raise UserError("--shape, --signature and --input describe a model, and none is named", "Name one.")
    arrays = read_arrays(args.input) if args.input else None
    with open_device(args.device or predictor.target.device, agent_args=arguments.allowances(args)) as device:
        rows = validate(
            predictor, device, models or list(well_known(predictor).items()), dict(args.shape), args.signature, arrays
        )
    if args.json:
        print_json({"models": [{**asdict(row), "hit": row.hit} for row in rows], "summary": asdict(summarize(rows))})
    else:
        print_table(
            ("model", "predicted", "90% interval", "measured", "error", ""), map(_cells, rows), right=range(1, 5)
        )
        print(f"\n{summarize(rows)}, on {printable(str(predictor.target))}")
    for row in rows:
        if row.error:
            say_error(row.error)
    return int(any(row.error for row in rows))


def _cells(row: ValidationRow) -> list[str]:
    predicted, measured = ("-" if ms is None else format_ms(ms) for ms in (row.predicted_ms, row.measured_ms))
    error = f"{row.predicted_ms / row.measured_ms - 1:+.1%}" if row.predicted_ms and row.measured_ms else "-"
    interval = interval_text(row.low_ms, row.high_ms) if row.low_ms and row.high_ms else "-"
    return [row.model, predicted, interval, measured, error, "" if row.hit else "miss"]
