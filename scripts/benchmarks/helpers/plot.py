"""Draws the accuracy benchmark's figure. It needs matplotlib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator, PercentFormatter

from host.system.terminal import format_duration

_STYLES = {"lathost": ("#0072b2", "o"), "nn-Meter": ("#d55e00", "^"), "FLOPs + bytes": ("#999999", "x")}
_EDGE = 0.8  # larger errors are drawn on the edge


def draw(
    path: Path,
    title: str,
    pairs: Mapping[str, Sequence[tuple[float, float]]],
    curves: Mapping[str, Mapping[float, float]],
    retest_error: float,
) -> None:
    """`pairs` holds each method's measured and predicted ms, and `curves` each set's mean error by sweep time."""
    plt.switch_backend("agg")
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(1, 1 + bool(curves), figsize=(10, 4), layout="constrained", squeeze=False)
    models, times = axes[0, 0], axes[0, -1]
    models.axhspan(-0.1, 0.1, color="#0072b2", alpha=0.1, linewidth=0, label="±10%")
    for name, found in reversed(list(pairs.items())):
        color, marker = _STYLES[name]
        errors = [min(max(predicted / measured - 1, -_EDGE), _EDGE) for measured, predicted in found]
        models.scatter([ms for ms, _ in found], errors, 18, color, marker, label=f"{name} ({len(found)} models)")
    models.set(xscale="log", xlabel="measured latency (ms)", ylabel=f"error, cut off at ±{_EDGE:.0%}")
    models.set(title="Each model", ylim=(-_EDGE - 0.05, _EDGE + 0.05))
    models.xaxis.set_major_formatter("{x:g}")
    models.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
    if curves:
        for (name, curve), color in zip(curves.items(), ("#0072b2", "#009e73", "#cc79a7", "#e69f00")):
            times.plot(list(curve), list(curve.values()), "o-", color=color, label=name)
        times.axhline(retest_error, color="#555555", linestyle=":", label="measuring twice")
        times.set(xscale="log", xlabel="time into the sweep", ylabel="mean error", title="lathost, by sweep time")
        times.set_ylim(bottom=0)
        seconds = list(next(iter(curves.values())))
        times.set_xticks(seconds, map(format_duration, seconds))
        times.xaxis.set_minor_locator(NullLocator())
        times.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
    for each in axes[0]:
        each.yaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
