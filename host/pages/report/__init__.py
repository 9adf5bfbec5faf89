"""A predictor's report: what it describes, how good it is, and where some models' time goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from host.fitting.regions import Sample
from host.pages.markup import note, page, tag
from host.pages.report.evidence import accuracy, conditions
from host.pages.report.matrices import coverage, fusions
from host.pages.report.models import model_section
from host.pages.report.staircases import staircases
from predictor import Prediction, Predictor


def report(
    predictor: Predictor,
    models: Sequence[tuple[str, Prediction | str]],
    samples: Mapping[str, Sequence[Sample]],
    on_chip_bytes: int | None = None,
) -> str:
    """Each model comes with its prediction or the reason why it has none. `samples` are by family."""
    parts = {
        "target": conditions(predictor),
        "accuracy": accuracy(predictor),
        "models": [model_section(predictor, name, outcome, on_chip_bytes) for name, outcome in models],
        "staircases": staircases(predictor, samples),
        "fusions": fusions(predictor),
        "coverage": coverage(predictor),
    }
    return page(
        f"Latency on {predictor.target.device or 'an unnamed device'}",
        note("Times are for one undisturbed run of a warmed-up model."),
        tag("nav", (tag("a", name.capitalize(), href=f"#{name}") for name, part in parts.items() if part)),
        (tag("div", part, id=name) for name, part in parts.items() if part),
    )
