"""Inline SVG charts. Marks are placed in percent, so a chart fills any width while its text keeps its size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from host.pages.markup import Html, tag

COLOURS = 6  # the stylesheet's classes c0 to c5; `muted`, `good` and `bad` serve as well
_MOST_TICKS = 6  # as many labels as fit across a phone


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""  # shown on hovering
    label: str = ""  # written beside it


@dataclass(frozen=True)
class Series:
    name: str  # in the legend, unless empty
    points: Sequence[Point]
    style: str = "dots"  # dots, line, dashed, steps, area (filled steps), or line+dots and the like
    colour: str = ""  # default: by position


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool = False
    zero: bool = False  # a linear axis starts at 0
    tight: bool = False  # it ends at the greatest value
    ticks: Sequence[tuple[float, str]] = field(default=())  # default: round numbers. Thinned out to fit.


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        self.axis = axis
        spots = [self._spot(value) for value in values] or [0.0]
        low, high = min(spots), max(spots)
        from_zero = axis.zero and not axis.log and low >= 0
        low = 0.0 if from_zero else low
        margin = 0.04 * (high - low) if high - low > 1e-6 * abs(high) + 1e-12 else 0.1 * abs(high) + 0.01
        self.low, self.high = low if from_zero else low - margin, high + (0 if axis.tight and high > low else margin)

    def _spot(self, value: float) -> float:
        return math.log10(value) if self.axis.log else value

    def percent(self, value: float) -> float:
        return 100 * (self._spot(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's position in percent, and its label."""
        ticks = self.axis.ticks or [(value, _number(value)) for value in self._round_values()]
        inside = [(at, text) for value, text in ticks if 0 <= (at := self.percent(value)) <= 100]
        return inside[:: math.ceil(len(inside) / _MOST_TICKS) or 1]

    def _round_values(self) -> list[float]:
        if self.axis.log and self.high - self.low > 0.8:
            leads = (1,) if self.high - self.low > 2 else (1, 2, 5)
            return [lead * 10.0**power for power in range(math.floor(self.low), math.ceil(self.high)) for lead in leads]
        low, high = (10**self.low, 10**self.high) if self.axis.log else (self.low, self.high)
        least = (high - low) / _MOST_TICKS
        step = next(s for lead in (1, 2, 5, 10) if (s := lead * 10.0 ** math.floor(math.log10(least))) >= least)
        return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if suffix == 'k' else size):g}{suffix}"
    return f"{value:g}"


def _drawable(value: float, axis: Axis) -> bool:
    return (1e-30 if axis.log else -1e30) < value < 1e30


def chart(title: str, series: Sequence[Series], x: Axis, y: Axis, caption: object = None) -> Html:
    """Points that an axis cannot show, such as 0 on a logarithmic one, are left out."""
    shown = [[p for p in each.points if _drawable(p.x, x) and _drawable(p.y, y)] for each in series]
    across = _Scale(x, [point.x for points in shown for point in points])
    up = _Scale(y, [point.y for points in shown for point in points])
    colours = [each.colour or f"c{index % COLOURS}" for index, each in enumerate(series)]
    radius = 4 if sum(map(len, shown)) <= 60 else 2.5
    marks = []
    for each, points, colour in zip(series, shown, colours):
        placed = [p._replace(x=round(across.percent(p.x), 2), y=round(100 - up.percent(p.y), 2)) for p in points]
        styles = (_dots(placed, radius) if style == "dots" else _path(placed, style) for style in each.style.split("+"))
        marks.append(tag("g", styles, map(_label, placed), class_=colour))
    return tag(
        "figure",
        tag("h3", title),
        tag("div", y.title, class_="axis"),
        tag("div", tag("svg", _rules(across, up), marks, role="img", aria_label=title), class_="plot"),
        tag("div", x.title, class_="axis across"),
        legend((each.name, colour, each.style) for each, colour in zip(series, colours) if each.name),
        caption and tag("figcaption", caption),
    )


def legend(entries: Iterable[tuple[str, str, str]]) -> Html:
    """Each entry is a name, a colour and a style."""
    keys = (tag("li", tag("i", class_=f"{colour} {style.split('+')[0]}"), name) for name, colour, style in entries)
    return tag("ul", keys, class_="legend")


def _rules(across: _Scale, up: _Scale) -> Html:
    parts = []
    for at, text in across.ticks():
        where = f"{at:.2f}%"
        parts += [tag("line", x1=where, x2=where, y2="100%"), tag("text", text, x=where, y="100%", dy=16)]
    for at, text in up.ticks():
        where = f"{100 - at:.2f}%"
        parts += [tag("line", y1=where, y2=where, x2="100%"), tag("text", text, y=where, dx=-6, dy=4, class_="end")]
    return tag("g", parts, class_="rules")


def _dots(points: Sequence[Point], radius: float) -> list[Html]:
    return [tag("circle", p.tip and tag("title", p.tip), cx=f"{p.x}%", cy=f"{p.y}%", r=radius) for p in points]


def _label(point: Point) -> Html | None:
    if not point.label:
        return None
    left = point.x > 55
    where = {"x": f"{point.x}%", "y": f"{point.y}%", "dx": -7 if left else 7, "dy": -7}
    return tag("text", point.label, class_="label end" if left else "label", **where)


def _path(points: Sequence[Point], style: str) -> Html | None:
    if not points:
        return None
    move = "H{}V{}" if style in ("steps", "area") else "L{} {}"
    outline = f"M{points[0].x} {points[0].y}" + "".join(move.format(point.x, point.y) for point in points[1:])
    fill = tag("path", d=f"{outline}V100H{points[0].x}Z", class_="area") if style == "area" else None
    line = tag("path", d=outline, class_="dashed" if style == "dashed" else None)
    return tag("svg", fill, line, viewBox="0 0 100 100", preserveAspectRatio="none")
