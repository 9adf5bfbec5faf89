"""`lathost bench`"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from host.commands import arguments
from host.devices import Device, open_device
from host.measuring.bench import Measurement, measure
from host.measuring.layers import measure_kernels
from host.measuring.sustained import sustain
from host.measuring.targets import options_of, require_target, target_of
from host.models.arrays import read_arrays
from host.models.files import usual_runtime
from host.models.inputs import file_job, shapes_of
from host.pages import layers
from host.system.errors import UserError
from host.system.terminal import format_bytes, format_ms, print_json, print_table, printable, say, say_error
from host.system.units import duration_s
from predictor import Kernel, LathostError, Prediction, Predictor
from predictor.readers import models_at
from protocol import Job, RuntimeOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--device", help="a name, host:port or local (the default, or else the predictor's)")
    parser.add_argument("--layers", action="store_true", help="also cut out and time each kernel")
    parser.add_argument("--predictor", metavar="FILE", help="as --layers, fused by its rules and beside its times")
    arguments.add_input(parser)
    parser.add_argument(
        "--sustained", type=arguments.typed(duration_s), metavar="60s", help="then run it this long with no pause"
    )
    arguments.add_model_options(parser)
    arguments.add_runtime_options(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    arrays = read_arrays(args.input) if args.input else None
    rows: list[dict[str, Any]] = [{"model": model} for path in args.models for model in models_at(path)]
    predictor = Predictor.load(args.predictor) if args.predictor else None
    tables = []
    spec = args.device or (predictor.target.device if predictor else "local")
    with open_device(spec, agent_args=arguments.allowances(args)) as device:
        for row in rows:
            with _failing(row):
                named = args.runtime or (predictor and predictor.target.runtime)
                row["runtime"] = named or usual_runtime(Path(row["model"]))
        for runtime in dict.fromkeys(row["runtime"] for row in rows if "runtime" in row):
            options = _options(args, runtime, device, predictor)
            own_rows = [row for row in rows if row.get("runtime") == runtime]
            for row, job in _measured(args, device, options, own_rows, arrays):
                if args.sustained:
                    row["sustained"] = [asdict(point) for point in sustain(device, options, job, args.sustained)]
                if args.layers or predictor:
                    with _failing(row):
                        tables.append((row, _time_layers(args, device, options, predictor, row, job)))

    if args.json:
        print_json(rows)
    else:
        _print([row for row in rows if "latency_ms" in row])
        for row, found in tables:
            _print_kernels(row, found, predicted=predictor is not None)
    if tables and not predictor:
        say("Operators that the runtime fuses were timed apart. For its real kernels, add --predictor FILE.")
    if any(found.graph.form == "lowered" for _, found in tables):
        say("Alone, a kernel also pays for changing its images' layout, so the remainder may be far below zero.")
    errors = [row["error"] for row in rows if "error" in row]
    for message in errors:
        say_error(message)
    return int(bool(errors))


@contextmanager
def _failing(row: dict[str, Any]) -> Iterator[None]:
    """A fault in the block is that one model's."""
    try:
        yield
    except (UserError, LathostError) as error:
        row["error"] = str(error)


def _measured(
    args: argparse.Namespace,
    device: Device,
    options: RuntimeOptions,
    rows: list[dict[str, Any]],
    arrays: Mapping[str, np.ndarray] | None,
) -> Iterator[tuple[dict[str, Any], Job]]:
    """Fills in the rows, and yields those that have a measurement, each with its job."""
    sent = []
    for row in rows:
        with _failing(row):
            sent.append((row, file_job(device, options, Path(row["model"]), dict(args.shape), args.signature, arrays)))
    for (row, job), outcome in zip(sent, measure(device, options, [job for _, job in sent])):
        if not isinstance(outcome, Measurement):
            row["error"] = f"{row['model']}: {outcome}"
            continue
        row.update(asdict(outcome))
        if outcome.fallback_ops and "delegate" in options.settings:
            say(f"warning: the delegate left {outcome.fallback_ops} of {row['model']}'s operators to the CPU")
        yield row, job


