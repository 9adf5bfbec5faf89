"""Builds HTML. A plain `str` is always escaped; only what these functions return counts as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from host.system.files import FileKind
from host.system.terminal import printable

# Should escaping ever fail, the browser still runs nothing and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SIGNATURE = '<meta name="generator" content="lathost">'
PAGE = FileKind("a page that lathost wrote", rb"(?i)<!doctype html>.{0,1000}" + _SIGNATURE.encode())


class Html(str):
    """Text that is already markup."""


def join(*children: object) -> Html:
    """Children are markup, text, numbers, None (left out) or iterables of these."""
    return Html("".join(map(_markup, children)))


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return join(*child)
    return "" if child is None else escape(printable(str(child)))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` gives `class` and `aria_label` gives `aria-label`. An attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_markup(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def section(title: str, *children: object, id: str | None = None) -> Html:
    return tag("section", tag("h2", title), *children, id=id)


def note(*children: object) -> Html:
    return tag("p", *children, class_="note")


def badge(text: str, tone: str = "") -> Html:
    """`tone` is good, warn, bad or empty."""
    return tag("span", text, class_=f"badge {tone}")


def grid(*children: object) -> Html:
    """Side by side on a laptop, one under another on a phone."""
    return tag("div", *children, class_="grid")


def figures(items: Iterable[tuple[str, object]]) -> Html:
    """Headline figures, each a label and a value."""
    return tag("dl", (tag("div", tag("dt", label), tag("dd", value)) for label, value in items), class_="figures")


def facts(items: Iterable[tuple[str, object]]) -> Html:
    """Labels and values. Those with no value are left out."""
    known = ((label, value) for label, value in items if value is not None and value != "")
    return tag("dl", (tag("div", tag("dt", label), tag("dd", value)) for label, value in known), class_="facts")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> Html:
    """Columns whose index is in `right` are aligned right. A table too wide for the screen scrolls by itself."""

    def line(cells: Sequence[object], name: str) -> Html:
        return tag("tr", (tag(name, cell, class_="right" if i in right else None) for i, cell in enumerate(cells)))

    body = tag("tbody", (line(row, "td") for row in rows))
    return tag("div", tag("table", tag("thead", line(header, "th")), body), class_="scroll", tabindex=0)


def folded(summary: str, *children: object) -> Html:
    return tag("details", tag("summary", summary), *children)


def page(title: str, *body: object) -> str:
    """A whole document, headed by its title."""
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'{_SIGNATURE}<link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>\n{style}</style></head>\n"
        f"<body>{tag('main', tag('h1', title), *body)}</body></html>\n"
    )
