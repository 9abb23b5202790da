"""Counts, sizes and users' names as short, printable text."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from torchquilt.views.schema import Source

T = TypeVar("T")

_DIGITS = re.compile(r"(\d+)")


def printable(text: object) -> str:
    """``text`` on one line, with anything that a terminal or XML would act on spelled out."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, width: int, *, keep_end: bool = False) -> str:
    """``text`` in at most ``width`` characters."""
    if len(text) <= width:
        return text
    return "…" + text[1 - width :] if keep_end else text[: width - 1] + "…"


def counted(count: int, noun: str) -> str:
    """``1 region``, ``2 regions``."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def size(count: int | None) -> str:
    """A number of bytes. None stands for one that depends on a dynamic dimension."""
    if count is None:
        return "dynamic"
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift > 0:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def place(source: Source | None, *, code: bool = False) -> str:
    """``model.py:41``, and with ``code`` what stands there."""
    if source is None:
        return ""
    file = re.split(r"[\\/]", source["file"])[-1]
    return f"{file}:{source['line']}" + (f"  {source['code']}" if code and source["code"] else "")


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few distinct names, and how many more there are."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """``items`` in lists of equal key, in order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def without_numbers(name: str) -> str:
    """What ``layers.3.mlp`` and ``layers.4.mlp`` have in common."""
    return _DIGITS.sub("0", name)


def numbered(names: Sequence[str], limit: int = 3) -> str:
    """Names that differ in one evenly rising number as one: ``layers.{0..31}.mlp``."""
    names = list(dict.fromkeys(names))
    families = grouped(names, without_numbers)
    if len(families) > 1:
        return some((numbered(family, 1) for family in families), limit)
    if len(names) < 2:
        return some(names)
    columns = list(zip(*map(_DIGITS.split, names), strict=False))
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1]
    if len(varying) != 1 or not all(
        part.isdecimal() and len(part) < 10 for part in columns[varying[0]]
    ):
        return some(names, limit)
    numbers = [int(part) for part in columns[varying[0]]]
    step = numbers[1] - numbers[0]
    if numbers != [numbers[0] + step * i for i in range(len(numbers))]:
        return some(names, limit)
    if abs(step) == 1:
        span = f"{numbers[0]}..{numbers[-1]}"
    elif len(numbers) > 3:
        span = f"{numbers[0]},{numbers[1]}..{numbers[-1]}"
    else:
        span = ",".join(map(str, numbers))
    return "".join(f"{{{span}}}" if i in varying else part[0] for i, part in enumerate(columns))
