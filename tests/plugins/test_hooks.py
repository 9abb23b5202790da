"""Finding plugins, naming their passes, and calling their hooks."""

import sys
import warnings
from dataclasses import dataclass

import pytest
import torch

import torchquilt as tq
from torchquilt.plugins import discovery, registry
from torchquilt.runners.cpu.driver import CpuDriver


@pytest.fixture(autouse=True)
def _own_plugins(monkeypatch):
    monkeypatch.setattr(discovery, "PLUGINS", discovery.Plugins())
    monkeypatch.delenv(discovery.DISABLE, raising=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, source):
        module = package.replace("-", "_")
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[torchquilt]\n{package[6:]} = {module}\n")

    yield install
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def offering(name, body="return tq.ReplacePattern('sin', lambda x: x * 0).apply(program)"):
    return f"""
import torchquilt as tq

class Theirs(tq.Transform):
    stage = tq.Stage.REWRITE
    def apply(self, program):
        {body}

@tq.hookimpl
def register_transforms():
    return {{{name!r}: Theirs}}
"""


def model(x):
    return x.sin().erf() + 1


X = torch.tensor([0.5, 1.0])


def test_an_installed_pass_runs_only_when_it_is_listed(install):
    install("quilt-zero", offering("zero_sines"))
    torch.testing.assert_close(tq.compile(model, ["CUDAGraphRunner"])(X), model(X))
    torch.testing.assert_close(tq.compile(model, ["ZeroSines"])(X), torch.ones(2))
    own, theirs = tq.installed_plugins()
    assert {"Inductor", "SplitAt", "Buckets"} < set(own.passes)
    assert (theirs.name, theirs.version, theirs.package) == ("zero", "1.2", "quilt-zero")
    assert (theirs.passes, theirs.hooks) == (("zero_sines",), ("register_transforms",))


def test_a_plugin_that_fails_to_import_is_named_and_the_others_load(install):
    install("quilt-broken", "import a_module_that_is_missing")
    install("quilt-zero", offering("zero"))
    with pytest.warns(tq.QuiltWarning, match="quilt-broken.*a_module_that_is_missing"):
        assert len(registry.pipeline_of(["zero"])) == 1
    assert [bool(each.error) for each in tq.installed_plugins()] == [False, True, False]
    with pytest.raises(tq.QuiltError, match=r"No pass .* broken .* failed to load"):
        tq.compile(model, ["its_pass"])


def test_a_variable_turns_loading_off(install, monkeypatch):
    install("quilt-broken", "raise SystemExit")
    monkeypatch.setenv("TORCHQUILT_DISABLE_PLUGINS", "1")
    assert [each.name for each in tq.installed_plugins()] == ["torchquilt"]
    assert repr(registry.pipeline_of(["inductor"])) == "Pipeline([Inductor()])"


def test_a_name_claimed_twice_is_an_error_only_when_it_is_used(install):
    install("quilt-one", offering("fuse"))
    install("quilt-two", offering("Fuse"))
    install("quilt-three", offering("inductor"))
    assert isinstance(registry.pipeline_of(None)[1], tq.Inductor)
    assert type(registry.pipeline_of(["two:fuse"])[0]).__module__ == "quilt_two"
    with pytest.raises(tq.QuiltError, match=r"quilt-one.*quilt-two.*'one:fuse' or 'two:fuse'"):
        tq.compile(model, ["fuse"])
    with pytest.raises(tq.QuiltError, match=r"quilt-three.* and torchquilt"):
        tq.compile(model, ["inductor"])


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(tq.QuiltError, match="Did you mean 'ShareRepeats'"):
        tq.compile(model, ["share_repeat"])


def test_a_failing_pass_names_its_distribution(install):
    install("quilt-bad", offering("bad", "raise ValueError('boom')"))
    with pytest.raises(tq.TransformError, match=r"Theirs \(from quilt-bad.* g0 at quilt_bad.py:7"):
        tq.compile(model, ["bad"])(X)


def test_a_cell_that_runs_again_replaces_its_plugin():
    for factor in (2, 3):

        @dataclass(frozen=True)
        class Scale(tq.Transform):
            stage = tq.Stage.REWRITE
            by: int = factor

            def apply(self, program):
                return tq.ReplacePattern("sin", lambda x: x * self.by).apply(program)

        @tq.register_plugin
        class Cell:
            @tq.hookimpl
            def register_transforms(self, cls=Scale):
                return {"scale": cls}

        torch.testing.assert_close(tq.compile(torch.sin, ["scale"])(X), X * factor)
    torch.testing.assert_close(tq.compile(torch.sin, [("scale", {"by": 5})])(X), X * 5)
    tq.unregister_plugin(Cell)
    assert len(tq.installed_plugins()) == 1


