"""Saves a predictor and says how good it is, for the commands that make one."""

from __future__ import annotations

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from host.scoring.latency import Score
from host.system.errors import UserError
from host.system.files import FileKind, require_replaceable, write_output
from host.system.terminal import format_bytes, print_json, printable
from predictor import Predictor, PredictorFileError, Target
from predictor.errors import NewerFormatError
from predictor.storage import FORMAT

DEFAULT_OUTPUT = Path("predictor.json")
PREDICTOR = FileKind("a predictor", rb'(\xef\xbb\xbf)?\s*{.*"format"\s*:\s*"%s"' % FORMAT.encode())


def existing_predictor(path: Path) -> Predictor | None:
    """None for a missing or damaged file, which may be replaced."""
    try:
        return Predictor.load(path)
    except NewerFormatError:
        raise
    except PredictorFileError:
        return None


def predictor_to_replace(path: Path, target: Target) -> Predictor | None:
    """What is at the path, which must be nothing or a predictor of the same target."""
    require_replaceable(path, PREDICTOR)
    existing = existing_predictor(path)
    if existing and existing.target != target:
        raise UserError(f"{path} describes another target, {existing.target}", "Choose another file with -o.")
    return existing


def save_and_print(predictor: Predictor, path: Path, as_json: bool) -> None:
    summary = save(predictor, path)
    if as_json:
        print_json(summary)
    else:
        print_summary(predictor, summary)


def save(predictor: Predictor, path: Path) -> dict[str, Any]:
    text = predictor.to_json()
    write_output(path, PREDICTOR, text)
    held_out = {
        kind: {field.name: predictor.evidence[kind][field.name] for field in fields(Score)}
        for kind in ("kernels", "networks")
        if predictor.evidence.get(kind, {}).get("count")
    }
    return {
        "predictor": str(path),
        "bytes": len(text),
        "target": asdict(predictor.target),
        "families": len(predictor.kernels),
        "samples": sum(model.samples for model in predictor.kernels.values()),
        "held_out": held_out,
    }


def print_summary(predictor: Predictor, summary: dict[str, Any]) -> None:
    print(printable(f"Wrote {summary['predictor']} ({format_bytes(summary['bytes'])}) for {predictor.target}"))
    print(f"  {summary['families']} kernel families from {summary['samples']:,} samples")
    for kind, figures in summary["held_out"].items():
        print(f"  unseen {kind}: {Score(**figures)}")
