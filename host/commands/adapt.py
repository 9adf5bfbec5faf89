"""`lathost adapt`"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from host.commands import arguments
from host.commands.summary import PREDICTOR, predictor_to_replace, save_and_print
from host.commands.timed_models import target_named, timed_models
from host.devices import open_device
from host.fitting.adapting import adapt_to_models, adapt_to_sweep
from host.measuring.targets import options_of, target_of
from host.sweeping.sweep import SweepSetup, sweep
from host.system.errors import UserError
from host.system.files import require_replaceable
from host.system.units import duration_s
from host.workspace import Series, open_database
from host.workspace.database import sweeping
from predictor import Predictor
from predictor.latency import TimedLayers
from predictor.operators import precision_in
from predictor.precision import PRECISIONS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR", help="of a similar device")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--from", dest="table", type=Path, metavar="CSV", help="rows of model,latency_ms")
    source.add_argument("--device", help="measure this device briefly")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--budget", type=arguments.typed(duration_s), help="with --device; default: 30s")
    arguments.add_runtime_options(parser)
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    base = Predictor.load(args.predictor)
    require_replaceable(args.output, PREDICTOR)
    if args.output.exists() and args.output.samefile(args.predictor):
        raise UserError(f"{args.output} is the predictor to adapt", "Choose another file with -o.")
    # The layers' own timings are of the other device, and must not pass for this one's in a later sweep.
    base = replace(base, kernels={name: replace(model, layers=TimedLayers()) for name, model in base.kernels.items()})
    save_and_print(_from_table(base, args) if args.table else _from_device(base, args), args.output, args.json)
    return 0


def _from_table(base: Predictor, args: argparse.Namespace) -> Predictor:
    if args.budget or args.runtime or args.threads is not None or args.cores or args.settings:
        raise UserError("--from measures nothing, so it takes no budget and no runtime options", "Leave them out.")
    target = target_named(args.table, base.target)
    predictor_to_replace(args.output, target)
    models = timed_models(args.table)
    for place, prediction in zip(models.places, base.predict_many(models.graphs, partial=True)):
        if prediction.unmeasured:
            raise UserError(
                f"{place} uses operators that {base.source} has not measured: {', '.join(prediction.unmeasured)}",
                f"Remove the row, or add them on its own device: lathost sweep -o {base.source} --for MODEL",
            )
    return adapt_to_models(base, models.graphs, models.measured_ms, target)


def _from_device(base: Predictor, args: argparse.Namespace) -> Predictor:
    options = arguments.runtime_options(args, replace(options_of(base.target), cores=()))
    # Float16 weights run as float32 kernels.
    held = {precision_in(name) for name in base.kernels}
    precisions = [name for name in PRECISIONS if name.replace("float16", "float32") in held]
    with open_device(args.device) as device:
        target = target_of(device, options)
        if target.model_format != base.target.model_format:
            raise UserError(
                f"{base.source} is for {base.target.model_format} models, which {target.runtime} does not run",
                f"Sweep it afresh: lathost sweep {args.device} --runtime {target.runtime}",
            )
        existing = predictor_to_replace(args.output, target)
        if existing and "adapted_from" not in existing.evidence:
            raise UserError(f"{args.output} comes from a sweep of this very target", "Choose another file with -o.")
        with open_database(args.workspace) as connection, sweeping(args.workspace, target):
            series = Series(connection, target)
            own = sweep(SweepSetup([device], options_of(target), series), args.budget or 30.0, precisions or PRECISIONS)
            return adapt_to_sweep(base, own, series)
