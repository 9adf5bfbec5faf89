"""`lathost tune`"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path

from host.commands import arguments
from host.devices import open_device
from host.models.files import self_contained_bytes
from host.system.errors import UserError
from host.system.terminal import print_json, print_table, printable, say
from host.system.units import percentage, size_bytes
from host.tuning import results
from host.tuning.search import Budget
from host.tuning.space import LATENCY, SIZE
from host.tuning.tune import read_split, tune
from predictor import Predictor
from predictor.readers import models_at


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a float .tflite")
    parser.add_argument("--predictor", required=True, metavar="FILE")
    parser.add_argument("--data", required=True, type=Path, metavar="FILE.npz", help="inputs, and optionally `labels`")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--max-error",
        type=arguments.typed(percentage),
        default=0.01,
        metavar="PERCENT",
        help="output error or top-1 loss (default: 1%%)",
    )
    parser.add_argument(
        "--max-size", type=arguments.typed(size_bytes), default=float("inf"), metavar="500KB", help="of the file"
    )
    parser.add_argument("--minimise", "--minimize", choices=(LATENCY, SIZE), default=LATENCY, help="default: latency")
    parser.add_argument("--device", help="default: the one that the predictor was made on")
    arguments.add_settings(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    predictor = Predictor.load(args.predictor)
    arguments.require_settings(args, predictor.target)
    first, *others = models_at(args.model)
    if others:
        raise UserError(f"{args.model} holds {1 + len(others)} models", f"Name one, such as: {first}")
    args.model = Path(first)
    results.earlier_results(args.output, args.model)
    budget = Budget(args.max_error, args.max_size, args.minimise)
    with ExitStack() as stack:
        host = stack.enter_context(open_device(agent_args=arguments.allowances(args)))
        split = read_split(args.model, args.data, predictor, host)
        spec = args.device or predictor.target.device
        device = host if spec == "local" else stack.enter_context(open_device(spec))
        tuned = tune(bytes(self_contained_bytes(args.model)), split, predictor, budget, host, device)
    written = results.write_results(tuned, args.model, predictor.target, args.output)
    if args.json:
        print_json(results.as_json(tuned, args.model, predictor.target))
    else:
        print_table(results.header(tuned), results.rows(tuned, args.model), results.RIGHT)
        print(
            f"\nOn {printable(str(predictor.target))}. {results.method(tuned)}\n{results.conclusion(tuned, args.model)}"
        )
    for cause, count in tuned.obstacles.most_common(5):
        say(printable(f"left out {count} mix{'es' * (count > 1)}: {cause}"))
    say(f"wrote {args.output / results.PAGE_NAME}" if written else f"{args.output} keeps the earlier tuning's models")
    return int(not tuned.variants and len(tuned.original.model) > budget.max_bytes)
