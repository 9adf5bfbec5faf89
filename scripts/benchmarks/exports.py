"""Scores default sweeps, with no `--for`, on what PyTorch's exporters and the runtimes' quantisers write today.

models     the corpus's current exports, and the models in each subfolder of --fresh
precision  `predict --precision` on a float model, against the measured time of what the quantiser made of it
sequences  all-MiniLM-L6-v2 as Xenova exported it, at three lengths; --minilm names the folder with its two files

helpers/other_exports.py and helpers/quantize.py make such models. OpenVINO is scored on the float ones only.
"""

from __future__ import annotations

import argparse
import lzma
import re
from pathlib import Path

from host.system.terminal import format_ms, say
from predictor import Predictor
from predictor.precision import PRECISIONS
from scripts.benchmarks.common import corpus, options
from scripts.benchmarks.common.scores import COLUMNS, error_cell, figures_of, list_misses, row_of
from scripts.benchmarks.common.tables import Table
from scripts.benchmarks.helpers.study import Model, Study

TITLES = {"tflite": "LiteRT", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
# The least share of hits, and the largest mean error.
TARGETS = {"tflite": (17 / 18, 0.04), "onnxruntime": (16 / 18, 0.05), "openvino": (0.8, 1.0)}
TODAY, LENGTHS = "Today", (32, 128, 512)
_QUANTISED = re.compile(r"[._](u?int\d+|dynamic)[\w-]*$")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_predictor(parser, several=True)
    options.add_keep(parser, "the unpacked models and the measurements")
    parser.add_argument("--fresh", type=options.absolute, metavar="FOLDER", help="whose subfolders are sets of models")
    parser.add_argument(
        "--minilm", type=options.absolute, metavar="FOLDER", help="of model.onnx and model_quantized.onnx"
    )


def _unpacked(args: argparse.Namespace) -> Path:
    folder = options.kept_folder(args, TODAY)
    for packed in corpus.models("today", "xz"):
        if not (folder / packed.stem).exists():
            (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


def _study(args: argparse.Namespace, predictor: Predictor) -> Study:
    runtime, ending = predictor.target.runtime, predictor.target.model_format
    folders = [*(sorted(args.fresh.iterdir()) if args.fresh else ()), _unpacked(args)]
    members = [Model(folder.name, path.stem, path) for folder in folders for path in sorted(folder.glob(f"*.{ending}"))]
    if runtime == "openvino":
        members = [model for model in members if not _QUANTISED.search(model.name)]
    return Study(predictor, members, options.kept_folder(args, runtime))


def set_up(args: argparse.Namespace) -> argparse.Namespace:
    """Adds `args.studies`, by runtime."""
    predictors = map(Predictor.load, args.predictor)
    args.studies = {predictor.target.runtime: _study(args, predictor) for predictor in predictors}
    args.targets = [study.predictor.target for study in args.studies.values()]
    return args


def models(args: argparse.Namespace) -> Table:
    table = Table(("Runtime", "Models", *COLUMNS), 2, args.targets)
    for runtime, study in args.studies.items():
        details, (least_hits, most_error) = Table(("Model", "Measured", "Error")), TARGETS[runtime]
        for group in dict.fromkeys(model.group for model in study.models):
            rows = [row for row in study.rows(study.of(group)) if row.measured_ms]
            for row in rows:
                details.add(row.model, format_ms(row.measured_ms), error_cell(row))
            found, what = figures_of(rows), f"{group} on {TITLES[runtime]}"
            table.add(TITLES[runtime], f"{group} ({len(rows)})", *found.cells())
            table.require(found.hits >= round(least_hits, 4), f"{least_hits:.0%} hits for {what}")
            table.require(found.mean_error <= most_error, f"a mean error of {most_error:.0%} for {what}")
        details.show(f"Each model on {TITLES[runtime]}")
    return table


def precision(args: argparse.Namespace) -> Table:
    table = Table(("Runtime", "Models", *COLUMNS), 1, args.targets)
    for runtime, study in args.studies.items():
        floats, rows = {model.name.removesuffix("_f32"): model for model in study.models}, []
        for model in study.models:
            form = _QUANTISED.search(model.name)
            original = form and form[0][1:] in PRECISIONS and floats.get(model.name[: form.start()])
            if original and model.key in study.measured[0]:
                found = study.predictor.predict(original.source, precision=form[1], partial=True)
                rows.append(row_of(model.key, study.measured[0][model.key], found))
        if rows:
            say(f"Misses on {TITLES[runtime]}: {list_misses(rows)}")
            table.add(TITLES[runtime], len(rows), *figures_of(rows).cells())
    return table


def sequences(args: argparse.Namespace) -> Table | None:
    if not args.minilm or "onnxruntime" not in args.studies:
        say("The part `sequences` is left out. It needs --minilm and a predictor of ONNX Runtime.")
        return None
    predictor = args.studies["onnxruntime"].predictor
    table = Table(("File", *(f"{length} tokens" for length in LENGTHS)), measured_on=[predictor.target])
    for path in (args.minilm / "model.onnx", args.minilm / "model_quantized.onnx"):
        members = [Model(path.name, str(length), path, {"sequence_length": (length,)}) for length in LENGTHS]
        rows = Study(predictor, members, options.kept_folder(args, "sequences")).rows(members)
        table.add(path.name, *(f"{error_cell(row)} of {format_ms(row.measured_ms)}" for row in rows))
        table.require(all(row.hit for row in rows), f"{path.name} is a hit at every length")
    return table


PARTS = {"models": models, "precision": precision, "sequences": sequences}
