"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from host.errors import UserError
from predictor import Target
from predictor.precision import PRECISIONS

if TYPE_CHECKING:
    from protocol.jobs import RuntimeOptions


def duration_s(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(s|sec|m|min|h|)\s*", text.lower())
    seconds = float(found[1]) * {"m": 60, "h": 3600}.get(found[2][:1], 1) if found else 0
    if not 1 <= seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time from 1s to 24h, such as 90s or 5m")
    return seconds


def core_list(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of cores, such as 2,3 or 4-7")
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return tuple(core for span in spans for core in range(min(span), max(span) + 1))


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"\d{1,9}([x,]\d{1,9})*", sizes.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as input=1x224x224x3")
    return name, tuple(map(int, re.split("[x,]", sizes.lower())))


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as xnnpack=off")
    return key.strip(), value.strip()


def _size_bytes(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 512K or 2M")
    return int(float(found[1]) * 1024 ** " kmg".index(found[2] or " "))


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_workspace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workspace", type=Path, default=Path("lathost-workspace"), metavar="DIR", help="default: ./lathost-workspace"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Sets `args.shape`, which `dict` turns into shapes by name, and `args.signature`."""
    parser.add_argument(
        "--shape", type=parse_shape, action="append", default=[], metavar="NAME=1x224x224x3", help="an input's shape"
    )
    parser.add_argument("--signature", metavar="NAME", help="the entry point (default: the model's first)")


def add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="real inputs, by name")


def add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, help="as if a float model were converted")
    parser.add_argument(
        "--on-chip", type=_size_bytes, metavar="512K", help="show which activations would fit in this much fast memory"
    )
    add_model_options(parser)


def add_runtime_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", metavar="NAME", help="default: tflite, or the one for the model's format")
    parser.add_argument("--threads", type=int, metavar="N", help="default: 1")
    parser.add_argument("--cores", type=core_list, metavar="2,3", help="default: the fastest")
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    common: dict[str, Any] = {"dest": "settings", "action": "append", "default": []}
    parser.add_argument(
        "--option", type=_setting, metavar="KEY=VALUE", help="such as xnnpack=off, or a delegate's own", **common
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
