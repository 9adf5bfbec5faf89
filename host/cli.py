"""Parses the command line, runs one command and turns its failures into short messages."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from host import __version__
from host.system.errors import UserError
from host.system.terminal import discard, say

# Only the chosen command's module is imported, which keeps `--help` and `predict` quick to start.
COMMANDS = {
    "sweep": "measure a device and write its predictor",
    "predict": "predict models' latency from a predictor",
    "bench": "measure models on a device",
    "validate": "show predicted beside measured latency",
    "devices": "list the agents on this network",
    "pair": "pair with an agent, once",
    "bundle": "write the agent as one file",
    "fusions": "show which operators a predictor's runtime fuses",
    "fit": "fit a predictor from the workspace or from a CSV",
    "adapt": "carry a predictor over to a similar device",
    "export": "write the workspace's measurements as CSV",
    "report": "write a predictor's report as one HTML file",
    "check": "run a suite of models on devices",
    "history": "show suite results by commit",
    "tune": "find the fastest mix of precisions within an error budget",
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="lathost", description="Predict neural network latency on small devices.")
    parser.add_argument("--version", action="version", version=f"lathost {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            _module(name).configure(command)
            # Only a parser without subcommands lets options stand between its positional arguments.
            return command.parse_intermixed_args(argv[1:], argparse.Namespace(command=name))
    return parser.parse_args(argv)


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"host.commands.{command}")


def run(argv: Sequence[str]) -> int:
    return execute(parse(argv))


def execute(args: argparse.Namespace) -> int:
    from predictor import LathostError

    try:
        code = int(_module(args.command).run(args))
        sys.stdout.flush()
        return code
    except (UserError, LathostError) as error:
        return _fail(str(error))
    except BrokenPipeError:
        discard(sys.stdout)
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        say("interrupted")
        return 130


def _fail(message: str) -> int:
    say(f"error: {message}")
    return 1
