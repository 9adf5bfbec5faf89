"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from host.system.errors import UserError
from host.system.units import core_list, named_shape, size_bytes
from predictor import Target
from predictor.precision import PRECISIONS

if TYPE_CHECKING:
    from protocol.jobs import RuntimeOptions


T = TypeVar("T")


def typed(read: Callable[[str], T]) -> Callable[[str], T]:
    """An option's type, from a function that says in a ValueError what the text must be."""

    def checked(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not {error}") from error

    return checked


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise ValueError("KEY=VALUE, such as xnnpack=off")
    return key.strip(), value.strip()


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_workspace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workspace", type=Path, default=Path("lathost-workspace"), metavar="DIR", help="default: ./lathost-workspace"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Sets `args.shape`, which `dict` turns into shapes by name, and `args.signature`."""
    parser.add_argument(
        "--shape",
        type=typed(named_shape),
        action="append",
        default=[],
        metavar="NAME=1x224x224x3",
        help="an input's shape, or the size of a named dimension, such as sequence_length=128",
    )
    parser.add_argument("--signature", metavar="NAME", help="the entry point (default: the model's first)")


def add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="real inputs, by name")


def add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, help="as if a float model were converted")
    parser.add_argument(
        "--on-chip",
        type=typed(size_bytes),
        metavar="512K",
        help="show which activations would fit in this much fast memory",
    )
    add_model_options(parser)


def add_runtime_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", metavar="NAME", help="default: tflite, or the one for the model's format")
    parser.add_argument("--threads", type=int, metavar="N", help="default: 1")
    parser.add_argument("--cores", type=typed(core_list), metavar="2,3", help="default: the fastest")
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    common: dict[str, Any] = {"dest": "settings", "action": "append", "default": []}
    parser.add_argument(
        "--option", type=typed(_setting), metavar="KEY=VALUE", help="such as xnnpack=off, or a delegate's own", **common
    )
    parser.add_argument(
        "--delegate", type=lambda path: ("delegate", path), metavar="PATH", help="a TFLite delegate library", **common
    )


def runtime_options(args: argparse.Namespace, default: RuntimeOptions | None = None) -> RuntimeOptions:
    from protocol.jobs import RuntimeOptions  # here, since the protocol would be a tenth of `predict`'s time

    default = default or RuntimeOptions()
    threads = default.threads if args.threads is None else args.threads
    cores = args.cores or (default.cores if threads == default.threads else ())
    runtime = args.runtime or default.runtime
    settings = {**(default.settings if runtime == default.runtime else {}), **dict(args.settings)}
    # One spelling for each state, or the same target would go by two names.
    xnnpack = settings.pop("xnnpack", "on").lower()
    if xnnpack in ("off", "false", "no", "0"):
        settings["xnnpack"] = "off"
    elif xnnpack not in ("on", "true", "yes", "1"):
        raise UserError(f"xnnpack cannot be {xnnpack!r}", "Give --option xnnpack=on or --option xnnpack=off.")
    return RuntimeOptions(runtime, threads, cores, dict(sorted(settings.items())))


def allowances(args: argparse.Namespace) -> list[str]:
    """The local agent's arguments. Its owner is the user, so it allows what they typed and never what a file says."""
    return [
        f"--allow-delegate={value}" if key == "delegate" else f"--allow-option={key}={value}"
        for key, value in args.settings
    ]


def require_settings(args: argparse.Namespace, target: Target) -> None:
    """For a command that takes its settings from a predictor, where typing them only allows them."""
    for key, value in args.settings:
        if target.settings.get(key) != value:
            raise UserError(f"the predictor describes {target}, without {key}={value}", "Leave that out.")
