"""`lathost bench`"""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from host.arrays import load_arrays
from host.commands import arguments
from host.devices import open_device
from host.errors import UserError
from host.measuring.bench import Measurement, file_job, measure
from host.measuring.sustained import sustain
from host.terminal import format_ms, print_json, print_table, say
from predictor import LathostError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--device", default="local", help="a name, host:port or local (the default)")
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="real inputs, by name")
    parser.add_argument(
        "--sustained", type=arguments.duration_s, metavar="60s", help="then run it this long with no pause"
    )
    arguments.add_model_options(parser)
    arguments.add_runtime_options(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    arrays = load_arrays(args.input) if args.input else None
    rows: list[dict[str, Any]] = [{"model": str(path)} for path in args.models]
    with open_device(args.device) as device:
        options = device.resolve(arguments.runtime_options(args))
        model_format, sent = device.runtime(options.runtime).format, []
        for row, path in zip(rows, args.models):
            try:
                sent.append((row, file_job(path, model_format, dict(args.shape), args.signature, arrays)))
            except (UserError, LathostError) as error:
                row["error"] = str(error)
        for (row, job), outcome in zip(sent, measure(device, options, [job for _, job in sent])):
            if not isinstance(outcome, Measurement):
                row["error"] = f"{row['model']} does not run on {device.spec}: {outcome}"
                continue
            row.update(asdict(outcome))
            if args.sustained:
                row["sustained"] = [asdict(point) for point in sustain(device, options, job, args.sustained)]
    if args.json:
        print_json(rows)
    else:
        _print([row for row in rows if "error" not in row])
    errors = [row["error"] for row in rows if "error" in row]
    for message in errors:
        say(f"error: {message}")
    return int(bool(errors))


def _print(rows: list[dict[str, Any]]) -> None:
    if rows:
        header = ("model", "latency", "median", "p90", "runs", "load", "first run", "peak memory")
        print_table(header, map(_cells, rows), right=range(1, 8))
    for row in rows:
        if "sustained" in row:
            print(f"\n{row['model']}, with no pause:")
            print_table(
                ("after", "median", "temperature", "clock", "throttled"), map(_point, row["sustained"]), range(4)
            )


def _cells(row: dict[str, Any]) -> list[object]:
    times = [format_ms(row[f"{name}_ms"]) for name in ("latency", "median", "p90", "load", "first_run")]
    memory = "" if row["peak_memory_bytes"] is None else f"{row['peak_memory_bytes'] / 1e6:.1f} MB"
    return [row["model"], *times[:3], row["runs"], *times[3:], memory]


def _point(point: dict[str, Any]) -> list[str]:
    return [
        f"{point['at_s']:.1f} s",
        format_ms(point["median_ms"]),
        "unknown" if point["temperature_c"] is None else f"{point['temperature_c']:.0f} C",
        "unknown" if point["frequency_khz"] is None else f"{point['frequency_khz'] / 1000:.0f} MHz",
        {None: "unknown", True: "yes", False: "no"}[point["throttled"]],
    ]