def _time_layers(
    args: argparse.Namespace,
    device: Device,
    options: RuntimeOptions,
    predictor: Predictor | None,
    row: dict[str, Any],
    job: Job,
) -> Prediction:
    # With no predictor, nothing is known to be fused, and every operator is a kernel.
    splitter = predictor or Predictor(target_of(device, options), {})
    shapes = shapes_of(job) if args.input else dict(args.shape)
    found = splitter.predict(row["model"], shapes=shapes, signature=args.signature, partial=True)
    times = measure_kernels(device, options, [kernel.node.op for kernel in found.kernels])
    row["kernels"] = [_kernel(kernel, ms) for kernel, ms in zip(found.kernels, times)]
    row["remainder_ms"] = row["latency_ms"] - sum(filter(None, times))
    return found


def _options(args: argparse.Namespace, runtime: str, device: Device, predictor: Predictor | None) -> RuntimeOptions:
    if predictor is None:
        device.runtime(runtime)
        return device.resolve(arguments.runtime_options(args, RuntimeOptions(runtime)))
    own = options_of(predictor.target)
    if arguments.runtime_options(args, own) != own:
        raise UserError(f"{predictor.source} describes {predictor.target}", "Leave out the runtime's options.")
    return require_target(device, predictor.target, predictor.source)


def _kernel(kernel: Kernel, measured_ms: float | None) -> dict[str, Any]:
    return {**layers.kernel_json(kernel), "latency_ms": measured_ms, "predicted_ms": kernel.latency_ms}


def _print_kernels(row: dict[str, Any], prediction: Prediction, predicted: bool) -> None:
    def times(predicted_ms: float | None, measured_ms: float | None) -> list[str]:
        shown = (predicted_ms, measured_ms) if predicted else (measured_ms,)
        cells = ["-" if ms is None else format_ms(ms) for ms in shown]
        return [*cells, "" if measured_ms is None else f"{measured_ms / row['latency_ms']:.1%}"]

    lines = [
        [*layers.kernel_cells(index, kernel), *times(kernel.latency_ms, timed["latency_ms"])]
        for index, (kernel, timed) in enumerate(zip(prediction.kernels, row["kernels"]))
    ]
    total_ms = None if prediction.unmeasured else prediction.latency_ms
    lines.append(["", "unexplained remainder", "", "", "", *times(None, row["remainder_ms"])])
    lines.append(["", "whole model", "", "", "", *times(total_ms, row["latency_ms"])])
    print(f"\n{printable(row['model'])}, each kernel alone:")
    columns = ("predicted", "measured", "share") if predicted else ("measured", "share")
    print_table((*layers.KERNEL_HEADER, *columns), lines, (0, 5, 6, 7))


def _print(rows: list[dict[str, Any]]) -> None:
    if rows:
        header = ("model", "runtime", "latency", "median", "p90", "runs", "load", "first run", "peak memory")
        print_table(header, map(_cells, rows), right=range(2, 9))
    for row in rows:
        if "sustained" in row:
            print(f"\n{row['model']}, with no pause:")
            print_table(
                ("after", "median", "temperature", "clock", "throttled"), map(_point, row["sustained"]), range(4)
            )


def _cells(row: dict[str, Any]) -> list[object]:
    times = [format_ms(row[f"{name}_ms"]) for name in ("latency", "median", "p90", "load", "first_run")]
    memory = "" if row["peak_memory_bytes"] is None else format_bytes(row["peak_memory_bytes"])
    return [row["model"], row["runtime"], *times[:3], row["runs"], *times[3:], memory]


def _point(point: dict[str, Any]) -> list[str]:
    return [
        f"{point['at_s']:.1f} s",
        format_ms(point["median_ms"]),
        "unknown" if point["temperature_c"] is None else f"{point['temperature_c']:.0f} C",
        "unknown" if point["frequency_khz"] is None else f"{point['frequency_khz'] / 1000:.0f} MHz",
        {None: "unknown", True: "yes", False: "no"}[point["throttled"]],
    ]
