"""One model's part of the report: its layers on a timeline, and its memory over the same time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from host.pages.charts import COLOURS, Axis, Point, Series, chart, legend
from host.pages.layers import KERNEL_HEADER, counted, interval_text, kernel_cells, short_name, spills, time_cells
from host.pages.markup import Html, figures, folded, note, section, table, tag
from host.system.terminal import format_bytes, format_ms
from predictor import Kernel, Memory, Prediction, Predictor
from predictor.graph import format_shape

# Kernels too short to see are drawn together, which keeps the page small for a model of any length.
_THINNEST = 1 / 1500
_MOST_ROWS = 1000


class _Span(NamedTuple):
    kernels: range
    start_ms: float
    ms: float


def model_section(predictor: Predictor, name: str, found: Prediction | str, on_chip_bytes: int | None) -> Html:
    if isinstance(found, str):
        return section(name, (tag("p", line, class_="bad") for line in found.split("\n")))
    memory, spans = found.memory(on_chip_bytes), _spans(found)
    headline = {
        "At least" if found.unmeasured else "Latency": format_ms(found.latency_ms),
        "90% interval": not found.unmeasured and interval_text(found.low_ms, found.high_ms),
        "When hot": found.hot_ms and not found.unmeasured and format_ms(found.hot_ms),
        "Weights": format_bytes(memory.weight_bytes),
        "Peak activations": format_bytes(memory.peak_bytes),
    }
    left_out = f"A lower bound, since it leaves out what was not measured: {counted(found.unmeasured)}."
    return section(
        name,
        figures((label, value) for label, value in headline.items() if value),
        tag("p", left_out, class_="warn") if found.unmeasured else None,
        (tag("p", tag("b", "Hint: "), f"{hint}.") for hint in predictor.hints(found)),
        [_timeline(found, spans), _memory_curve(found, memory, spans, on_chip_bytes)] if spans else None,
        _kernel_table(found, memory),
    )


def _spans(found: Prediction) -> list[_Span]:
    spans: list[_Span] = []
    at_ms, thinnest_ms = 0.0, _THINNEST * found.latency_ms
    for index, kernel in enumerate(found.kernels):
        ms = kernel.latency_ms or 0.0
        if spans and max(ms, spans[-1].ms) < thinnest_ms:
            spans[-1] = _Span(range(spans[-1].kernels.start, index + 1), spans[-1].start_ms, spans[-1].ms + ms)
        else:
            spans.append(_Span(range(index, index + 1), at_ms, ms))
        at_ms += ms
    return spans


def _described(index: int, kernel: Kernel) -> str:
    facts = short_name(kernel.name), "+".join(kernel.operators), format_shape(kernel.shape)
    return f"kernel {index} ({', '.join(filter(None, facts))})"


def _timeline(found: Prediction, spans: Sequence[_Span]) -> Html:
    by_operator: dict[str, float] = defaultdict(float)
    for kernel in found.kernels:
        by_operator[kernel.node.op.type] += (kernel.latency_ms or 0) / found.latency_ms
    main = sorted(by_operator, key=lambda name: -by_operator[name])[:COLOURS]
    main = [name for name in main if by_operator[name] >= 0.005]
    colours = {name: f"c{position}" for position, name in enumerate(main)}
    bars = []
    for (kernels, start_ms, ms), percent in ((span, 100 / found.latency_ms) for span in spans):
        index = max(kernels, key=lambda index: found.kernels[index].latency_ms or 0)
        kernel = found.kernels[index]
        what = _described(index, kernel) if len(kernels) == 1 else f"kernels {kernels[0]} to {kernels[-1]}"
        place = {"x": f"{start_ms * percent:.3f}%", "width": f"{ms * percent:.3f}%", "height": "100%"}
        colour = colours.get(kernel.node.op.type, "muted")
        bars.append(tag("rect", tag("title", f"{what}, {format_ms(ms)}"), class_=colour, **place))
    keys = [(f"{name} {by_operator[name]:.0%}", colour, "area") for name, colour in colours.items()]
    others = sum(share for name, share in by_operator.items() if name not in main)
    if others >= 0.005:
        keys.append((f"others {others:.0%}", "muted", "area"))
    strip = tag("div", tag("svg", bars, role="img", aria_label="Layer timeline"), class_="timeline")
    return tag("figure", tag("h3", "Layer timeline"), legend(keys), strip)


def _memory_curve(found: Prediction, memory: Memory, spans: Sequence[_Span], on_chip_bytes: int | None) -> Html:
    unit, size = ("MiB", 2**20) if memory.peak_bytes >= 2**20 else ("KiB", 2**10)
    curve = [Point(span.start_ms, max(memory.live_bytes[i] for i in span.kernels) / size) for span in spans]
    series = [Series("", [*curve, curve[-1]._replace(x=found.latency_ms)], "area")]
    peak = memory.peak_kernel or 0
    at = next(span for span in spans if peak in span.kernels)
    series.append(Series("", [Point(at.start_ms + at.ms / 2, memory.peak_bytes / size)], colour="bad"))
    caption = f"The peak of {format_bytes(memory.peak_bytes)} falls at {_described(peak, found.kernels[peak])}."
    if on_chip_bytes is not None:
        caption += f" With {format_bytes(on_chip_bytes)} of fast memory, {spills(memory)}."
    if on_chip_bytes is not None and on_chip_bytes <= 2 * memory.peak_bytes:  # a higher line would flatten the curve
        ends = [Point(ms, on_chip_bytes / size) for ms in (0, found.latency_ms)]
        series.append(Series(f"{format_bytes(on_chip_bytes)} of fast memory", ends, "dashed", "c1"))
    return chart("Live activations", series, Axis("time (ms)", zero=True, tight=True), Axis(unit, zero=True), caption)


def _kernel_table(found: Prediction, memory: Memory) -> Html:
    kernels = found.kernels
    shown = sorted(sorted(range(len(kernels)), key=lambda index: -(kernels[index].latency_ms or 0))[:_MOST_ROWS])
    rows = (
        [*kernel_cells(i, kernels[i]), *time_cells(kernels[i], found), format_bytes(memory.live_bytes[i])]
        for i in shown
    )
    return folded(
        f"All {len(kernels):,} kernels" if len(shown) == len(kernels) else f"The slowest {len(shown):,} kernels",
        None if len(shown) == len(kernels) else note(f"lathost predict --layers lists all {len(kernels):,}."),
        table((*KERNEL_HEADER, "time", "share", "live memory"), rows, right=(0, 5, 6, 7)),
    )
