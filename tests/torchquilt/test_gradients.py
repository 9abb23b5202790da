"""A compiled backward gives eager's gradients, whichever outputs are used and whatever is on."""

import gc
import io
import itertools
import mmap
import random
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchquilt as tq
from torchquilt.front.lowering import zeros


def replayed(function, **options):
    return tq.compile(function, [tq.CUDAGraphRunner()], fullgraph=True, **options)


class WithAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones((), device=gradient.device)


#: The gradient of some is infinite at the zeros in the weights, so an unused one would give NaN.
STEPS = {
    "mul": lambda a, b: a * b,
    "add": lambda a, b: a + b,
    "sqrt": lambda a, b: a.abs().sqrt(),
    "log": lambda a, b: a * a.log(),
    "softmax": lambda a, b: a.softmax(0),
    "swap halves": lambda a, b: torch.cat([a.chunk(2)[1], b.chunk(2)[0]]),
    "detach": lambda a, b: a.detach() * b,
    "auxiliary": lambda a, b: WithAuxiliaryLoss.apply(a, b.sum()),
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 9), st.integers(0, 9))


def assert_every_choice_of_outputs_agrees(fast, function, weights):
    count = len(function(*weights))
    for size in range(1, count + 1):
        for used in itertools.combinations(range(count), size):
            losses = (sum(f(*weights)[i].sum() for i in used) for f in (fast, function))
            got, want = (torch.autograd.grad(loss, weights, allow_unused=True) for loss in losses)
            torch.testing.assert_close(got, want, equal_nan=True)


@settings(max_examples=20)
@given(st.lists(steps, min_size=3, max_size=6))
def test_an_unused_output_adds_nothing_to_a_gradient(program):
    def function(*weights):
        values = list(weights)
        for name, a, b in program:
            values.append(STEPS[name](values[a % len(values)], values[b % len(values)]))
        return [value * 2 for value in values[-3:]]

    weights = [torch.tensor([0.0, 1.0, 2.0, 0.5 + i], requires_grad=True) for i in range(3)]
    fast = replayed(function)
    assert_every_choice_of_outputs_agrees(fast, function, weights)
    assert fast.stats.traces == 1
    assert fast.stats.replays


def loss_and_entropy(w, v):
    p = (w * v).softmax(-1)
    return w.sum(), -(p * p.log()).sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_and_loaded_code_drops_an_unused_output(device, dynamic):
    weights = [torch.tensor([0.0, 200.0], device=device, requires_grad=True) for _ in range(2)]
    fast, file = tq.compile(loss_and_entropy, dynamic=dynamic), io.BytesIO()
    assert_every_choice_of_outputs_agrees(fast, loss_and_entropy, weights)
    assert fast.regions["g0.bwd.r0"].compiler == "Inductor"
    if device.type == "cpu":
        fast.save(file)
        assert_every_choice_of_outputs_agrees(tq.load(file.getvalue()), loss_and_entropy, weights)


@pytest.mark.parametrize("seed", range(3))
def test_large_unused_outputs_get_zeros_that_take_no_memory(seed, monkeypatch):
    rng, maps, real = random.Random(seed), [], mmap.mmap
    monkeypatch.setattr(zeros, "_LARGE", 64)
    monkeypatch.setattr(mmap, "mmap", lambda *args: maps.append(args) or real(*args))
    kinds = [torch.t, torch.Tensor.double, torch.sum, torch.argmax, torch.detach, torch.sqrt, len]
    rng.shuffle(kinds)

    def function(w, v):
        others = [kind(w * v) for kind in kinds]
        return [w + 1, *(x for x in others if getattr(x, "requires_grad", False))][:4], others

    weights = [torch.arange(24.0).view(4, 6).requires_grad_() for _ in range(2)]
    fast = replayed(function)
    outputs, wanted = (lambda *args, f=f: f(*args)[0] for f in (fast, function))
    assert_every_choice_of_outputs_agrees(outputs, wanted, weights)
    assert maps
    assert fast.stats.replays


def test_a_result_that_is_cheap_to_compute_again_is_not_saved():
    def gelu(x, w):
        return ((y := x @ w) * y.tanh()) @ w.detach()

    fast, saved = tq.compile(gelu, []), []
    x, w = torch.randn(5, 3), torch.randn(3, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = fast(x, w)
    assert [t.shape for t in saved].count((5, 3)) == 2  # x and y
    got, want = (torch.autograd.grad(each.sum(), w) for each in (result, gelu(x, w)))
    torch.testing.assert_close(got, want)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.router = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        logits = self.router(x.detach())
        noise = torch.randn_like(x) - torch.randn_like(x)
        return WithAuxiliaryLoss.apply(self.linear(x) + noise, logits.square().mean()), logits


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Routed() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x, _ = block(x)
        return x


def test_shared_blocks_keep_an_auxiliary_loss_and_their_draws():
    model, x = Experts(), torch.randn(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()], fullgraph=True)

    def gradients(run):
        torch.manual_seed(1)
        return torch.autograd.grad(run(x).sum(), list(model.parameters()))

    torch.testing.assert_close(gradients(fast), gradients(model))


