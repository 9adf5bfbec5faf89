"""`lathost devices`: list the live agents."""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import asdict

from host.devices import pairings
from host.devices.discovery import discover, label
from host.system.terminal import print_json, print_table, say
from protocol.limits import DEFAULT_PORT


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    known = pairings.load()
    live = discover(pairing.address for pairing in known.values())
    # `local` always means this machine, so a board of that name needs its label too.
    namesakes = Counter(["local", *(sighting.card.name.casefold() for sighting in live)])
    rows = []
    for sighting in live:
        card = sighting.card
        name = card.name if namesakes[card.name.casefold()] == 1 else label(card.name, card.id)
        rows.append({**asdict(card), "name": name, "address": str(sighting.address), "paired": card.id in known})
    if args.json:
        print_json(rows)
    elif rows:
        print_table(
            ("name", "address", "board", "cores", "runtimes", "temperature", "busy", "paired"),
            [
                (
                    *(row[key] for key in ("name", "address", "board", "cores")),
                    ", ".join(row["runtimes"]) or "none",
                    "-" if row["temperature_c"] is None else f"{row['temperature_c']:.0f} C",
                    *("yes" if row[key] else "no" for key in ("busy", "paired")),
                )
                for row in rows
            ],
            right=(3, 5),
        )
    else:
        say("No agent answered. Start one on the device: python -m device_agent")
        say(f"If this network blocks mDNS, pair by address: lathost pair HOST:{DEFAULT_PORT} CODE")
    return 0
