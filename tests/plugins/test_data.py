"""Transforms go to JSON and back."""

import functools
import json
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import torchquilt as tq
from torchquilt.plugins.data import from_data, to_data
from torchquilt.regions.canonical import canonical


@dataclass(frozen=True)
class Anything(tq.Transform):
    stage = tq.Stage.WRAP
    value: object = None

    def apply(self, program):
        return program


class Keeps(Anything):
    def __init__(self, size, **options):
        vars(self).update(size=size, _options=options)


class Renames(Anything):
    def __init__(self, scale=1):
        vars(self).update(factor=scale)


@tq.transform(tq.Stage.PARTITION, runs_before=["SplitAt"])
def decorated(program, level=0):
    return program


def pattern(x):
    return x.sin()


def through_json(transform):
    return from_data(json.loads(json.dumps(to_data(transform), allow_nan=False)))


def test_every_built_in_comes_back_from_json_and_from_pickle():
    needs = {
        "SplitAt": (torch.ops.aten.mm.default, F.softmax, "relu"),
        "SplitByModule": (torch.nn.Linear, "layers.*"),
        "ReplacePattern": (pattern, torch.ops.aten.cos),
        "CastRegions": ("g0.*",),
    }
    made = [tq.Buckets("x", sizes=[2, 4]), decorated(level=2), tq.FxPass(pattern)]
    names = [name for name in tq.installed_plugins()[0].passes if name != "Buckets"]
    made += [getattr(tq, name)(*needs.get(name, ())) for name in names]
    made.sort(key=lambda each: each.stage)
    pipeline = tq.Pipeline(made[:3], made[3:])
    for twin in (through_json(pipeline), pickle.loads(pickle.dumps(pipeline))):
        assert repr(twin) == repr(pipeline)
        assert list(map(canonical, twin)) == list(map(canonical, pipeline))


@pytest.mark.parametrize(
    "value",
    [
        {(1, 2): [torch.float16, torch.device("cpu"), torch.channels_last], "name": "call"},
        (float("inf"), frozenset({1, 2}), range(3), tq.Stage.WRAP, Anything(1), torch.Tensor.add),
        [torch.Size([2]), slice(1, None), 1j, {3}],
    ],
)
def test_options_keep_their_types(value):
    assert repr(through_json(Anything(value))) == repr(Anything(value))


def test_a_partial_comes_back():
    twin = through_json(Anything(functools.partial(F.gelu, approximate="tanh"))).value
    assert (twin.func, twin.keywords) == (F.gelu, {"approximate": "tanh"})


def test_what_has_no_name_is_reported():
    pipeline = tq.Pipeline([tq.ReplacePattern(F.gelu, lambda x: x)])
    (problem,) = to_data(pipeline)["unnamed"]
    assert "ReplacePattern's option replacement: <lambda>" in problem
    with pytest.raises(tq.ArtifactError, match="top level of a module"):
        through_json(pipeline)


def test_a_missing_plugin_is_named_and_a_moved_class_is_found_by_its_registered_name():
    data = {**to_data(tq.CheckNaN(inf=True)), "class": "quilt_gone:Check"}
    assert from_data(data) == tq.CheckNaN(inf=True)
    with pytest.raises(tq.ArtifactError, match=r"CheckNaN\(inf=True\), from gone, .*install"):
        from_data({**data, "registered": "gone:Check"})


def test_a_plain_class_is_saved_only_if_it_keeps_its_options_by_name():
    assert through_json(Keeps(2, mode="a")).options() == {"size": 2, "mode": "a"}
    with pytest.raises(tq.ArtifactError, match=r"keep as self\.scale"):
        through_json(Renames(3))
