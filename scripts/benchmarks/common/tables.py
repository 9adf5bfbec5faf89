"""A benchmark's result, on the terminal and in docs/benchmarks.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from device_agent import hardware
from host import __version__
from host.system.errors import UserError
from host.system.terminal import print_table
from predictor import Target
from scripts.installing.environments import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


@dataclass
class Table:
    header: Sequence[str]
    labels: int = 1  # so many leading columns hold words and are aligned left, and the others hold figures
    measured_on: Sequence[Target] = ()  # empty if the figures are of this machine and of no one runtime
    rows: list[list[str]] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)

    def add(self, *cells: object) -> None:
        """Cells that are left off the end of the row are blank."""
        self.rows.append([*map(str, cells), *[""] * (len(self.header) - len(cells))])

    def require(self, is_met: bool, target: str) -> None:
        if not is_met:
            self.misses.append(target)

    def show(self, title: str) -> None:
        print(title)
        print_table(self.header, self.rows, right=range(self.labels, len(self.header)))
        print(flush=True)

    def markdown(self) -> str:
        rule = "|" + "---|" * self.labels + "--:|" * (len(self.header) - self.labels)
        return "\n".join([_markdown_row(self.header), rule, *map(_markdown_row, self.rows)])


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _origin(table: Table, processor: str | None) -> str:
    processor = processor or (table.measured_on[0].cpu if table.measured_on else hardware.cpu(0))
    runtimes = " and ".join(f"{target.package} {target.runtime_version}" for target in table.measured_on)
    return f"Measured with lathost {__version__} on {processor}" + (f", with {runtimes}." if runtimes else ".")


def write(name: str, table: Table, processor: str | None = None) -> None:
    """Replaces what stands between the table's markers in the page."""
    start, end = f"<!-- table: {name} -->", "<!-- end -->"
    text = PAGE.read_text(encoding="utf-8")
    # No other marker may lie between them, or a lost end would cost the page all up to the next table's end.
    found = re.search(f"{re.escape(start)}((?:(?!<!--).)*){end}", text, re.DOTALL)
    if not found:
        raise UserError(f"{PAGE.name} has no place for {name}", f"Add the lines {start} and {end} to it.")
    body = f"\n{table.markdown()}\n\n{_origin(table, processor)}\n"
    PAGE.write_text(text[: found.start(1)] + body + text[found.end(1) :], encoding="utf-8")


def percent(share: float | None, decimals: int = 0) -> str:
    return "" if share is None else f"{share:.{decimals}%}"


def signed(share: float | None) -> str:
    return "" if share is None else f"{share:+.1%}"


def yes_or_no(is_so: bool) -> str:
    return "yes" if is_so else "no"
