"""`lathost predict`"""

from __future__ import annotations

import argparse
from typing import Any

from host.commands import arguments
from host.terminal import format_ms, print_json, print_table, say
from predictor import LathostError, Predictor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--partial", action="store_true", help="leave out unmeasured operators, for a lower bound")
    arguments.add_model_options(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    predictor = Predictor.load(args.predictor)
    rows: list[dict[str, Any]] = []
    for model in args.models:
        try:
            found = predictor.predict(model, shapes=dict(args.shape), signature=args.signature, partial=args.partial)
        except LathostError as error:
            say(f"error: {error}")
            rows.append({"model": model, "error": str(error)})
            continue
        kernels = [{"name": k.node.name, "family": k.family, "latency_ms": k.latency_ms} for k in found.kernels]
        times = {"latency_ms": found.latency_ms, "low_ms": found.low_ms, "high_ms": found.high_ms}
        rows.append({"model": model, **times, "kernels": kernels, "unmeasured": found.unmeasured})
    if args.json:
        print_json(rows)
    else:
        table = [
            (r["model"], ("at least " if r["unmeasured"] else "") + format_ms(r["latency_ms"]))
            for r in rows
            if "error" not in r
        ]
        print_table(("model", "latency"), table, right=(1,))
    return int(any("error" in row for row in rows))
