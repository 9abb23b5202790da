"""A stamp lets a check be skipped only while nothing that it covers has changed."""

import shutil
from collections import OrderedDict

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import torchquilt as tq
from torchquilt.guards.watch import versions_are_sound
from torchquilt.runners import stamps

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


class Check:
    def __init__(self, answer=True):
        self.answer, self.runs = answer, 0

    def __call__(self, _):
        self.runs += 1
        return self.answer


class Other(torch.nn.Parameter):
    pass


def data(change):
    return lambda t: setattr(t, "data", change(t.data))


TENSOR_CHANGES = {
    "memory": data(torch.clone),
    "offset": data(lambda t: t.as_strided((2, 2), (2, 1), 1)),
    "shape": data(lambda t: t[:1]),
    "rank": data(lambda t: t[None]),
    "strides": data(torch.t),
    "dtype": data(lambda t: t.view(torch.int32)),
    "negation": data(torch._neg_view),
    "gradient": lambda t: t.requires_grad_(),
    "class": lambda t: setattr(t, "__class__", Other),
    "swapped": lambda t: torch.utils.swap_tensors(t, torch.nn.Parameter(t + 1, False)),
    "storage resized": lambda t: t.untyped_storage().resize_(4096),
    "shared memory": lambda t: t.share_memory_(),
    "copy on write": torch._lazy_clone,
}


@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_a_tensor_is_checked_again_only_after_a_change(change):
    weight = torch.nn.Parameter(torch.ones(8)[:4].view(2, 2), requires_grad=False)
    stamp, check, tensors = stamps.of_tensors(), Check(), (torch.ones(1), weight)
    assert stamp.passes(check, tensors)
    weight.mul_(2)
    assert stamp.passes(check, tensors)
    assert check.runs == 1
    TENSOR_CHANGES[change](weight)
    assert not stamp.passes(Check(False), tensors)


class Holder:
    def __init__(self):
        self.value = 0

    def count(self):
        self.value += 1


OBJECT_CHANGES = {
    "class": lambda o: setattr(o.typed[0], "__class__", Check),
    "attribute": lambda o: o.owners[0].count(),
    "attribute removed": lambda o: delattr(o.owners[0], "value"),
    "whole dict": lambda o: setattr(o.owners[0], "__dict__", {"value": 1}),
    "item": lambda o: o.dicts[0].update(a=2),
    "ordered item": lambda o: o.dicts[1].update(a=2),
    "cleared": lambda o: o.dicts[0].clear(),
    "filled": lambda o: o.sized[0].update(a=1),
}


@pytest.mark.skipif(not versions_are_sound(), reason="no dictionary is stamped on this Python")
@pytest.mark.parametrize("change", OBJECT_CHANGES)
def test_an_object_is_checked_again_only_after_a_change(change):
    objects = stamps.Objects((Holder(),), (Holder(),), ({"a": 1}, OrderedDict(a=1)), ({},))
    stamp = stamps.of_objects()
    for _ in range(200):  # until Python has specialised its store of the attribute
        objects.owners[0].count()
        assert not stamp.passes(Check(False), objects)
        assert stamp.passes(Check(), objects)
    assert stamp.passes(Check(False), objects)
    OBJECT_CHANGES[change](objects)
    assert not stamp.passes(Check(False), objects)


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: torch.eye(2).to_sparse(),
        lambda: TwoTensor(torch.ones(2), torch.ones(2)),
    ],
    ids=["no tensor", "sparse", "subclass"],
)
def test_what_cannot_be_stamped_is_checked_every_time(make):
    stamp, check, values = stamps.of_tensors(), Check(), (make(),)
    assert all(stamp.passes(check, values) for _ in range(3))
    assert check.runs == 3


def test_a_failure_is_never_remembered_as_a_pass():
    stamp, tensors = stamps.of_tensors(), (torch.ones(2),)
    assert not any(stamp.passes(Check(False), tensors) for _ in range(2))


@pytest.mark.parametrize("native", [True, False])
@torch.no_grad()
def test_a_replay_follows_changes_with_and_without_stamps(native, monkeypatch):
    if not native:
        monkeypatch.setattr(stamps.library, "load", lambda: None)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    fast, x = tq.compile(model, [tq.CUDAGraphRunner()]), torch.randn(3, 4)
    for change in (
        lambda: None,
        lambda: setattr(model[0].weight, "data", torch.randn(4, 4)),
        lambda: model[0].register_forward_hook(lambda _, args, out: -out),
    ):
        change()
        replays = fast.stats.replays
        torch.testing.assert_close([fast(x) for _ in range(4)], [model(x)] * 4)
        assert fast.stats.replays > replays
    snapshot = torch._lazy_clone(model[1].running_mean)
    before = snapshot.clone()
    fast(x)
    assert torch.equal(snapshot, before)
    assert not torch.equal(model[1].running_mean, before)
