"""The options that several benchmarks take."""

from __future__ import annotations

import argparse
from pathlib import Path

from host.commands.arguments import typed
from host.system.units import duration_s


def absolute(text: str) -> Path:
    """Benchmarks start commands in other folders, so a relative path would not do."""
    return Path(text).resolve()


def add_predictor(parser: argparse.ArgumentParser, required: bool = True, several: bool = False) -> None:
    action = "append" if several else "store"
    text = "from one sweep of this machine" + ("; give it once for each runtime" if several else "")
    parser.add_argument("--predictor", type=absolute, required=required, action=action, metavar="FILE", help=text)


def add_workspace(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument("--workspace", type=absolute, required=required, metavar="DIR", help="that holds that sweep")


def add_fresh(parser: argparse.ArgumentParser) -> None:
    text = "of models that nobody has studied; those in the predictor's format are scored as a set of their own"
    parser.add_argument("--fresh", type=absolute, metavar="FOLDER", help=text)


def add_budget(parser: argparse.ArgumentParser, default: str) -> None:
    """`default` is for the help alone. Without the option, `args.budget` is None."""
    parser.add_argument("--budget", type=typed(duration_s), help=f"of each sweep (default: {default})")


def add_agent_python(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--agent-python", metavar="PYTHON", help=purpose)


def add_keep(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--keep", type=absolute, metavar="DIR", help=f"keep {what} here")


def kept_folder(args: argparse.Namespace, name: str = "") -> Path:
    """A folder that outlives the run only if --keep was given."""
    folder = (args.keep or args.scratch) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
