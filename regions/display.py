"""The seam through which the views, a higher layer, give our types their notebook display."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from functools import singledispatch
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


@singledispatch
def html(value: object) -> str | None:
    """The HTML for ``value``. The views register an implementation per type."""
    return None


@singledispatch
def text(value: object) -> str:
    """The terminal text for ``value``. The views register an implementation per type."""
    return object.__repr__(value)


@singledispatch
def records(value: object) -> list[dict[str, Any]]:
    """The rows of a table, as dicts of plain values. The views register the implementation."""
    raise TypeError(f"{type(value).__name__} has no records")


class Displayed:
    """Shows in notebooks and terminals through the views."""

    __slots__ = ()

    def to_records(self) -> list[dict[str, Any]]:
        """Its table as a dict of plain values per row, for ``pandas.DataFrame``."""
        return records(self)

    def _repr_html_(self) -> str | None:
        return html(self)

    def __repr__(self) -> str:
        return text(self)


class Table(Displayed, Mapping[K, V]):
    """A live, read-only mapping whose keys complete with Tab."""

    def __init__(self, title: str, read: Callable[[], Mapping[K, V]]) -> None:
        self.title = title
        self._read = read

    def __getitem__(self, key: K) -> V:
        rows = self._read()
        if key not in rows:
            known = ", ".join(map(str, list(rows)[:8])) + ", ..." * (len(rows) > 8)
            raise KeyError(f"{key} is not in {self.title}: {known or 'call the model first'}")
        return rows[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def items(self) -> ItemsView[K, V]:
        """The rows as they are now."""
        return dict(self._read()).items()

    def values(self) -> ValuesView[V]:
        """The values as they are now."""
        return dict(self._read()).values()

    def _ipython_key_completions_(self) -> list[K]:
        return list(self)
