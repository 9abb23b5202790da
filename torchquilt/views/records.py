"""Finished results: their rows as records, and their display."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torchquilt.views.document import Page


class Shown(ABC):
    """Shows as a page in a notebook and in a terminal."""

    @abstractmethod
    def _page(self) -> Page: ...

    def _repr_html_(self) -> str:
        return self._page().html()

    def __repr__(self) -> str:
        return self._page().text()


class Records(Shown):
    """A table. Iterating gives its records."""

    @abstractmethod
    def to_records(self) -> list[dict[str, Any]]:
        """A dict per row, for ``pandas.DataFrame``."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.to_records())

    def __len__(self) -> int:
        return len(self.to_records())
