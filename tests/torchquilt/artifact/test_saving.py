import base64
import copy
import functools
import importlib
import io
import json
import os
import pickle
import pickletools
import random
import subprocess
import sys
import textwrap
import threading
import types
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests import models
from tests.torchquilt.artifact import make_fixture, subjects
from tests.torchquilt.artifact.subjects import QUICK, Branching, Net, altered, members, saved
from torchquilt.artifact.archive import FORMAT_VERSION

ROOT = Path(__file__).parents[3]


def compiled(model, *args, transforms=QUICK, **kwargs):
    fast = tq.compile(model, transforms)
    fast(*args, **kwargs)
    return fast


def assert_replays_untraced(loaded, expected, *args, **kwargs):
    for _ in range(3):
        assert_close(loaded(*args, **kwargs), expected)
    assert (loaded.stats.traces, loaded.stats.fallbacks) == (0, 0)
    assert loaded.stats.replays > 0


def run_script(folder, name, source, **variables):
    (folder / name).write_text("import torch, torchquilt as tq\n" + textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-W", "error::UserWarning", name]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.rand(3, 4)


def test_library_models_run_in_a_process_with_no_compiler_and_no_cache(tmp_path):
    calls = {}
    for name in ("bert", "gpt2", "llama", "resnet"):
        model, make = models.MODELS[name](2)
        transforms = None if name == "llama" else [tq.ShareRepeats(), *QUICK]
        fast = compiled(model.eval(), transforms=transforms, **make())
        with warnings.catch_warnings(action="error", category=tq.QuiltWarning):
            fast.save(tmp_path / f"{name}.quilt")
        kwargs = make()
        calls[name] = kwargs, model(**kwargs)[0], [r.compiler for r in fast.regions.values()]
    assert "Inductor" in calls["llama"][2]
    torch.save(calls, tmp_path / "calls.pt")
    client = """
        from torchquilt.runners import stamps
        from torchquilt.runners.cpu.library import library
        torch.set_grad_enabled(False)
        for name, (kwargs, expected, compilers) in reversed(torch.load("calls.pt").items()):
            fast = tq.load(f"{name}.quilt")
            for _ in range(3):
                torch.testing.assert_close(fast(**kwargs)[0], expected)
            assert dict(fast.stats) == dict(
                traces=0, compiled_regions=0, captures=1, replays=2, fallbacks=0
            ), (name, fast.stats)
            assert [region.compiler for region in fast.regions.values()] == compilers
        assert library.load() is not None
        assert stamps.library.load() is not None
    """
    empty = str(tmp_path / "empty")
    run_script(tmp_path, "client.py", client, CXX="absent", PATH=empty, TORCHQUILT_CACHE_DIR=empty)


def test_a_scripts_own_classes_and_globals_travel_to_another_script(tmp_path):
    server = """
        import dataclasses
        GAIN = 3.0

        @dataclasses.dataclass
        class Config:
            width: int = 4

        def scaled(x):
            return x * GAIN

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.config, self.linear = Config(), torch.nn.Linear(4, 4)

            def forward(self, x):
                y = self.linear(x)
                torch._dynamo.graph_break()
                return scaled(y) + self.config.width

        model, x = Model().requires_grad_(False), torch.rand(2, 4)
        tq.aot_compile(model, [(x,)], []).save("model.quilt")
        tq.aot_compile(lambda x: scaled(model.linear(x)), [(x,)], []).save("function.quilt")
        torch.save((x, model(x)), "call.pt")
    """
    run_script(tmp_path, "server.py", server)
    x, expected = torch.load(tmp_path / "call.pt")
    loaded = tq.load(tmp_path / "model.quilt")
    with torch.enable_grad():
        function = tq.load(saved(tq.load(tmp_path / "function.quilt")))
        assert_close(function(x), expected - 4)
        function.original.__globals__["GAIN"] = 5.0
        assert not function.guard_check(x)
        copies = tq.load(saved(loaded)), copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))
        for each in (loaded, *copies):
            assert_close(each(x), expected)
            assert (each.stats.traces, each.stats.fallbacks, len(each.regions)) == (0, 0, 2)
    open_ended = tq.load(tmp_path / "model.quilt", on_miss="compile")
    assert_close(open_ended(x[:1]), expected[:1])
    assert (open_ended.stats.traces, open_ended.stats.fallbacks) == (2, 0)


