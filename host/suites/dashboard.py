"""The history of every cell as one static page."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone

from host.pages.charts import Axis, Point, Series, chart
from host.pages.markup import Html, badge, figures, grid, note, page, section, table, tag
from host.suites.reports import details, layer_text, timing_cells
from host.system.terminal import format_ms
from host.workspace.history import BUSY, IMPROVED, REGRESSED, History, Standing

# More marks than this merge on a screen, and make a year of results a page of many megabytes.
_MOST_POINTS = 120


def dashboard(history: History, standings: Sequence[Standing]) -> str:
    failing = [each for each in standings if each.newest.record.failed_stage]
    newest = max(history.commits.items(), key=lambda item: (item[1].committed_s, item[0]))[1]
    counts = [("Cells", len(standings)), ("Failing", len(failing)), ("Checks", len(history.commits))]
    anchors = {each.cell: f"cell-{number}" for number, each in enumerate(standings)}
    ordered = sorted(standings, key=lambda each: not each.newest.record.failed_stage)
    rows = [
        [tag("a", each.cell.model, href=f"#{anchors[each.cell]}", class_="name"), *_cells(each)] for each in ordered
    ]
    header = ("model", "target", "status", "latency", "change", "verdict", "commit", "first bad")
    groups: dict[tuple[str, str], list[Html]] = {}
    for each in standings:
        plot = tag("div", _chart(history, each), id=anchors[each.cell])
        groups.setdefault((each.cell.suite, each.cell.target), []).append(plot)
    return page(
        "Suite history",
        figures([*counts, ("Newest", str(newest))]),
        section("Newest results", table(header, rows, right=(3, 4))),
        section("Failures", map(_failure, failing), id="failures") if failing else None,
        (section(f"{target} in {suite}", grid(plots)) for (suite, target), plots in groups.items()),
    )


def _cells(standing: Standing) -> list[object]:
    commit, record = standing.newest
    latency, change, verdict = timing_cells(record)
    status = badge(f"{record.failed_stage} failed", "bad") if record.failed_stage else badge("pass", "good")
    status = badge(BUSY, "muted") if verdict == BUSY else status
    judged = verdict and badge(verdict, {REGRESSED: "bad", IMPROVED: "good"}.get(verdict, "muted"))
    first_bad = standing.first_bad and tag("code", str(standing.first_bad), title=standing.first_bad.subject)
    return [standing.cell.target, status, latency, change, judged, tag("code", str(commit)), first_bad]


def _failure(standing: Standing) -> Html:
    record = standing.newest.record
    lines = details(record._replace(layers=()), standing.first_bad, standing.last_good)
    layers = [
        (f"{each.change_ms:+.3f} ms", tag("span", each.name, class_="name"), layer_text(each)) for each in record.layers
    ]
    return tag(
        "div",
        tag("h3", f"{standing.cell.model} on {standing.cell.target}"),
        note((line, Html("<br>")) for line in lines),
        table(("change", "layer", "what changed"), layers, right=(0,)) if layers else None,
    )


def _chart(history: History, standing: Standing) -> Html:
    rows = history.series(standing.cell)
    if not rows:
        return tag("figure", tag("h3", standing.cell.model), note("It has never been timed."))
    step = -(-len(rows) // _MOST_POINTS)
    turns = [i for i in range(1, len(rows)) if rows[i][3] or rows[i][2] != rows[i - 1][2]][-_MOST_POINTS:]
    shown = sorted({*range(0, len(rows), step), len(rows) - 1, *turns, *(i - 1 for i in turns)})
    points = {}
    for index in shown:
        commit, ms = history.commits[rows[index][0]], rows[index][1]
        points[index] = Point(index, ms, f"{commit} {commit.subject[:60]}: {format_ms(ms)}")
    failed = [point for index, point in points.items() if rows[index][2]]
    baselines = [point for index, point in points.items() if rows[index][3]]
    # The band's worth of room either way keeps a steady cell's jitter from filling the chart.
    room = [Point(0, rows[-1][1] * factor) for factor in (0.9, 1.1)]
    series = [
        Series("latency", list(points.values()), "line+dots" if step == 1 else "line", "c0"),
        Series("baseline", baselines, "dots", "good"),
        Series("failed" if failed else "", failed, "dots", "bad"),
        *(Series("", [point], "line") for point in room),
    ]
    ends = [history.commits[rows[index][0]] for index in (0, -1)]
    by_date = ends[1].committed_s - ends[0].committed_s > 5 * 86_400
    ticks = []
    for index in sorted({round(part * (len(rows) - 1) / 3) for part in range(4)}):
        commit = history.commits[rows[index][0]]
        when = datetime.fromtimestamp(commit.committed_s, timezone.utc)
        ticks.append((float(index), f"{when:%d %b %y}" if by_date else commit.hash[:7] or f"{when:%a %H:%M}"))
    across = Axis(f"{len(rows):,} result{'s' * (len(rows) > 1)} in commit order", ticks=ticks)
    commit, newest = standing.newest
    cause = f"{newest.failed_stage} failed" if newest.failed_stage else "the device was busy"
    untimed = f"Not timed at {commit}: {cause}." if newest.latency_ms is None else None
    return chart(standing.cell.model, series, across, Axis("ms"), untimed)
