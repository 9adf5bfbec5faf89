"""A check's results as table rows, JSON, JUnit XML and Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from host.scoring.outputs import format_share
from host.system.files import FileKind
from host.system.terminal import format_ms, printable
from host.workspace.history import ACCURACY, BUSY, FAILED, IDLE, STAGES, Commit, LayerChange, Record

if TYPE_CHECKING:  # `history` starts a third sooner without the code that runs models
    from host.suites.cell_result import CellResult

VERSION = 1
HEADER = ("model", "target", *STAGES, "error", "latency", "change", "verdict", "runtime")
RIGHT = (5, 6, 7)
# Other tools write JUnit too, but none with just these attributes in this order.
JUNIT = FileKind(
    "a JUnit report that lathost wrote",
    rb'<\?xml[^>]*>\s*<testsuites name="[^"]*" tests="\d+" failures="\d+" skipped="\d+"( errors="\d+")?>',
)
_JUNIT_COUNTS = {"tests": "testcase", "failures": "failure", "skipped": "skipped", "errors": "error"}
MARKDOWN = FileKind("a Markdown report that lathost wrote", rb"### `[^\n]*\s+\| model \| target \| prepare \|")


def timing_cells(record: Record) -> list[str]:
    latency = "" if record.latency_ms is None else format_ms(record.latency_ms)
    change = "" if record.change is None else f"{record.change:+.1%} (noise {record.noise:.1%})"
    return [latency, change, record.verdict or ""]


def table_row(outcome: CellResult) -> list[str]:
    error = format_share(round(outcome.comparison.error, 5)) if outcome.comparison else ""
    latency, *judged = timing_cells(outcome.record)
    predicted = "~" if latency and outcome.cell.target.predictor else ""
    return [*_names(outcome), *outcome.stages.values(), error, predicted + latency, *judged, outcome.runtime or ""]


def _names(outcome: CellResult) -> tuple[str, str]:
    return outcome.cell.model.name, outcome.cell.target.name


def layer_text(layer: LayerChange) -> str:
    if layer.before and layer.after:
        return f"{layer.after} (was {layer.before})"
    return f"added {layer.after}" if layer.after else f"removed {layer.before}"


def details(record: Record, first_bad: Commit | None, last_good: Commit | None) -> list[str]:
    """The lines that explain a result, if it needs any."""
    lines = [line.strip() for line in record.message.splitlines()]
    if first_bad and last_good:
        lines.append(f"first bad: {first_bad} {first_bad.subject}".rstrip() + f" (last good: {last_good})")
    lines += [f"{layer.change_ms:+.3f} ms  {layer.name[-60:]}: {layer_text(layer)}" for layer in record.layers]
    return [printable(line) for line in lines]


def outcome_details(outcome: CellResult) -> list[str]:
    return details(outcome.record, outcome.first_bad, outcome.last_good)


def print_details(model: str, target: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{printable(model)} on {printable(target)}:", *lines, sep="\n  ")


def headline(outcomes: Sequence[CellResult]) -> str:
    failed, busy = sum(outcome.failed for outcome in outcomes), sum(outcome.is_busy for outcome in outcomes)
    cells = f"{len(outcomes)} cell{'s' * (len(outcomes) != 1)}"
    if busy:
        untimed = "could not be timed on a busy device"
        return f"{failed} of {cells} failed and {busy} {untimed}" if failed else f"{busy} of {cells} {untimed}"
    return f"{failed} of {cells} failed" if failed else f"{cells} passed"


def record_json(record: Record) -> dict[str, Any]:
    shown = ("failed_stage", "message", "verdict", "latency_ms", "change", "noise")
    return {**{name: getattr(record, name) for name in shown}, "layers": [each._asdict() for each in record.layers]}


def blame_json(first_bad: Commit | None, last_good: Commit | None) -> dict[str, str | None]:
    commits = {"first_bad_commit": first_bad, "last_good_commit": last_good}
    return {key: commit.hash if commit and commit.hash else None for key, commit in commits.items()}


def as_json(suite: str, commit: Commit, outcomes: Sequence[CellResult]) -> dict[str, Any]:
    cells = [
        {
            "model": outcome.cell.model.name,
            "target": outcome.cell.target.name,
            "runtime": outcome.runtime,
            "predicted": outcome.cell.target.predictor is not None,
            **outcome.stages,
            **{name: getattr(outcome.comparison, name, None) for name in ("error", "cosine", "top1")},
            **record_json(outcome.record),
            **blame_json(outcome.first_bad, outcome.last_good),
        }
        for outcome in outcomes
    ]
    passed = all(outcome.passed for outcome in outcomes)
    where = {"suite": suite, "commit": commit.hash or None, "dirty": commit.dirty}
    return {"version": VERSION, **where, "passed": passed, "cells": cells}


def as_junit(suite: str, outcomes: Sequence[CellResult]) -> bytes:
    """A test suite for each target, and a test case for each stage of each model."""
    root = ElementTree.Element("testsuites", name=printable(suite))
    groups: dict[str, ElementTree.Element] = {}
    for outcome in outcomes:
        model, target = map(printable, _names(outcome))
        if target not in groups:
            groups[target] = ElementTree.SubElement(root, "testsuite", name=target)
        for stage, status in outcome.stages.items():
            case = ElementTree.SubElement(groups[target], "testcase", classname=f"{target}.{model}", name=stage)
            if status in (FAILED, BUSY):
                lines, element = outcome_details(outcome), "failure" if status == FAILED else "error"
                ElementTree.SubElement(case, element, message=lines[0]).text = "\n".join(lines)
            elif status == IDLE:
                unasked = stage == ACCURACY and outcome.stages[STAGES[0]] != FAILED
                ElementTree.SubElement(case, "skipped", message="nothing to compare" if unasked else "not reached")
    for group in (root, *groups.values()):
        for attribute, element in _JUNIT_COUNTS.items():
            group.set(attribute, str(sum(1 for _ in group.iter(element))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def as_markdown(suite: str, commit: Commit, outcomes: Sequence[CellResult]) -> str:
    """For a pull request, with the failed cells first."""
    lines = [f"### {_code(suite)} at {commit}: {headline(outcomes)}", "", f"| {' | '.join(HEADER)} |"]
    lines.append("|" + "".join("--:|" if column in RIGHT else "---|" for column in range(len(HEADER))))
    ordered = sorted(outcomes, key=lambda outcome: outcome.passed)
    for outcome in ordered:
        model, target, *rest, runtime = table_row(outcome)
        cells = [_code(name).replace("|", "\\|") for name in (model, target)]
        cells += [f"**{cell}**" if cell in (FAILED, BUSY, "regressed") else cell.replace("~", "\\~") for cell in rest]
        cells.append(runtime and _code(runtime).replace("|", "\\|"))
        lines.append(f"| {' | '.join(cells)} |")
    for outcome in ordered:
        if explained := outcome_details(outcome):
            lines += ["", " on ".join(map(_code, _names(outcome))) + ":", "", *(f"    {line}" for line in explained)]
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    margin = " " * (len(fence) > 1 or not text)
    return f"{fence}{margin}{printable(text)}{margin}{fence}"