@pytest.mark.parametrize("backward_under_autocast", [False, True])
def test_a_backward_has_the_precision_of_its_forward(device, backward_under_autocast):
    def mixed(x, w, v):
        with torch.autocast(device.type, enabled=False):
            exact = x @ w
        return exact + x @ v

    x = torch.rand(3, 3, device=device)
    weights = [torch.rand(3, 3, device=device, requires_grad=True) for _ in range(2)]

    def gradients(run, enabled):
        with torch.autocast(device.type, torch.bfloat16):
            out = run(x, *weights)
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            return torch.autograd.grad(out.sum() * 1.001, weights)

    got = gradients(replayed(mixed), backward_under_autocast)
    torch.testing.assert_close(got, gradients(mixed, False))


LOSSES = {
    "zeros without memory": lambda y: y.sgn().sum(),
    "sparse": lambda y: nn.functional.embedding(torch.tensor([1]), y, sparse=True).sum(),
    "negated by a flag": lambda y: (torch.complex(y.detach(), y).conj() * (1 + 2j)).real.sum(),
    "expanded": torch.sum,
}


def test_a_gradient_may_arrive_in_any_form():
    w = torch.randn(2, 4, requires_grad=True)
    fast = tq.compile(lambda w: w * 3)
    for loss in [*LOSSES.values()] * 2:
        [got] = torch.autograd.grad(loss(fast(w)), w)
        [want] = torch.autograd.grad(loss(w * 3), w)
        torch.testing.assert_close(got, want.to_dense().clone())


def test_the_caller_may_write_to_what_eager_does_not_save():
    def function(x, w):
        return ((x + 1).exp() * w + 1).sin() + 1

    def gradient(run):
        x, w = torch.arange(4.0), torch.ones(4, requires_grad=True)
        out = run(x, w)
        x.add_(1)
        return torch.autograd.grad(out.mul_(2).sum(), w)

    torch.testing.assert_close(gradient(replayed(function)), gradient(function))


@pytest.mark.parametrize("transforms", [None, [tq.CUDAGraphRunner()]], ids=["default", "runner"])
def test_a_backward_reads_an_input_as_it_was_before_the_forward_wrote_to_it(transforms):
    def function(state, w):
        old = state.clone()
        state.add_(1)
        return (w * old.t()).sum()

    w, fast = torch.ones(2, 2, requires_grad=True), tq.compile(function, transforms)
    states = [torch.arange(4.0).view(2, 2).clone() for _ in range(2)]
    for _ in range(3):
        pairs = zip((fast, function), states, strict=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(state, w), w) for f, state in pairs))


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient * 3)


class RoundedWithRules(Rounded):
    generate_vmap_rule = False
    jvp = staticmethod(lambda ctx, tangent: tangent * 5)
    vmap = staticmethod(lambda info, dims, x: (x.floor(), dims[0]))


UNDER_FUNC = {
    "grad": torch.func.grad(lambda x: Rounded.apply(x).sum()),
    "grad of a product": torch.func.grad(lambda x: Rounded.apply(x * 2).sum()),
    "jacrev": torch.func.jacrev(lambda x: Rounded.apply(x)),
    "grad of vmap": torch.func.grad(lambda x: torch.vmap(lambda r: Rounded.apply(r))(x).sum()),
    "jvp": lambda x: torch.func.jvp(lambda v: RoundedWithRules.apply(v), (x,), (x,)),
    "vmap": torch.vmap(lambda x: RoundedWithRules.apply(x)),
}


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("name", UNDER_FUNC)
def test_a_custom_function_keeps_its_rules_under_torch_func(name):
    def function(x):
        return UNDER_FUNC[name](x + 1)

    x = torch.tensor([0.7, 1.2])
    torch.testing.assert_close(tq.compile(function, [tq.CUDAGraphRunner()])(x), function(x))


def test_tracing_does_not_keep_an_arguments_autograd_graph():
    fast, w = replayed(lambda h: h.sin()), torch.ones(2, requires_grad=True)
    gc.disable()
    try:
        hidden = w * 2
        alive = weakref.ref(hidden)
        fast(hidden).sum().backward()
        del hidden
        assert alive() is None
    finally:
        gc.enable()


def test_a_backward_is_compiled_under_the_compile_lock():
    w, done = torch.ones(2, requires_grad=True), threading.Event()
    loss = replayed(lambda w: w.sin().sum())(w)
    thread = threading.Thread(target=lambda: (loss.backward(), done.set()))
    with torch._dynamo.convert_frame.compile_lock:
        thread.start()
        assert not done.wait(1)
    thread.join()
    torch.testing.assert_close(w.grad, w.detach().cos())


#: How three weights are summed, and the length of the last two.
SUMS = {
    "views": (lambda a, b, c: a + b.view(4, 4) + c.view(4, 4), 16),
    "slices": (lambda a, b, c: torch.cat([b, c]).view(4, 4) + a, 8),
    "a view, and the same tensor": (lambda a, b, c: (b + c).view(4, 4) + a, 16),
}


@pytest.mark.parametrize("name", SUMS)
def test_gradients_that_lie_in_one_buffer_accumulate_apart(device, name):
    summed, n = SUMS[name]

    def loss(x, *weights):
        return (x @ summed(*weights)).tanh().sum()

    fast = tq.compile(loss, [tq.CUDAGraphRunner()])
    for _ in range(3):
        x = torch.randn(3, 4, device=device)
        weights = [torch.randn(s, device=device, requires_grad=True) for s in [(4, 4), n, n]]
        for _ in range(2):
            fast(x, *weights).backward()
        wanted = torch.autograd.grad(2 * loss(x, *weights), weights)
        torch.testing.assert_close([weight.grad for weight in weights], wanted)
    assert fast.stats.replays
