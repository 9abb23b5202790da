"""Double backward, gradients of returned tensors, and backwards in turn, all as in eager."""

import copy
import functools
import gc
import io
import itertools
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests import models
from tests.torchquilt.test_gradients import WithAuxiliaryLoss, replayed

pytestmark = pytest.mark.filterwarnings("ignore:.*runs again in eager:torchquilt.QuiltWarning")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x + 2


LAYERS = {
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(4),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "custom backward": lambda: Calls(lambda x: Cube.apply(x) + Exp.apply(x)),
    "checkpoint": lambda: Calls(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "graph break": lambda: Calls(broken),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_trains_as_in_eager(name, device):
    model = nn.Sequential(nn.Linear(4, 4), LAYERS[name](), nn.Tanh(), nn.Linear(4, 1)).to(device)
    fast = tq.compile(copy.deepcopy(model), [tq.CUDAGraphRunner()])

    def step(run, seed):
        torch.manual_seed(seed)
        run.zero_grad()
        x = torch.randn(5, 4, device=device, requires_grad=True)
        loss = run(x).sum()
        if seed >= 2:  # after ordinary steps, as with a lazy penalty
            [slope] = torch.autograd.grad(loss, x, create_graph=True)
            loss = loss + slope.square().sum()
        loss.backward()
        gradients = [p.grad for p in run.parameters()]
        return loss, x.grad, gradients, run.state_dict(), torch.rand(2, device=device)

    for seed in range(4):
        assert_close(step(fast, seed), step(model, seed), rtol=1e-4, atol=1e-4)
    assert fast.stats.replays


def test_forces_from_an_energy_can_be_trained_under_autocast_and_in_shared_blocks():
    blocks = (nn.Sequential(nn.Linear(3, 3), nn.SiLU()) for _ in range(3))
    energy = nn.Sequential(*blocks)

    def forces(positions):
        return torch.autograd.grad(energy(positions).sum(), positions, create_graph=True)[0]

    def gradients(run):
        with torch.autocast("cpu"):
            loss = run(x).square().sum()
        return torch.autograd.grad(loss, list(energy.parameters()))

    x = torch.randn(5, 3, requires_grad=True)
    fast = tq.compile(forces, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    assert_close(gradients(fast), gradients(forces), rtol=0.02, atol=1e-3)


def test_a_function_that_is_differentiable_once_stays_so():
    class Once(Exp):
        backward = staticmethod(torch.autograd.function.once_differentiable(Exp.backward))

    w, fast = torch.ones(2, requires_grad=True), replayed(lambda w: Once.apply(w).sum())
    assert_close(torch.autograd.grad(fast(w), w)[0], w.exp())
    with pytest.raises(tq.QuiltError, match="once_differentiable"):
        torch.autograd.grad(fast(w), w, create_graph=True)


def test_higher_derivatives_pass_through_views_and_written_inputs():
    def function(x, w):
        h = (x.mul_(w) * w).sin()
        return h[:2], h[1:]

    fast, w = replayed(function), torch.randn(3, dtype=torch.float64, requires_grad=True)

    def with_its_input(w):
        x = w.cos() + 1
        return *fast(x, w), x

    assert torch.autograd.gradgradcheck(with_its_input, w)


def test_running_again_says_so_and_refuses_an_input_that_has_changed():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    fast = replayed(lambda x: (x + w).exp().sum())
    with pytest.warns(tq.QuiltWarning, match="create_graph=True"):
        torch.autograd.grad(fast(x), w, create_graph=True)
    loss = fast(x)
    x.add_(1)
    with pytest.raises(tq.QuiltError, match="x was changed in place"):
        torch.autograd.grad(loss, w, create_graph=True)


def test_ordinary_training_keeps_no_large_activation_for_it():
    w = torch.ones(2**19, requires_grad=True)
    fast = tq.compile(lambda h: (h + 1).sum(), [])
    fast(w * 2).backward()
    storage = weakref.ref((hidden := w * 2).untyped_storage())
    loss = fast(hidden)
    del hidden
    assert storage() is None
    with pytest.raises(tq.QuiltError, match="repeat this step"):
        torch.autograd.grad(loss, w, create_graph=True)
    assert_close(torch.autograd.grad(fast(w * 2), w, create_graph=True)[0], w.detach() * 2)


def test_a_result_that_is_added_to_its_input_leaves_no_cycle():
    w = torch.ones(2, requires_grad=True)
    fast = tq.compile(lambda h: (h + 1, (h + 1).sum()), [])
    fast(w * 2)[1].backward()
    gc.collect()
    x = w * 2
    x += fast(x)[1]
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None


STEPS = {
    "mul": lambda a, b: a * b,
    "add": lambda a, b: a + b,
    "sin": lambda a, b: a.sin(),
    "view": lambda a, b: (a * b).view(2, 2).t().flatten(),
    "in place": lambda a, b: (a + b).view(2, 2).relu_().view(4),
    "detach": lambda a, b: a.detach() * b,
    "auxiliary": lambda a, b: WithAuxiliaryLoss.apply(a, (b * 2).sum()) * b,
}
WATCHES = ["nothing", "retain_grad", "hook", "hook on a dropped tensor", "autograd.grad"]
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9), st.integers(0, 9))


def watched_gradients(run, watches, weights):
    outputs, seen = list(run(*weights)), {}
    loss = outputs[-1].square().sum() + outputs[0].sum()

    def hook(i):
        return lambda gradient: seen.setdefault(i, gradient.clone()) * 2

    for i, watch in enumerate(watches):
        if watch == "retain_grad":
            outputs[i].retain_grad()
        elif watch.startswith("hook"):
            outputs[i].register_hook(hook(i))
            outputs[i] = None if "dropped" in watch else outputs[i]
    asked = [outputs[i] for i, watch in enumerate(watches) if watch == "autograd.grad"]
    found = torch.autograd.grad(loss, [*asked, *weights], allow_unused=True)
    return found, seen, [outputs[i].grad for i, w in enumerate(watches) if w == "retain_grad"]


@settings(max_examples=15)
@given(st.lists(steps, min_size=4, max_size=6), st.randoms(use_true_random=False))
def test_a_returned_tensor_gets_its_whole_gradient(program, rng):
    def function(*weights):
        values = list(weights)
        for name, a, b in program:
            values.append(STEPS[name](values[-1 - a % 2], values[b % len(values)]))
        return values[-4:]

    weights = [torch.randn(4, requires_grad=True) for _ in range(2)]
    fast = replayed(function)
    for _ in range(6):
        watches = rng.choices(WATCHES, k=4)
        assert_close(*(watched_gradients(run, watches, weights) for run in (fast, function)))


def test_returned_views_keep_their_base():
    def function(w):
        hidden = w.sin()
        both = hidden * w
        return hidden, both, both[:2], both[1:]

    def gradients(run):
        hidden, both, first, second = run(w)
        hidden.retain_grad()
        first.mul_(3)
        return torch.autograd.grad(second.sum(), [w, both]), hidden.grad

    w = torch.randn(3, requires_grad=True)
    assert_close(gradients(replayed(function)), gradients(function))


def test_hidden_states_of_a_transformer_have_gradients_and_cost_no_fallback_unwatched():
    model, make = models.llama(3)
    fast = tq.compile(model.train(), [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    given = make() | {"output_hidden_states": True, "use_cache": False}

    def gradients(run, watched):
        out = run(**given)
        asked = [*out.hidden_states] if watched else []
        return torch.autograd.grad(out.logits.square().sum(), [*asked, *model.parameters()])

    for watched in False, False, True:
        assert fast.stats.fallbacks == 0
        assert_close(gradients(fast, watched), gradients(model, watched), rtol=1e-4, atol=1e-4)


def test_a_loaded_model_refuses_what_it_cannot_run_again():
    def function(w):
        return (hidden := w.sin()), hidden * 3

    w, file = torch.ones(2, requires_grad=True), io.BytesIO()
    fast = replayed(function)
    fast(w)
    fast.save(file)
    hidden, out = tq.load(file.getvalue())(w)
    with pytest.raises(tq.QuiltError, match="loaded or copied"):
        torch.autograd.grad(out.sum(), hidden)


def test_outputs_that_share_nothing_are_backpropagated_in_turn():
    def function(a, b):
        trunk = b.exp()
        return (a * b).sin().sum(), a.cos().sum(), trunk.sin().sum(), trunk.cos().sum()

    def outcome(run, order):
        weights = [torch.arange(2.0).requires_grad_() for _ in range(2)]
        losses = run(*weights)
        try:
            for i in order:
                losses[i].backward()
        except RuntimeError as error:
            return "second time" in str(error)
        return [each.grad for each in weights]

    fast = replayed(function)
    for order in [*itertools.product(range(4), repeat=2), (0, 1, 2), (2, 0, 3)]:
        assert_close(outcome(fast, order), outcome(function, order))


def test_one_model_may_be_updated_before_the_others_backward():
    def step(run):
        a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
        first, second = run(a, b)
        first.backward()
        with torch.no_grad():
            a -= a.grad
        second.backward()
        return a, b.grad

    def function(a, b):
        return a.sin().sum(), b.sin().sum()

    assert_close(step(replayed(function)), step(function))


class WithMaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x).tanh()


def test_a_weight_whose_data_is_set_in_the_forward_keeps_its_gradient():
    model, x = WithMaxNorm(4, 4), torch.randn(2, 4)
    fast = tq.compile(copy.deepcopy(model), [])
    for each in (model, fast, model, fast):
        each(x).sum().backward()
    assert_close([fast.weight, fast.weight.grad], [model.weight, model.weight.grad])
    assert fast.stats.traces > 0


class Switching(nn.Module):
    """Its result has a gradient, though it begins and ends without."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().max()
        with torch.enable_grad():
            hidden = self.fc(x / scale).tanh()
        with torch.no_grad():
            return hidden, hidden.mean()


@tq.transform
def unchanged(program):
    return program


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("stack", [[], ["ShareRepeats"], [unchanged, "ShareRepeats"]], ids=len)
def test_gradients_that_the_model_switches_on_itself_are_kept(stack, grad, create_graph):
    layers = nn.ModuleList(Switching() for _ in range(4))

    def function(x):
        results = []
        for layer in layers:
            x, mean = layer(x)
            results.append(x)
        return results, mean

    x, found = torch.randn(2, 4), []
    for each in (function, tq.compile(function, stack)):
        with torch.set_grad_enabled(grad):
            results, _ = each(x)
        loss, weights = results[-1].sum(), list(layers.parameters())
        found.append(torch.autograd.grad(loss, weights, create_graph=create_graph))
    assert_close(*found)


JACOBIANS = {
    "vectorized": lambda run, x: torch.autograd.functional.jacobian(run, x, vectorize=True),
    "hessian": lambda run, x: torch.autograd.functional.hessian(
        lambda x: run(x).square().sum(), x, vectorize=True
    ),
    "vmap": lambda run, x: torch.vmap(
        functools.partial(torch.autograd.grad, run(x), x, retain_graph=True)
    )(torch.eye(12).view(12, 3, 4)),
}


@pytest.mark.parametrize("name", JACOBIANS)
@pytest.mark.parametrize("layer", ["batch norm", "dropout", "graph break"])
def test_batched_gradients_give_a_jacobian(name, layer):
    model = nn.Sequential(nn.Linear(4, 4), LAYERS[layer](), nn.Tanh())
    fast = tq.compile(copy.deepcopy(model), [tq.CUDAGraphRunner()])

    def jacobian(run, seed):
        torch.manual_seed(seed)
        return JACOBIANS[name](run, torch.randn(3, 4, requires_grad=True)), torch.rand(2)

    for seed in range(3):
        assert_close(jacobian(fast, seed), jacobian(model, seed), rtol=1e-4, atol=1e-4)
    assert fast.stats.replays
