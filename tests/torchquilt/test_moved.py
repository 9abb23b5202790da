"""Old names lead to today's objects. `tests/released` checks that none is missing."""

import sys
from importlib import import_module

import pytest

from torchquilt import _moved


@pytest.mark.parametrize(("old", "new"), _moved.MOVED.items())
def test_an_old_name_leads_to_todays_object(old, new):
    (old_home, _, old_name), (home, _, name) = old.partition(":"), new.partition(":")
    before, today = import_module(f"torchquilt.{old_home}"), import_module(f"torchquilt.{home}")
    names = [each for each in vars(today) if not each.startswith("__")]
    kept = [(each, each) for each in names if f"{old}:{each}" not in _moved.MOVED]
    for was, now in [(old_name, name)] if name else kept:
        assert getattr(before, was) is getattr(today, now)
    assert not hasattr(before, "never_existed")


def test_a_module_that_still_exists_keeps_a_name_that_left_it(monkeypatch):
    monkeypatch.setitem(_moved.MOVED, "version:Failure", "errors:QuiltError")
    monkeypatch.setattr(_moved, "_OLD_MODULES", {"torchquilt.version"})
    monkeypatch.setattr("torchquilt.version", sys.modules["torchquilt.version"])
    monkeypatch.delitem(sys.modules, "torchquilt.version")
    module = import_module("torchquilt.version")
    assert module.Failure is import_module("torchquilt.errors").QuiltError
    assert module.__version__ == import_module("torchquilt").__version__
