"""Lists the benchmarks, or runs one and prints its tables. It exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from host.system.errors import UserError
from scripts.benchmarks import BENCHMARKS, load

COMMAND = "python -m scripts.benchmarks"


def listing() -> str:
    width = max(map(len, BENCHMARKS))
    lines = [f"  {name:{width}}  {summary}" for name, summary in BENCHMARKS.items()]
    usage = f"usage: {COMMAND} NAME [PART ...] [--write] [options]"
    return "\n".join([usage, "", *lines, "", f"`{COMMAND} NAME --help` gives a benchmark's parts and options."])


def parse(name: str, benchmark: ModuleType, argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"{COMMAND} {name}", description=benchmark.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = ", ".join(benchmark.PARTS)
    default = list(getattr(benchmark, "DEFAULT_PARTS", benchmark.PARTS))
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {known} (default: {', '.join(default)})")
    if hasattr(benchmark, "configure"):
        benchmark.configure(parser)
    parser.add_argument("--write", action="store_true", help="also replace its tables in docs/benchmarks.md")
    parser.add_argument("--processor", metavar="NAME", help="for --write (default: the name that the system gives)")
    args = parser.parse_intermixed_args(argv)
    if unknown := [part for part in args.parts if part not in benchmark.PARTS]:
        parser.error(f"{name} has no part {unknown[0]!r}: choose from {known}")
    args.parts = args.parts or default
    return args


def run(name: str, argv: Sequence[str]) -> int:
    # These are imported here, so that the listing needs nothing but Python.
    from host.system.terminal import say, say_error
    from predictor import LathostError
    from scripts.benchmarks.common import tables

    benchmark = load(name)
    args = parse(name, benchmark, argv)
    misses = []
    try:
        with tempfile.TemporaryDirectory() as scratch:
            args.scratch = Path(scratch)
            given = benchmark.set_up(args) if hasattr(benchmark, "set_up") else args
            for part in args.parts:
                if table := benchmark.PARTS[part](given):
                    table.show(f"{name}/{part}")
                    misses += table.misses
                    if args.write:
                        tables.write(f"{name}/{part}", table, args.processor)
    except (UserError, LathostError) as error:
        say_error(str(error))
        return 1
    for target in misses:
        say(f"Missed the target: {target}.")
    return int(bool(misses))


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(listing())
        return 0
    if argv[0] not in BENCHMARKS:
        print(f"error: there is no benchmark {argv[0]!r}\n\n{listing()}", file=sys.stderr)
        return 2
    return run(argv[0], argv[1:])


if __name__ == "__main__":
    # As for `lathost` itself, the spinning of numpy's threads would disturb a measurement on this machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(main(sys.argv[1:]))
