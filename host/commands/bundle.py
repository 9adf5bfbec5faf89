"""`lathost bundle`: write the agent as one file."""

from __future__ import annotations

import argparse
from pathlib import Path

from host.devices.bundle import BUNDLE, bundle
from host.system.files import write_output
from host.system.terminal import format_bytes, say


def configure(parser: argparse.ArgumentParser) -> None:
    default = Path("lathost-agent.pyz")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, default=default, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    content = bundle()
    write_output(args.output, BUNDLE, content, mode=0o777)
    say(f"Wrote {args.output} ({format_bytes(len(content))}). Copy it to the device, and there:")
    say(f"  python3 {args.output.name} --check")
    return 0