def test_a_model_that_its_first_call_changed_is_pointed_out(x):
    class Caching(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4)
            return x + self.table

    with pytest.warns(tq.QuiltWarning, match="Call it once more"):
        saved(compiled(Caching(), x))
    loaded = tq.load(saved(tq.aot_compile(Caching(), [(x,)], QUICK)))
    assert_replays_untraced(loaded, x + torch.arange(4), x)


def test_a_loaded_model_shows_the_same_regions_masks_and_report(x, device):
    x = x.to(device)
    fast = compiled(
        Net().eval().to(device), x, transforms=[tq.SplitByModule(nn.Linear), tq.CUDAGraphRunner()]
    )
    loaded = tq.load(saved(fast))
    assert list(loaded.regions) == list(fast.regions) and len(fast.regions) > 2
    assert dict(loaded.pipeline[-1].static_masks) == dict(fast.pipeline[-1].static_masks)
    for ours, theirs in zip(loaded.regions.values(), fast.regions.values(), strict=True):
        assert (ours.structure, ours.source) == (theirs.structure, theirs.source)
        assert repr(ours.inputs) == repr(theirs.inputs)
        inputs = ours.example_inputs()
        assert_close(ours.graph_module(*inputs), theirs.graph_module(*inputs))
    assert loaded.explain().to_dict()["regions"] == fast.explain().to_dict()["regions"]
    assert_replays_untraced(loaded, fast.original(x), x)


