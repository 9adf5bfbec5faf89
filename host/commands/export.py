"""`lathost export`"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from host.commands import arguments
from host.system.files import require_replaceable, write_output
from host.system.terminal import say
from host.workspace import Series, find_series, open_database
from host.workspace.export import EXPORT, export_csv
from host.workspace.samples import stored_targets


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="NAME", help="only this one of the workspace's targets")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    arguments.add_workspace(parser)


def run(args: argparse.Namespace) -> int:
    if args.output:
        require_replaceable(args.output, EXPORT)
    with open_database(args.workspace, create=False) as connection:
        every = [] if args.target else [Series(connection, target) for target in stored_targets(connection).values()]
        text = export_csv(every or [find_series(connection, args.target)])
    if args.output:
        write_output(args.output, EXPORT, text.encode("utf-8-sig"))  # without the mark, Excel guesses the encoding
        say(f"Wrote {args.output}")
    else:
        sys.stdout.buffer.write(text.encode())
    return 0
