"""`lathost history`"""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from pathlib import Path

from host.commands import arguments
from host.pages.markup import PAGE
from host.suites.commits import other_branches
from host.suites.dashboard import dashboard
from host.suites.keys import nearest
from host.suites.reports import VERSION, blame_json, details, print_details, record_json, timing_cells
from host.system.errors import UserError
from host.system.files import require_replaceable, write_output
from host.system.terminal import print_json, print_table, say
from host.workspace import open_database
from host.workspace.database import FILE_NAME
from host.workspace.history import BUSY, PASS, CommitRecord, History, Standing

_LISTED_RESULTS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="list this model's last results, by its suite's name")
    parser.add_argument("--html", type=Path, metavar="FILE.html", help="also write a dashboard")
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.workspace / FILE_NAME).is_file():
        raise UserError(f"there is no workspace in {args.workspace}", "Name it with --workspace, or run: lathost check")
    if args.html:
        require_replaceable(args.html, PAGE)
    with open_database(args.workspace, create=False) as connection:
        history = History(connection, args.workspace, partial(other_branches, Path()))
        standings = _chosen(history, args.model)
        count = _LISTED_RESULTS if args.model else 1
        listed = [list(itertools.islice(history.newest_first(each.cell), count)) for each in standings]
        if args.html:
            write_output(args.html, PAGE, dashboard(history, standings))
            say(f"wrote {args.html}")
    if args.json:
        print_json({"version": VERSION, "cells": list(map(_json, standings, listed))})
        return 0
    first = 0 if len({each.cell.suite for each in standings}) > 1 else 1  # a single suite needs no column
    header = ("suite", "model", "target", "commit", "status", "latency", "change", "verdict")[first:]
    rows = [[*each.cell[first:], *_cells(entry)] for each, some in zip(standings, listed) for entry in some]
    print_table(header, rows, right=(len(header) - 3, len(header) - 2))
    for cell, (_, record), first_bad, last_good in standings:
        print_details(cell.model, cell.target, details(record, first_bad, last_good))
    return 0


def _chosen(history: History, model: str | None) -> list[Standing]:
    standings = history.standings()
    if not standings:
        where = "on this branch" if history.hidden_checks else "in the workspace"
        raise UserError(f"no suite has been checked {where}", "Run: lathost check SUITE.toml")
    models = list(dict.fromkeys(each.cell.model for each in standings))
    if model is not None and model not in models:
        raise UserError(f"no suite has a model named {model}", nearest(model, models))
    return [each for each in standings if model in (None, each.cell.model)]


def _cells(entry: CommitRecord) -> list[str]:
    stage, passed = entry.record.failed_stage, BUSY if entry.record.verdict == BUSY else PASS
    return [str(entry.commit), f"{stage} failed" if stage else passed, *timing_cells(entry.record)]


def _json(standing: Standing, entries: list[CommitRecord]) -> dict[str, object]:
    def described(entry: CommitRecord) -> dict[str, object]:
        return {"commit": entry.commit.hash or None, "dirty": entry.commit.dirty, **record_json(entry.record)}

    blame = blame_json(standing.first_bad, standing.last_good)
    return {**standing.cell._asdict(), **described(entries[0]), **blame, "earlier": list(map(described, entries[1:]))}
