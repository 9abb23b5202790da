"""Keep Python's garbage collector out of work that makes many lasting objects."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

#: How many objects may join the oldest generation unannounced, between two full collections.
MAX_UNCOUNTED = 1_000_000
#: Python 3.12 freezes a few hundred objects by itself. A program that does so freezes far more.
_FROZEN_BY_PYTHON = 2000


@dataclass
class _Uncounted:
    """The objects that have done so since the full collection with the number ``after``."""

    after: int = 0
    objects: int = 0


_uncounted = _Uncounted()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects: a full collection walks all of torch's too."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collected_once() -> Iterator[None]:
    """Pause the collector, then free the work's garbage and take all that is left for old.

    Python would walk what is left twice more, the second time with every object in the process.
    """
    if not gc.isenabled():
        yield
        return
    with collector_paused():
        gc.collect(1)  # so that none of the program's own young garbage is taken for old
        yield
        made = gc.get_count()[0]
        _make_old(made - gc.collect(0))


def _make_old(objects: int) -> None:
    """These do not count towards a full collection, so only a bounded number is let through."""
    if (latest := gc.get_stats()[-1]["collections"]) != _uncounted.after:
        _uncounted.after, _uncounted.objects = latest, 0
    _uncounted.objects += max(objects, 0)
    if _uncounted.objects <= MAX_UNCOUNTED and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
