"""The published models and timings in the folder that LATHOST_CORPUS names."""

from __future__ import annotations

import csv
import os
from pathlib import Path

from host.system.errors import UserError

# The ONNX models that leave a dimension open, with the shapes at which they are used.
ONNX_SHAPES = {
    "ppocr_cls_mobilenet_v3_f32": {"x": (1, 3, 48, 192)},
    "yunet_s_dynamic_shape_f32": {"input": (1, 3, 320, 320)},
    "silero_vad_f32": {"input": (1, 576), "state": (2, 1, 128)},
}


def is_given() -> bool:
    return bool(os.environ.get("LATHOST_CORPUS"))


def path(*names: str) -> Path:
    next_step = "Set LATHOST_CORPUS to the folder that holds models/ and data/."
    if not is_given():
        raise UserError("this benchmark needs published models or timings", next_step)
    found = Path(os.environ["LATHOST_CORPUS"], *names).resolve()
    if not found.exists():
        raise UserError(f"{found} does not exist", next_step)
    return found


def models(group: str, model_format: str = "tflite") -> list[Path]:
    return sorted(path("models", group).glob(f"*.{model_format}"))


def everyday() -> list[tuple[str, Path]]:
    """By name, as `validate` takes them."""
    return [(file.stem, file) for file in models("everyday")]


def csv_rows(*names: str) -> list[dict[str, str]]:
    with path("data", *names).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