def test_weights_keep_their_ties_layouts_and_shared_memory(x):
    model = Net().eval()
    flat = torch.rand(2_000_000)
    model.extra = {
        "head": flat[:10],
        "tail": flat[5:].view(-1, 5).t(),
        "expanded": torch.rand(3, 1).expand(3, 5),
        "channels_last": torch.rand(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "empty": torch.rand(0, 2),
        "flag": torch.tensor(True),
        "sparse": torch.eye(3).to_sparse(),
    }
    model.norm.bias.requires_grad_(False)
    data = saved(compiled(model, x))
    loaded = tq.load(data)
    assert loaded.second.weight is loaded.first.weight
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert_close(loaded.extra, model.extra, rtol=0, atol=0, check_stride=True)
    loaded.extra["head"][5] = 7
    assert loaded.extra["tail"][0, 0] == 7
    assert_close(tq.read_weights(data), {**model.state_dict(), "shift": model.shift})
    theirs = safetensors.torch.load(members(data)["weights.safetensors"])
    assert_close(theirs["first.weight"], model.first.weight)


def test_new_weights_are_used_after_loading(x):
    loaded, other = tq.load(saved(compiled(Net().eval(), x))), Net().eval()
    assert_replays_untraced(loaded, loaded.original(x), x)
    other.shift = loaded.shift
    loaded.load_state_dict(other.state_dict())
    assert_replays_untraced(loaded, other(x), x)


def test_a_file_without_weights_binds_to_a_model_of_the_same_tree(x):
    data, model = saved(compiled(Net().eval(), x), weights=False), Net().eval()
    assert "weights.safetensors" not in members(data)
    assert_replays_untraced(tq.load(data, model=model), model(x), x)
    with pytest.raises(tq.ArtifactError, match="model="):
        tq.load(data)
    with pytest.raises(tq.ArtifactError, match=r"first.weight is float32\[4, 4\].*\[5, 5\]"):
        tq.load(data, model=Net(5))
    model.norm = nn.LayerNorm(4)
    with pytest.raises(tq.ArtifactError, match=r"norm is .*BatchNorm1d.*LayerNorm"):
        tq.load(data, model=model)


@torch.enable_grad()
def test_training_is_saved_with_a_backward_that_never_ran_and_with_grads_in_place(x):
    model = Net()
    model(x).sum().backward()
    loaded = tq.load(saved(compiled(model, x)))
    model.zero_grad()
    for _ in range(4):
        for each in (model, loaded):
            each(x).sum().backward()
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close([p.grad for p in loaded.parameters()], [p.grad for p in model.parameters()])
    assert loaded.stats.traces == 0 and loaded.stats.replays > 0
    assert loaded.regions["g0.bwd.r0"].forward == ("g0.fwd.r0",)


def test_graph_breaks_are_saved_and_an_unseen_branch_runs_as_python(x):
    model = Branching()
    data = saved(compiled(model, x))
    first, second = tq.load(data), tq.load(data)
    assert_replays_untraced(first, model(x), x)
    del first
    assert_replays_untraced(second, model(x), x)
    assert second.guard_check(x) and not second.guard_check(x[:2])
    with pytest.raises(tq.GuardError, match=r"x: expected float32\[3, 4\].*got float32\[2, 4\]"):
        second(x[:2])
    with pytest.warns(tq.QuiltWarning, match="runs as Python"):
        assert_close(second(-x), model(-x))
    assert second.stats.traces == 0
    open_ended = tq.load(data, on_miss="compile")
    assert_close(open_ended(-x), model(-x))
    assert open_ended.stats.traces == 1


def test_a_break_that_cannot_be_saved_is_named_by_its_line(x):
    namespace = {}
    source = "def f(x):\n    y = x + 1\n    print(end='')\n    return y * 2"
    exec(compile(source, "nameless.py", "exec"), namespace)
    with pytest.raises(tq.ArtifactError, match=r"graph break at nameless.py:3"):
        saved(compiled(namespace["f"], x))


def test_closures_defaults_lambdas_and_local_classes_are_saved(x):
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.activation = nn.Linear(4, 4), lambda y: y.tanh() * 2

        def forward(self, x):
            return self.activation(self.linear(x))

    model, offset = Local(), torch.rand(4)

    def function(x, gain=3, *, power=2):
        return (model(x) * gain + offset) ** power

    for each in (model, function, model.forward, functools.partial(function, gain=2)):
        assert_replays_untraced(tq.load(saved(compiled(each, x))), each(x), x)


def test_a_model_that_cannot_be_pickled_points_to_the_way_out(x):
    model = Net().eval()
    model.lock = threading.Lock()
    fast = compiled(model, x)
    with pytest.raises(tq.ArtifactError, match="weights=False"):
        saved(fast)
    assert_replays_untraced(tq.load(saved(fast, weights=False), model=model), model(x), x)


def test_mutated_inputs_views_and_random_draws_are_as_in_eager(x):
    def function(a, b):
        a.add_(1)
        return a[0], b * torch.rand_like(b) * random.random()

    loaded = tq.load(saved(compiled(function, x.clone(), x.clone())))
    for overlapping in (False, False, False, True):
        results = []
        for each in (function, loaded):
            torch.manual_seed(1), random.seed(1)
            a = x.clone()
            with warnings.catch_warnings(action="ignore", category=tq.QuiltWarning):
                results.append((each(a, a[:] if overlapping else x), a))
            assert results[-1][0][0]._base is a
        assert_close(*results)
    assert loaded.stats.replays > 0


def test_control_flow_constants_and_custom_ops_are_saved(x):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (subjects.uses_triple(x),))

    loaded = tq.load(saved(compiled(function, x)))
    for each in (x, -x):
        assert_close(loaded(each), function(each))
    assert loaded.stats.traces == 0


def test_dynamic_sizes_and_buckets_are_saved():
    model = Net().eval()
    buckets = tq.Buckets("x", dim=0, sizes=[8])
    fast = compiled(model, torch.rand(3, 4), transforms=[buckets, *QUICK])
    loaded = tq.load(saved(tq.load(saved(fast))))
    for size in (2, 5, 7, 6):
        x = torch.rand(size, 4)
        assert_close(loaded(x), model(x))
    assert (loaded.stats.traces, loaded.stats.captures) == (0, 1)
    region = loaded.regions["g0.inf.r0"]
    assert region.structure == fast.regions["g0.inf.r0"].structure
    assert region.graph_module(*region.example_inputs())[0].shape == (3, 4)


