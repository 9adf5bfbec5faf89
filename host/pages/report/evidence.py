"""The target, its conditions and the held-out results. A file's evidence may hold anything, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from host.pages.charts import Axis, Point, Series, chart
from host.pages.markup import Html, facts, figures, grid, note, section
from host.system.terminal import format_bytes, format_duration, format_ms
from predictor import Predictor

_MOST_PAIRS = 2000  # more only hide one another


def _shown(value: float | None, form: Callable[[Any], str]) -> str | None:
    return None if value is None else form(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(each) in (int, float) for each in value)


def _words(value: Any) -> str | None:
    return value[:200] if isinstance(value, str) else None


def conditions(predictor: Predictor) -> Html:
    target, known, amount = predictor.target, predictor.noted, predictor.noted_amount
    temperatures = known("temperature_c")
    described = {
        "Board": target.board,
        "Processor": ", ".join(filter(None, (target.cpu, target.arch))),
        "Top frequency": _shown(target.max_frequency_khz, lambda khz: f"{khz / 1000:.0f} MHz"),
        "Power mode": target.power_mode,
        "Governor": _words(known("governor")),
        "Memory": _shown(amount("memory_bytes"), format_bytes),
        "Runtime": f"{target.package or target.runtime} {target.runtime_version}",
        "Settings": ", ".join(f"{name}={value}" for name, value in target.settings.items()),
        "Threads": target.threads,
        "Cores": ", ".join(map(str, target.cores)),
        "Last swept": (_words(known("swept_at")) or "").replace("T", " ").replace("+00:00", " UTC"),
        "Swept for": _shown(amount("swept_s"), format_duration),
        "Adapted from": _words(known("adapted_from")),
        "Temperature": "{:.0f} to {:.0f} °C".format(*temperatures) if _is_pair(temperatures) else None,
        "Batches throttled": _shown(amount("throttled_share"), "{:.0%}".format),
        "Batches in a slow phase": _shown(amount("slow_share"), "{:.0%}".format),
        "When hot": _shown(predictor.hot_slowdown, "{:.2f} times as long".format),
        "Cost of one call": format_ms(predictor.context.invoke_ms),
    }
    return section("Target", facts(described.items()))


def accuracy(predictor: Predictor) -> Html:
    networks = partial(predictor.noted_amount, "networks")
    headline = {
        "Unseen networks within 10%": _shown(networks("hits"), "{:.0%}".format),
        "Their mean error": _shown(networks("mean_error"), "{:.1%}".format),
    }
    counts = {
        "Kernel families": f"{len(predictor.kernels):,}",
        "Samples": f"{sum(model.samples for model in predictor.kernels.values()):,}",
    }
    shown = {**(headline if networks("count") else {}), **counts}
    plots = [plot for kind in ("networks", "kernels") if (plot := _agreement(kind, predictor))]
    lead = "These were held out of the fit." if plots else "The file holds no held-out results."
    return section(
        "Predicted against measured",
        figures((label, value) for label, value in shown.items() if value),
        note(f"{lead} To check your own models, run lathost validate."),
        grid(plots),
    )


def _agreement(kind: str, predictor: Predictor) -> Html | None:
    listed, amount = predictor.noted(kind, "pairs_ms"), partial(predictor.noted_amount, kind)
    pairs = [p for p in listed[:_MOST_PAIRS] if _is_pair(p) and min(p) > 1e-9] if isinstance(listed, list) else []
    if not pairs:
        return None
    points = [Point(a, b, f"measured {format_ms(a)}, predicted {format_ms(b)} ({b / a - 1:+.0%})") for a, b in pairs]
    ends = min(map(min, pairs)), max(map(max, pairs))
    series = [
        Series("equal", [Point(end, end) for end in ends], "dashed", "muted"),
        Series("within 10%", [p for p in points if abs(p.y / p.x - 1) <= 0.1], colour="c0"),
        Series("further off", [p for p in points if abs(p.y / p.x - 1) > 0.1], colour="c1"),
    ]
    scores = (
        _shown(amount("count"), f"{{:,}} {kind}".format),
        _shown(amount("hits"), "{:.0%} within 10% or 3 µs".format),
        _shown(amount("mean_error"), "mean error {:.1%}".format),
        f"{len(pairs):,} shown",
    )
    axes = Axis("measured (ms)", log=True), Axis("predicted (ms)", log=True)
    return chart(f"Unseen {kind}", series, *axes, ", ".join(filter(None, scores)))
