"""However a model's work is reached, it is compiled, or a warning says how to have it compiled."""

import copy
import functools
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")
X, RUNNER = torch.tensor([[1.0, -2.0]]), ["CUDAGraphRunner"]


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head, self.loss = nn.Linear(2, 2), nn.Linear(2, 1), nn.MSELoss()

    def forward(self, x):
        return self.net(x).tanh()

    def training_step(self, batch, scale=1):
        return self.head(self.net(batch)).square().mean() * scale

    @torch.no_grad()
    def encode(self, batch):
        return self.net(batch).relu()

    def predict(self, x):
        return self.head(self(x))

    def embed_first(self, x):
        return self(self.net(x))

    def score(self, x):
        return self.loss(x, -x) + self.net.bias

    def branch(self, x):
        y = self.net(x)
        return self.head(y) if y.sum() > 0 else -y

    @staticmethod
    def helper(x):
        return x


def loss_and_gradient(model, run):
    loss = run(model).sum()
    return loss, torch.autograd.grad(loss, model.net.weight)


@pytest.mark.parametrize(
    "wrapped", [lambda f: f, functools.partial, lambda f: lambda x: f(x), torch.enable_grad()]
)
def test_a_compiled_forward_can_be_assigned(wrapped):
    model = Task()
    plain = copy.deepcopy(model)
    model.forward = fast = tq.compile(wrapped(model.forward), RUNNER)
    for _ in range(4):
        assert_close(*(loss_and_gradient(each, lambda m: m(X)) for each in (model, plain)))
    assert fast.stats.traces == 1 and fast.stats.replays > 0
    assert model.forward is fast and isinstance(fast, tq.Compiled)
    assert list(dict(model.named_modules())) == list(dict(plain.named_modules()))


def test_an_assigned_forward_keeps_the_signature_and_the_hooks_and_can_be_taken_off():
    model = nn.Sequential(nn.Linear(2, 2))
    model.register_forward_hook(lambda _, args, output: output + 1)
    wanted, signature = model(X), inspect.signature(model.forward)
    model.forward = fast = tq.compile(model.forward, [])
    assert_close([model(X), tq.compile(model, [])(X)], [wanted] * 2)
    assert inspect.signature(model.forward) == signature
    del model.forward
    assert_close(model(X.expand(3, 2))[:1], wanted)
    assert fast.stats.traces == 1


def saved_and_loaded(fast):
    fast.save(file := io.BytesIO())
    return tq.load(file.getvalue())


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_model_with_an_assigned_forward_runs_its_own_weights(duplicate):
    model = Task()
    model.forward = tq.compile(model.forward, [])
    wanted, twin = model(X), duplicate(model)
    twin.net.bias.data += 1
    assert_close([model(X), twin(X)], [wanted, Task.forward(twin, X)])
    assert twin.forward.original.__self__ is twin and twin.forward.regions
    assert_close(saved_and_loaded(model.forward)(X), wanted)


def test_a_compiled_function_is_still_a_module():
    fast = tq.compile(lambda x: x.sin(), [])
    stack, holder = nn.Sequential(nn.Identity(), fast).eval(), Task()
    holder.activation = fast
    assert holder.get_submodule("activation") is fast and not fast.training
    assert_close([stack(X), tq.compile(stack, [], fullgraph=True)(X)], [X.sin()] * 2)


def test_named_methods_are_compiled_and_replayed_beside_forward():
    model = Task()
    fast = tq.compile(model, RUNNER, methods=["training_step", "encode"])
    for _ in range(4):
        for run in (lambda m: m.training_step(X, scale=2), lambda m: m(X)):
            assert_close(loss_and_gradient(fast, run), loss_and_gradient(model, run))
        before = fast.stats.replays
        assert_close(fast.encode(X), model.encode(X))
    assert (fast.stats.traces, fast.stats.replays) == (3, before + 1)
    assert fast._scope.traces == []
    assert inspect.signature(fast.training_step) == inspect.signature(model.training_step)
    names = {port.name for port in fast.regions["g0.fwd.r0"].inputs}
    assert {"batch", "net.weight"} <= names


def test_a_compiled_method_follows_changes_to_the_model_and_its_class(monkeypatch):
    model = Task()
    fast = tq.compile(model, [], methods=["predict", "branch"])
    changes = [
        lambda: None,
        lambda: setattr(model, "net", nn.Tanh()),
        lambda: monkeypatch.setattr(Task, "predict", lambda self, x: -self(x)),
    ]
    for change in changes:
        change()
        for x in (X, -X):
            assert_close([fast.predict(x), fast.branch(x)], [model.predict(x), model.branch(x)])
    old = fast.forward
    fast.forward = lambda x: old(x) * 2
    assert_close(fast.predict(X), model.predict(X) * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, saved_and_loaded])
def test_compiled_methods_travel_with_their_traces(duplicate):
    fast = tq.compile(Task(), RUNNER, methods="encode")
    wanted, twin = fast.encode(X), duplicate(fast)
    assert_close([twin.encode(X) for _ in range(3)], [wanted] * 3)
    assert twin.stats.traces == 0 and twin.stats.replays > 0
    if duplicate is saved_and_loaded:
        with pytest.raises(tq.GuardError, match="batch: expected float32"):
            twin.encode(X[0])


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (["encoed"], "Task has no such method"),
        (["net"], r"tq.compile\(model.net\)"),
        (["helper"], "ordinary methods"),
        ([Task.encode], "takes names"),
        (3, "takes names"),
    ],
)
def test_what_is_no_method_is_refused(methods, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.compile(Task(), methods=methods)
    with pytest.raises(tq.QuiltError, match=r"needs a torch\.nn\.Module"):
        tq.compile(torch.sin, methods=methods)


@pytest.mark.parametrize("name", ["training_step", "encode"])
def test_a_method_that_runs_layers_with_nothing_compiled_warns_once(name):
    fast = tq.compile(Task(), [])
    fast(X)
    method, wanted = getattr(fast, name), getattr(fast.original, name)(X)
    with pytest.warns(tq.QuiltWarning, match=rf"Task.{name} runs net .* methods=\['{name}'\]"):
        assert_close(method(X), wanted)
    assert_close([method(X), getattr(fast, name)(X)], [wanted] * 2)
    assert sys.getprofile() is None


def test_a_method_that_reaches_forward_or_runs_no_layer_does_not_warn():
    fast = tq.compile(Task(), [])
    for name in ("predict", "embed_first", "score"):
        assert_close(getattr(fast, name)(X), getattr(fast.original, name)(X))
    with pytest.raises(TypeError):
        fast.training_step()
    assert (sys.getprofile(), fast.stats.fallbacks) == (None, 0)


def test_the_torch_compile_backend_shows_its_regions_and_explains_itself():
    backend, model = tq.backend(RUNNER), Task().requires_grad_(False)
    fast = torch.compile(model.branch, backend=backend)
    for _ in range(3):
        assert_close(fast(X), model.branch(X))
    assert list(backend.regions) == ["g0.inf.r0", "g1.inf.r0"]
    assert backend.stats.replays == 4
    line = Task.branch.__code__.co_firstlineno + 2
    assert f"test_methods.py:{line}" in str(backend.explain())