@pytest.mark.parametrize("kind", ["function", "closure", "unpicklable"])
def test_a_plugins_callable_is_saved_or_made_again(x, kind):
    def make(region):
        inner, lock = region.callable, threading.Lock() if kind == "unpicklable" else None
        if kind == "function":
            tq.replace_callable(region, subjects.doubled)
        else:
            region.callable = lambda *args: [inner(*args)[0] * 2, lock][:1]

    fast = compiled(lambda x: x.clone(), x, transforms=[subjects.Outside(make), *QUICK])
    assert_replays_untraced(tq.load(saved(fast)), x * 2, x)


def test_code_with_no_stored_form_is_compiled_again_from_the_graph(x):
    def lock_in(region):
        inner, lock = region.callable, threading.Lock()
        region.callable = lambda *args: lock and inner(*args)

    model, transforms = Net().eval(), [tq.Inductor(), subjects.Outside(lock_in), *QUICK]
    loaded = tq.load(saved(compiled(model, x, transforms=transforms)))
    assert loaded.regions["g0.inf.r0"].compiler == "Inductor"
    assert_replays_untraced(loaded, model(x), x)


def test_a_tensor_subclass_is_traced_again_with_a_warning(x):
    from torch.testing._internal.two_tensor import TwoTensor

    model, pair = nn.Linear(4, 4), TwoTensor(x, x + 1)
    with pytest.warns(tq.QuiltWarning, match="traced again.*subclass"):
        data = saved(compiled(model, pair))
    with pytest.warns(tq.QuiltWarning, match="subclass"):
        assert_close(tq.load(data)(pair).b, model(x + 1))


def test_a_loaded_graph_returns_a_tensor_subclass_whole(x):
    from torch.testing._internal.two_tensor import TwoTensor

    loaded = tq.load(saved(compiled(lambda x: TwoTensor(x + 1, x + 2), x)))
    assert_close((loaded(x).a, loaded(x).b), (x + 1, x + 2))
    assert loaded.stats.traces == 0


def test_generate_runs_on_a_loaded_model():
    model, make = models.llama(1)
    options = {**make(), "use_cache": True, "max_new_tokens": 4, "do_sample": False}
    fast = tq.compile(model.eval(), QUICK)
    fast.generate(**options)
    loaded = tq.load(saved(fast))
    assert_close(loaded.generate(**options), model.generate(**options))
    assert (loaded.stats.traces, loaded.stats.fallbacks) == (0, 0)


def test_no_pickle_in_a_file_names_our_classes(x):
    contents = members(saved(compiled(Net().eval(), x)))
    texts = [frame["code"] for frame in json.loads(contents["frames.json"])["frames"]]
    texts += [g["autograd"][1] for g in json.loads(contents["graphs.json"])["graphs"].values()]
    for data in (contents["model.pickle"], *map(base64.b64decode, texts)):
        words = [word for _, word, _ in pickletools.genops(io.BytesIO(data)) if type(word) is str]
        assert words and not [word for word in words if word.startswith("torchquilt.")]


