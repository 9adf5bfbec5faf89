"""`lathost sweep`"""

from __future__ import annotations

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from host.commands import arguments
from host.commands.summary import (
    DEFAULT_OUTPUT,
    PREDICTOR,
    existing_predictor,
    predictor_to_replace,
    print_summary,
    save,
)
from host.devices import Device, open_device
from host.fitting.fit import fit
from host.fitting.merging import merge
from host.measuring.delegates import require_delegate_at_work
from host.measuring.targets import options_of, require_target, target_of
from host.sweeping.extension import Extension, sweep_for
from host.sweeping.groups import group_devices
from host.sweeping.sweep import SweepSetup, sweep
from host.system.errors import UserError
from host.system.files import require_replaceable
from host.system.terminal import print_json, printable, say
from host.system.units import duration_s
from host.workspace import Series, open_database
from host.workspace.database import sweeping
from host.workspace.trials import KERNEL
from predictor import Graph, ModelError, Predictor, Target, read_model
from predictor.precision import PRECISIONS
from predictor.readers import models_at


def _precisions(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not set(names) <= set(PRECISIONS):
        raise argparse.ArgumentTypeError(f"choose from {','.join(PRECISIONS)}")
    return names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("devices", nargs="*", metavar="DEVICE", help="a name, host:port or local (the default)")
    parser.add_argument("-o", "--output", metavar="FILE|DIR", help=f"default: {DEFAULT_OUTPUT}")
    parser.add_argument("--budget", type=arguments.typed(duration_s), help="default: 5m, or up to 20m on a slow device")
    parser.add_argument(
        "--precision", type=_precisions, metavar="float32,int8", help="default: all; with --for, also as if converted"
    )
    parser.add_argument(
        "--for", dest="models", nargs="+", type=Path, default=[], metavar="MODEL", help="add their kernels"
    )
    parser.add_argument("--fresh", action="store_true", help="start a new set of samples, keeping the old")
    parser.add_argument("--seed", type=int, metavar="N", help="of the random shapes (default: a new one)")
    arguments.add_model_options(parser)
    arguments.add_runtime_options(parser)
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    output = Path(args.output or DEFAULT_OUTPUT)
    in_folder = output.is_dir() or (args.output or "").endswith(("/", "\\"))
    args.models = [model for path in args.models for model in models_at(path)]
    if (args.shape or args.signature) and not args.models:
        raise UserError("--shape and --signature describe a model, and none is named", "Add --for MODEL.")
    for model in args.models:
        read_model(model, dict(args.shape), args.signature)  # so that a bad one is refused before any sweep
    if not in_folder:
        require_replaceable(output, PREDICTOR)
    base = Predictor.load(output) if args.models and not args.fresh and output.is_file() else None
    options = arguments.runtime_options(args, options_of(base.target) if base else None)
    with ExitStack() as stack:
        specs = dict.fromkeys(args.devices or [base.target.device if base else "local"])
        devices = [stack.enter_context(open_device(spec, agent_args=arguments.allowances(args))) for spec in specs]
        for device in devices:
            require_delegate_at_work(device, options, target_of(device, options))
        groups = group_devices(devices, options)
        if len(groups) > 1 and not in_folder and args.output and output.suffix == ".json":
            raise UserError(f"these devices need {len(groups)} predictors", "Name a folder with -o.")
        folder = output if args.output else Path()
        paths = [folder / _file_name(target) if in_folder or len(groups) > 1 else output for target, _ in groups]
        for path in paths:
            require_replaceable(path, PREDICTOR)
        pool = ThreadPoolExecutor(len(groups))
        stack.callback(pool.shutdown, wait=False)
        sweeps = [pool.submit(_sweep, args, *group, path) for group, path in zip(groups, paths)]
        try:
            failures = [error for each in sweeps if (error := each.exception())]
        except KeyboardInterrupt:
            say("\nThe samples so far are stored, and the same command resumes the sweep.")
            raise
    done = [each.result() for each in sweeps if not each.exception()]
    if args.json:
        print_json([each.summary for each in done])
    else:
        for each in done:
            print_summary(each.predictor, each.summary)
    failures += [each.shortfall for each in done if each.shortfall]
    for error in failures[1:]:
        say(f"error: {error}")
    if failures:
        raise failures[0]
    return 0


def _file_name(target: Target) -> str:
    return re.sub(r"[^\w.-]+", "-", target.device).strip(".") + ".json"


class _Swept(NamedTuple):
    predictor: Predictor
    summary: dict[str, Any]
    shortfall: UserError | None  # what `--for` could not time


def _sweep(args: argparse.Namespace, target: Target, devices: list[Device], path: Path) -> _Swept:
    if args.models and (existing := existing_predictor(path)):
        require_target(devices[0], existing.target, str(path))
    replaced = predictor_to_replace(path, target)
    existing, shortfall = None if args.fresh else replaced, None
    with open_database(args.workspace) as connection, sweeping(args.workspace, target):
        series = Series(connection, target, args.fresh)
        setup = SweepSetup(devices, options_of(target), series)
        if existing and args.models:
            predictor = existing
        elif args.models and series.counts(KERNEL) and not series.interrupted():
            predictor = fit(series)
        else:
            reference_ms = existing.noted_amount("reference_ms") if existing else None
            predictor = sweep(setup, args.budget, args.precision or PRECISIONS, reference_ms, args.seed)
            # The file is read again, since another command may have added to it meanwhile.
            predictor = merge(predictor, None if args.fresh else predictor_to_replace(path, target), series.starts())
        predictor = replace(predictor, source=str(path))
        if args.models:
            save(predictor, path)
            extension = sweep_for(setup, predictor, _graphs(args, predictor), args.budget if existing else None)
            predictor, shortfall = extension.predictor, _shortfall(extension)
        return _Swept(predictor, save(predictor, path), shortfall)


def _graphs(args: argparse.Namespace, predictor: Predictor) -> list[Graph]:
    """Each model as `predict` sees it: as it is, and as if converted to each precision that was named."""
    graphs = []
    for model in args.models:
        predict = partial(predictor.predict, model, shapes=dict(args.shape), signature=args.signature, partial=True)
        graphs.append(predict().graph)
        for precision in args.precision or ():
            with suppress(ModelError):  # it is quantised already
                graphs.append(predict(precision=precision).graph)
    return graphs


def _shortfall(extension: Extension) -> UserError | None:
    if not extension.missing:
        return None
    listed = "".join(f"\n  {printable(name.replace('/', ' in '))}: {why}" for name, why in extension.missing.items())
    if extension.can_resume:
        next_step = "What was timed is stored. Once the device is idle, the same command goes on from there."
    else:
        next_step = (
            "`lathost predict --partial` gives a lower bound without them, and `lathost bench` measures a model."
        )
    return UserError(f"some of the kernels could not be timed:{listed}", next_step)
