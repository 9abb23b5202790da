"""The blocks that every display is made of, each as terminal text and as HTML.

Pages hold plain strings. They are escaped here and in ``picture.py``, and nowhere else.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib.resources import files
from typing import Protocol

from torchquilt.views.wording import clipped, counted, printable

#: The most that one display shows. ``to_dict()`` and ``to_records()`` leave nothing out.
MAX_ROWS, MAX_TEXT_ROWS, MAX_LINES, MAX_TEXT_LINES, MAX_CHARACTERS = 200, 40, 400, 40, 500
_WIDTH = 100


class Block(Protocol):
    """A part of a page."""

    def text(self) -> str:
        """For a terminal; empty if there is nothing to show."""

    def html(self) -> str:
        """For a notebook; empty if there is nothing to show."""


def _plain(value: object) -> str:
    return "" if value is None else clipped(printable(value), MAX_CHARACTERS)


def escaped(value: object) -> str:
    """``value`` as HTML or SVG text."""
    return escape(_plain(value))


def _wrapped(words: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        words,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass
class Paragraph:
    """A sentence or two."""

    words: str

    def text(self) -> str:
        return _wrapped(_plain(self.words))

    def html(self) -> str:
        return self.words and f"<p>{escaped(self.words)}</p>"


@dataclass
class Callout:
    """Something that matters, the line of code behind it, and what to do."""

    urgent: bool
    what: str
    source: str
    advice: str

    def text(self) -> str:
        lines = [_wrapped(_plain(self.what), "! " if self.urgent else "- ", "  ")]
        lines += [f"  at {_plain(self.source)}"] if self.source else []
        lines += [_wrapped(_plain(self.advice), "  ", "  ")] if self.advice else []
        return "\n".join(lines)

    def html(self) -> str:
        source = self.source and f"<div><code>{escaped(self.source)}</code></div>"
        advice = self.advice and f"<div>{escaped(self.advice)}</div>"
        kind = "tq-callout tq-urgent" if self.urgent else "tq-callout"
        return f'<div class="{kind}"><b>{escaped(self.what)}</b>{source}{advice}</div>'


@dataclass
class Facts:
    """Names and values. Those with no value are left out."""

    pairs: Sequence[tuple[str, object]]

    def _shown(self) -> list[tuple[str, object]]:
        return [(_plain(name), value) for name, value in self.pairs[:MAX_ROWS] if _plain(value)]

    def text(self) -> str:
        width = max((len(name) for name, _ in self._shown()), default=0) + 2
        return "\n".join(
            _wrapped(_plain(value), name.ljust(width), " " * width) for name, value in self._shown()
        )

    def html(self) -> str:
        items = "".join(f"<dt>{escaped(k)}</dt><dd>{escaped(v)}</dd>" for k, v in self._shown())
        return items and f"<dl>{items}</dl>"


@dataclass
class Bar:
    """A cell with a bar behind its words, filled to ``fraction``."""

    fraction: float
    words: str

    def __str__(self) -> str:
        return self.words


@dataclass
class Grid:
    """A table. A column with no values is left out."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def _cells(self, limit: int) -> list[list[object]]:
        rows = self.rows[:limit]
        kept = [i for i in range(len(self.columns)) if any(_plain(row[i]) for row in rows)]
        return [[row[i] for i in kept] for row in [self.columns, *rows]]

    def _more(self, limit: int) -> Paragraph:
        left = len(self.rows) - limit
        return Paragraph(f"… and {counted(left, 'more row')}" if left > 0 else "")

    def text(self) -> str:
        if not self.rows:
            return ""
        cells = [list(map(_plain, row)) for row in self._cells(MAX_TEXT_ROWS)]
        widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join(filter(None, [*lines, self._more(MAX_TEXT_ROWS).text()]))

    def html(self) -> str:
        if not self.rows:
            return ""
        head, *body = self._cells(MAX_ROWS)
        header = "".join(f"<th>{escaped(name)}</th>" for name in head)
        rows = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in body)
        table = f"<table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>"
        return f'<div class="tq-scroll">{table}</div>{self._more(MAX_ROWS).html()}'


def _cell(value: object) -> str:
    words = _plain(value)
    if isinstance(value, Bar):
        return f'<td class="tq-bar" style="--tq-fill:{value.fraction:.1%}">{escaped(words)}</td>'
    prose = len(words) > 28 and " " in words
    return f'<td class="tq-prose">{escaped(words)}</td>' if prose else f"<td>{escaped(words)}</td>"


@dataclass
class Code:
    """Source code, or with ``diff`` a unified diff."""

    source: str
    diff: bool = False
    limit: int = MAX_LINES

    def _lines(self, limit: int) -> list[str]:
        lines = self.source.expandtabs(4).strip("\n").split("\n") if self.source else []
        more = [f"… and {counted(len(lines) - limit, 'more line')}"] if len(lines) > limit else []
        return lines[:limit] + more

    def text(self) -> str:
        return "\n".join(map(_plain, self._lines(min(self.limit, MAX_TEXT_LINES))))

    def html(self) -> str:
        marks = {"+": "ins", "-": "del"} if self.diff else {}
        lines = [
            f"<{tag}>{escaped(line)}</{tag}>" if (tag := marks.get(line[:1])) else escaped(line)
            for line in self._lines(self.limit)
        ]
        return '<pre class="tq-scroll">' + "\n".join(lines) + "</pre>" if lines else ""


@dataclass
class Section:
    """Blocks under a heading, which a click folds. With nothing in it, it is left out."""

    title: str
    blocks: Sequence[Block]
    folded: bool = False
    #: False for what a terminal, which cannot fold, is better off without.
    in_text: bool = True

    def text(self) -> str:
        body = _texts(self.blocks, "\n") if self.in_text else ""
        return body and f"{_plain(self.title)}\n{textwrap.indent(body, '  ')}"

    def html(self) -> str:
        body = "".join(block.html() for block in self.blocks)
        start = "<details>" if self.folded else "<details open>"
        return body and f"{start}<summary>{escaped(self.title)}</summary>{body}</details>"


@dataclass
class Page:
    """A whole display."""

    title: str
    blocks: Sequence[Block]

    def text(self) -> str:
        return f"{_plain(self.title)}\n{_texts(self.blocks, chr(10) * 2)}".rstrip()

    def html(self) -> str:
        body = "".join(block.html() for block in self.blocks)
        # The two "ignore" classes keep MathJax away from users' text.
        return (
            f'<div class="tq tex2jax_ignore mathjax_ignore"><style>{_style()}</style>'
            f'<div class="tq-title">{escaped(self.title)}</div>{body}</div>'
        )

    def standalone(self) -> str:
        """A complete HTML file, which forbids itself scripts and the network."""
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            '<meta name="color-scheme" content="light dark">'
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
            f"<title>{escaped(self.title)}</title></head>"
            f'<body style="max-width:70rem;margin:1.5rem auto;padding:0 1rem">{self.html()}'
            "</body></html>\n"
        )


def _texts(blocks: Iterable[Block], between: str) -> str:
    return between.join(filter(None, (block.text() for block in blocks)))


@cache
def _style() -> str:
    return " ".join(files(__package__).joinpath("style.css").read_text("utf-8").split())