@pytest.mark.parametrize(
    ("field", "value", "here"),
    [
        ("torch_version", "2.3.0", torch.__version__),
        ("python_version", "3.9.1", sys.version.split()[0]),
        ("cpu_features", ["avx1024"], ""),
    ],
)
def test_another_machines_code_is_not_run_and_the_model_is_rebuilt(x, field, value, here):
    model = Net().eval()
    ruined = dict.fromkeys(["native.json", "graphs.json", "frames.json"], b"not read")
    data = altered(saved(compiled(model, x)), ruined, **{field: value})
    with pytest.warns(tq.QuiltWarning, match=r"2\.3\.0|3\.9\.1|avx1024") as caught:
        loaded = tq.load(data)
    assert here in str(caught[0].message)
    assert_close(loaded(x), model(x))
    assert loaded.stats.traces == 1
    with pytest.raises(tq.ArtifactError, match=r"2\.3\.0|3\.9\.1|avx1024"):
        tq.load(altered(data, {"model.pickle": b"cgone\nModel\n."}))
    assert_close(tq.read_weights(data)["first.weight"], model.first.weight)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_format_version_opens(version):
    model, x = make_fixture.model(), torch.rand(2, 4)
    path = make_fixture.PATH.with_name(f"version{version}.quilt")
    assert tq.read_manifest(path)["format_version"] == version
    assert_close(tq.read_weights(path), dict(model.state_dict()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = tq.load(path)
    assert_close(loaded(x), model(x))
    assert loaded.stats.traces == sum("rebuilt" in str(each.message) for each in caught)
    assert loaded.original[0].weight is loaded.original[2].weight


SOURCE = """
import dataclasses, torch, torchquilt as tq

class Model(torch.nn.Module):
    def forward(self, x):
        y = self.inner(x)
        print(end="")
        return y * 2

    def inner(self, x):
        return x + 1

@dataclasses.dataclass(frozen=True)
class Pass(tq.Transform):
    stage = tq.Stage.REWRITE

    def apply(self, program):
        return program
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def rewrite(source):
        (tmp_path / "edited_model.py").write_text(source)
        if "edited_model" in sys.modules:
            return importlib.reload(sys.modules["edited_model"])
        return importlib.import_module("edited_model")

    yield rewrite
    sys.modules.pop("edited_model", None)


def test_changed_source_is_noticed_at_load_and_moved_lines_are_not(x, edit):
    module = edit(SOURCE)
    fast = compiled(module.Model(), x, transforms=[module.Pass(), *QUICK])
    data = saved(fast)
    assert {"Model.forward", "Model.inner"} <= {source.name for source in fast.source_info()}
    assert tq.load(data).source_info() == fast.source_info()
    edit("# a comment\n" + SOURCE)
    assert_replays_untraced(tq.load(data), (x + 1) * 2, x)
    edit(SOURCE.replace("x + 1", "x + 5"))
    with pytest.raises(tq.ArtifactError, match=r"Model.inner .*edited_model.py:10.* changed"):
        tq.load(data)
    with pytest.warns(tq.QuiltWarning, match="changed"):
        assert_close(tq.load(data, on_miss="compile")(x), (x + 5) * 2)
    edit(SOURCE.replace("return program", "return program or None"))
    with pytest.raises(tq.ArtifactError, match=r"the pass Pass\(\) has changed"):
        tq.load(data)
    del edit(SOURCE).Pass
    with pytest.raises(tq.ArtifactError, match=r"Pass\(\), from edited_model.*plugin"):
        tq.load(data)


@torch.no_grad()
def test_a_model_with_a_parametrized_weight_saves_and_loads(tmp_path):
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), torch.randn(2, 4)
    compiled(model, x).save(tmp_path / "model.quilt")
    assert_replays_untraced(tq.load(tmp_path / "model.quilt"), model(x), x)


def scaled(module, x, by=2):
    return nn.Linear.forward(module, x) * by


def around(module, x, inner):
    return inner(x) + 1


@pytest.mark.parametrize(
    "method",
    [
        lambda layer: scaled,
        lambda layer: functools.partial(scaled, by=3),
        lambda layer: functools.partial(around, inner=layer.forward),
    ],
    ids=["function", "partial", "wrapper"],
)
def test_a_method_that_was_attached_to_a_module_is_saved(x, method):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].forward = types.MethodType(method(model[0]), model[0])
    loaded = tq.load(saved(tq.compile(model, QUICK)))
    assert loaded.original[0].forward.__self__ is loaded.original[0]
    assert_close(loaded(x), model(x))


def test_reading_weights_says_which_need_the_pickle():
    model = nn.Linear(4, 4)
    model.register_buffer("links", torch.eye(4).to_sparse())
    data = saved(tq.compile(model))
    with pytest.warns(tq.QuiltWarning, match="links"):
        assert set(tq.read_weights(data)) == {"weight", "bias"}
    assert_close(tq.load(data).state_dict()["links"], model.links)
