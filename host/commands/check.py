"""`lathost check`"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from host.commands import arguments
from host.devices import open_device
from host.suites import reports
from host.suites.commits import current_commit, other_branches, suite_name
from host.suites.runner import run_suite
from host.suites.starter import record_expected, write_starter
from host.suites.suite import Suite, read_suite
from host.system.errors import UserError
from host.system.files import require_replaceable, write_output
from host.system.terminal import print_json, print_table, say
from host.workspace import open_database
from host.workspace.history import History


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", type=Path, default=Path("suite.toml"), metavar="SUITE.toml")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--init", nargs="+", type=Path, metavar="MODEL", help="write a starter suite for local")
    instead.add_argument("--record", action="store_true", help="write the `expected` files from this machine's outputs")
    instead.add_argument("--accept", action="store_true", help="make this run's times the new baselines")
    parser.add_argument("--junit", type=Path, metavar="FILE.xml", help="also write JUnit XML")
    parser.add_argument("--markdown", type=Path, metavar="FILE.md", help="also write Markdown for a pull request")
    arguments.add_settings(parser)
    arguments.add_workspace(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.init:
        write_starter(args.suite, args.init)
        say(f"wrote {args.suite}; run it: lathost check {args.suite}")
    suite = read_suite(args.suite)
    if args.init or args.record:
        return _record(suite, replace=args.record)
    for path, kind in ((args.junit, reports.JUNIT), (args.markdown, reports.MARKDOWN)):
        if path:
            require_replaceable(path, kind)
    if args.junit and args.markdown and args.junit.resolve() == args.markdown.resolve():
        raise UserError(f"both reports are named {args.junit}", "Choose another name for one.")
    folder, name = args.suite.parent, suite_name(args.suite, args.workspace)
    commit = current_commit(folder)
    with open_database(args.workspace) as connection:
        history = History(connection, args.workspace, partial(other_branches, folder))
        opener = partial(open_device, agent_args=arguments.allowances(args))
        outcomes = run_suite(suite, name, history, commit, args.accept, opener)
    # The files come first, since whoever reads the table may stop reading.
    if args.junit:
        write_output(args.junit, reports.JUNIT, reports.as_junit(name, outcomes))
    if args.markdown:
        write_output(args.markdown, reports.MARKDOWN, reports.as_markdown(name, commit, outcomes))
    if args.json:
        print_json(reports.as_json(name, commit, outcomes))
    else:
        print_table(reports.HEADER, map(reports.table_row, outcomes), reports.RIGHT)
        for outcome in outcomes:
            reports.print_details(outcome.cell.model.name, outcome.cell.target.name, reports.outcome_details(outcome))
        print(f"\n{reports.headline(outcomes)} at {commit}")
    return int(not all(outcome.passed for outcome in outcomes))


def _record(suite: Suite, replace: bool) -> int:
    if not any(cell.model.expected for cell in suite.cells):
        raise UserError(f"no model in {suite.path} has an `expected` file", 'Add one, such as expected = "right.npz".')
    failed = False
    for outcome in record_expected(suite, replace):
        model = outcome.cell.model
        say(f"error: {model.name}: {outcome.record.message}" if outcome.failed else f"wrote {model.expected}")
        failed |= outcome.failed
    return int(failed)
