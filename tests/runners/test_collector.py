"""Compiling saves collections, and must not keep garbage alive for that."""

import gc
import weakref

import pytest

from torchquilt.runners import collector
from torchquilt.runners.collector import collected_once


class Cycle:
    def __init__(self):
        self.itself = self


def is_old(value):
    return any(each is value for each in gc.get_objects(2))


@pytest.fixture(autouse=True)
def _nothing_uncounted(monkeypatch):
    monkeypatch.setattr(collector, "_uncounted", collector._Uncounted())


def test_garbage_is_freed_at_the_end_and_the_rest_is_not_walked_again():
    earlier = weakref.ref(Cycle())
    with collected_once():
        garbage, kept = weakref.ref(Cycle()), Cycle()
    assert earlier() is None
    assert garbage() is None
    assert is_old(kept)
    assert gc.isenabled()


def test_only_so_many_objects_are_hidden_from_the_count_that_starts_a_collection(monkeypatch):
    monkeypatch.setattr(collector, "MAX_UNCOUNTED", 500)
    with collected_once():
        kept = [Cycle() for _ in range(1000)]
    assert not is_old(kept)


def test_what_the_program_has_frozen_or_turned_off_stays_so():
    gc.freeze()
    try:
        with collected_once():
            pass
        assert gc.get_freeze_count() > 10_000
        gc.disable()
        with collected_once():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
        gc.unfreeze()