def test_a_misspelt_hook_is_refused_and_replaces_nothing():
    def register_transforms():
        return {"quiet": tq.transform(lambda program: program)}

    tq.register_plugin(tq.hookimpl(register_transforms), "mine")
    for plugin, message in [
        (
            type("P", (), {"on_captured": tq.hookimpl(lambda self: None)}),
            "unknown hook 'on_captured'",
        ),
        (type("P", (), {"on_capture": tq.hookimpl(lambda self, graph: None)}), "graph"),
        (object(), "has no hooks"),
    ]:
        with pytest.raises(tq.QuiltError, match=message):
            tq.register_plugin(plugin, "mine")
    assert len(registry.pipeline_of(["quiet"])) == 1


class Listener:
    def __init__(self):
        self.heard = []

    @tq.hookimpl
    def before_transform(self, transform, program):
        self.heard.append(f"before {transform.name} {program.name}")

    @tq.hookimpl
    def after_transform(self, program):
        self.heard.append(f"after {program.history[-1].transform}")

    @tq.hookimpl
    def on_capture(self, capture):
        self.heard.append("capture")

    @tq.hookimpl
    def on_fallback(self, fallback):
        self.heard.append("fallback")

    @tq.hookimpl
    def capture_veto(self, node):
        self.heard.append("asked")
        return "erf is shy" if node.target is torch.ops.aten.erf.default else None


def test_hooks_hear_of_compiling_and_never_of_a_replay():
    listener = tq.register_plugin(Listener())
    fast = tq.compile(model, [tq.CUDAGraphRunner()])
    for _ in range(3):
        fast(X)
    assert [each for each in listener.heard if each != "asked"] == [
        *("before CUDAGraphRunner g0.inf", "after CUDAGraphRunner", "capture", "capture")
    ]
    assert "erf is shy (plugin Listener)" in str(fast.explain())
    listener.heard.clear()
    replays = fast.stats.replays
    torch.testing.assert_close(fast(X), model(X))
    assert (listener.heard, fast.stats.replays) == ([], replays + 2)


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_a_fallback_is_announced_once():
    class Refusing(tq.CUDAGraphRunner):
        def capture(self, region, args, static_mask):
            return None

    listener = tq.register_plugin(Listener())
    fast = tq.compile(torch.sin, [Refusing()])
    for _ in range(4):
        fast(X)
    assert listener.heard.count("fallback") == 1 < fast.stats.fallbacks


def test_a_hook_that_raises_is_warned_of_and_changes_no_result():
    tq.register_plugin(type("Clumsy", (), {"after_transform": tq.hookimpl(lambda self: 1 / 0)}))
    with pytest.warns(tq.QuiltWarning, match="Clumsy failed in after_transform"):
        torch.testing.assert_close(tq.compile(model, [tq.SplitAt("erf")])(X), model(X))


def test_a_driver_takes_over_a_device_only_when_registered_by_hand(install):
    class Counting(CpuDriver):
        def record(self, *args):
            recorded.append(args)
            return super().record(*args)

    def capture():
        with warnings.catch_warnings():
            warnings.simplefilter("error", tq.QuiltWarning)
            fast = tq.compile(model, [tq.CUDAGraphRunner()])
            for _ in range(3):
                torch.testing.assert_close(fast(X), model(X))
        return fast.stats.captures

    source = (
        "import torchquilt as tq\n@tq.hookimpl\ndef register_graph_drivers(): return {'cpu': 0}"
    )
    install("quilt-grab", source)
    recorded = []
    assert (capture(), len(recorded)) == (1, 0)
    hooks = {"register_graph_drivers": tq.hookimpl(lambda self: {"cpu": Counting})}
    tq.register_plugin(type("One", (), hooks))
    assert (capture(), len(recorded)) == (1, 1)
    tq.register_plugin(type("Two", (), hooks))
    with pytest.raises(tq.QuiltError, match="One and Two each register a driver for 'cpu'"):
        capture()


@pytest.mark.parametrize(("answer", "traces"), [(lambda x: [(x, 0)], 1), (lambda x: None, 2)])
def test_sizes_that_a_plugin_names_are_dynamic_from_the_first_call(answer, traces):
    class Sizes:
        @tq.hookimpl
        def dynamic_sizes(self, arguments):
            return answer(arguments["x"])

    tq.register_plugin(Sizes())
    fast = tq.compile(model, [])
    for x in map(torch.randn, (3, 4, 5)):
        torch.testing.assert_close(fast(x), model(x))
        assert not vars(x)
    assert fast.stats.traces == traces
