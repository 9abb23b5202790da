"""Load a shared library that is held as bytes."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torchquilt._native.cache import cache_folder

Loaded = TypeVar("Loaded")


def load_bytes(contents: bytes, open: Callable[[Path], Loaded]) -> Loaded:
    """``open`` a file that holds ``contents``, and that is gone afterwards.

    The temporary folder may be full, or forbid running code. The cache folder is tried then, and
    the ``OSError`` of a second failure names both.
    """
    try:
        return _load_in(None, contents, open)
    except OSError as first:
        try:
            (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
            return _load_in(folder, contents, open)
        except OSError as second:
            raise OSError(
                f"in the temporary folder, {first}; in {cache_folder()}, {second}"
            ) from second


def _load_in(folder: Path | None, contents: bytes, open: Callable[[Path], Loaded]) -> Loaded:
    with tempfile.NamedTemporaryFile(prefix="torchquilt-", suffix=".so", dir=folder) as file:
        file.write(contents)
        file.flush()
        return open(Path(file.name))
