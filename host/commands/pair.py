"""`lathost pair`: prove a device's pairing code and remember it."""

from __future__ import annotations

import argparse

from host.devices.discovery import label
from host.devices.remote import pair
from host.system.terminal import printable, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", help="a name from `lathost devices`, or host:port")
    parser.add_argument("code", metavar="CODE", nargs="+", help="as the agent prints it; case and dashes do not matter")


def run(args: argparse.Namespace) -> int:
    card = pair(args.device, "".join(args.code))
    say(printable(f"Paired with {label(card.name, card.id)} ({card.board}). Next: lathost sweep {args.device}"))
    return 0
