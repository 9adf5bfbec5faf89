"""`lathost sweep`"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from host.commands import arguments
from host.commands.summary import (
    DEFAULT_OUTPUT,
    existing_predictor,
    predictor_to_replace,
    print_summary,
    require_replaceable,
    save,
)
from host.devices import Device, open_device
from host.errors import UserError
from host.fitting.corrections import keep_extensions
from host.fitting.fit import fit
from host.measuring.delegates import require_delegate_at_work
from host.measuring.targets import options_of, require_target
from host.measuring.trial import KERNEL
from host.sweeping.groups import group_devices
from host.sweeping.sweep import Bench, sweep, sweep_for
from host.terminal import print_json, say
from host.workspace import Series, open_database
from predictor import Graph, Predictor, Target, read_model
from predictor.precision import PRECISIONS
from protocol import RuntimeOptions


def _precisions(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not set(names) <= set(PRECISIONS):
        raise argparse.ArgumentTypeError(f"choose from {','.join(PRECISIONS)}")
    return names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("devices", nargs="*", metavar="DEVICE", help="a name, host:port or local (the default)")
    parser.add_argument("-o", "--output", metavar="FILE|DIR", help=f"default: {DEFAULT_OUTPUT}")
    parser.add_argument("--budget", type=arguments.duration_s, help="default: 5m, or up to 20m on a slow device")
    parser.add_argument(
        "--precision", type=_precisions, default=PRECISIONS, metavar="float32,int8", help="default: all"
    )
    parser.add_argument(
        "--for", dest="models", nargs="+", type=Path, default=[], metavar="MODEL", help="add their kernels"
    )
    parser.add_argument("--fresh", action="store_true", help="start a new set of samples, keeping the old")
    arguments.add_model_options(parser)
    arguments.add_runtime_options(parser)
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    output = Path(args.output or DEFAULT_OUTPUT)
    in_folder = output.is_dir() or (args.output or "").endswith(("/", "\\"))
    graphs = [read_model(path, dict(args.shape), args.signature) for path in args.models]
    base = Predictor.load(output) if graphs and not args.fresh and output.is_file() else None
    options = arguments.runtime_options(args, options_of(base.target) if base else None)
    with ExitStack() as stack:
        specs = dict.fromkeys(args.devices or [base.target.device if base else "local"])
        devices = [stack.enter_context(open_device(spec, agent_args=arguments.allowances(args))) for spec in specs]
        for device in devices:
            require_delegate_at_work(device, options)
        groups = group_devices(devices, options)
        if len(groups) > 1 and not in_folder and args.output and output.suffix == ".json":
            raise UserError(f"these devices need {len(groups)} predictors", "Name a folder with -o.")
        folder = output if args.output else Path()
        paths = [folder / _file_name(target) if in_folder or len(groups) > 1 else output for target, _ in groups]
        for path in paths:
            require_replaceable(path)
        pool = ThreadPoolExecutor(len(groups))
        stack.callback(pool.shutdown, wait=False)
        sweeps = [pool.submit(_sweep, args, options, graphs, *group, path) for group, path in zip(groups, paths)]
        try:
            failures = [error for each in sweeps if (error := each.exception())]
        except KeyboardInterrupt:
            say("\nThe samples so far are stored, and the same command resumes the sweep.")
            raise
    done = [each.result() for each in sweeps if not each.exception()]
    if args.json:
        print_json([summary for _, summary in done])
    else:
        for predictor, summary in done:
            print_summary(predictor, summary)
    for error in failures[1:]:
        say(f"error: {error}")
    if failures:
        raise failures[0]
    return 0


def _file_name(target: Target) -> str:
    return re.sub(r"[^\w.-]+", "-", target.device).strip(".") + ".json"


def _sweep(
    args: argparse.Namespace,
    options: RuntimeOptions,
    graphs: Sequence[Graph],
    target: Target,
    devices: list[Device],
    path: Path,
) -> tuple[Predictor, dict[str, Any]]:
    if graphs and (existing := existing_predictor(path)):
        require_target(devices[0], existing.target, str(path))
    replaced = predictor_to_replace(path, target)
    existing = None if args.fresh else replaced
    with open_database(args.workspace) as connection:
        bench = Bench(devices, options_of(target), Series(connection, target, args.fresh))
        if existing and graphs:
            predictor = existing
        elif graphs and bench.series.counts(KERNEL) and not bench.series.interrupted():
            predictor = fit(bench.series)
        else:
            predictor = keep_extensions(sweep(bench, args.budget, args.precision), existing)
        if graphs:
            save(predictor, path)
            predictor = sweep_for(bench, predictor, graphs, args.budget if existing else None)
    predictor = replace(predictor, source=str(path))
    return predictor, save(predictor, path)
