"""Looking changes nothing."""

import copy
import itertools

import pytest
import torch

import torchquilt as tq
from tests.torchquilt.measuring.subjects import Net, Restless

TOOLS = {
    "profile": tq.profile,
    "verify": tq.verify,
    "compare": lambda fast, *args: tq.compare(fast, tq.Example(args), {"own": fast.pipeline}),
}


def state_of(fast, *tensors):
    weights = [*fast.state_dict().values(), *(p.grad for p in fast.parameters()), *tensors]
    runner, report = fast.pipeline[-1], fast.explain().to_dict()
    return (
        [None if each is None else (each.data_ptr(), each.tolist()) for each in weights],
        torch.get_rng_state().tolist(),
        torch.cuda.get_rng_state().tolist() if torch.cuda.is_available() else None,
        [(id(each), each.replays) for each in runner.cache.values()],
        list(runner.callables.values()),
        report,
    )


@pytest.mark.parametrize(
    ("tool", "calls"), [*itertools.product(["profile", "verify"], [0, 1, 4]), ("compare", 4)]
)
def test_a_tool_leaves_the_model_and_its_next_calls_as_they_were(tool, calls, device):
    model = Restless().to(device)
    fast, other = (
        tq.compile(each, [tq.CUDAGraphRunner()]) for each in (model, copy.deepcopy(model))
    )
    x, total = torch.randn(4, 8, device=device), torch.zeros(1, device=device)

    def step(compiled, seed):
        torch.manual_seed(seed)
        compiled.zero_grad()
        compiled(x, total).square().sum().backward()
        return compiled.linear.weight.grad.clone()

    for seed in range(calls):
        step(fast, seed), step(other, seed)
    before = state_of(fast, total, fast.last)
    result = TOOLS[tool](fast, x, total)
    assert state_of(fast, total, fast.last) == before
    assert result, result
    for seed in range(3):
        torch.testing.assert_close(step(fast, seed), step(other, seed), rtol=0, atol=0)
    assert fast.stats == other.stats and fast.stats.replays
    assert fast.explain().history.to_records() == other.explain().history.to_records()


@pytest.mark.parametrize("tool", ["profile", "verify"])
def test_a_backward_that_is_still_due_is_neither_compiled_nor_spoilt(tool):
    model, x = Net(), torch.randn(2, 8)
    [wanted] = torch.autograd.grad(model(x).sum(), model.layers[0].up.weight)
    fast = tq.compile(model, [tq.CUDAGraphRunner()])
    for _ in range(3):
        result, before = fast(x), state_of(fast)
        assert TOOLS[tool](fast, x + 1)
        assert state_of(fast) == before
        torch.testing.assert_close(
            torch.autograd.grad(result.sum(), model.layers[0].up.weight)[0], wanted
        )
    assert fast.stats.replays


@pytest.mark.parametrize("tool", ["profile", "verify"])
@torch.no_grad()
def test_a_view_of_a_captures_memory_is_not_overwritten(tool):
    fast, x = tq.compile(Net(), [tq.CUDAGraphRunner(outputs="view")]), torch.randn(2, 8)
    fast(x), fast(x)
    held = fast(x)
    wanted = held.clone()
    assert TOOLS[tool](fast, x + 1)
    assert torch.equal(held, wanted) and fast.stats.replays


@pytest.mark.parametrize("tool", TOOLS)
def test_the_history_of_an_argument_is_left_for_the_users_own_backward(tool):
    source = torch.randn(2, 8, requires_grad=True)
    x = source.exp()
    assert TOOLS[tool](tq.compile(Net(), [tq.CUDAGraphRunner()]), x)
    assert source.grad is None
    x.sum().backward()
    torch.testing.assert_close(source.grad, x.detach())


@pytest.mark.parametrize("tool", ["profile", "verify"])
def test_a_step_with_a_graph_break_and_an_optimiser_is_undone(tool):
    model, x = Net(), torch.randn(2, 8)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        torch.compiler.disable(optimiser.step)()
        return loss.detach()

    def tensors():
        moments = [each["momentum_buffer"] for each in optimiser.state.values()]
        return [each.tolist() for each in (*model.parameters(), model.head.bias.grad, *moments)]

    fast = tq.compile(step, [tq.CUDAGraphRunner()])
    for _ in range(2):
        fast(x)
        before = tensors(), fast.stats
        assert TOOLS[tool](fast, x)
        assert (tensors(), fast.stats) == before


@pytest.mark.parametrize("tool", ["profile", "verify"])
def test_an_error_in_the_model_leaves_it_working(tool):
    fast, x = tq.compile(Net(), [tq.CUDAGraphRunner()]), torch.randn(2, 8)
    with torch.no_grad():
        fast(x), fast(x)
        before = state_of(fast)
        with pytest.raises(RuntimeError, match="shapes"):
            TOOLS[tool](fast, torch.ones(2, 7))
        assert state_of(fast) == before
        fast(x)
    assert fast.stats.replays == 2


@pytest.mark.parametrize("tool", ["profile", "verify"])
def test_what_is_not_compiled_or_not_yet_built_is_refused(tool):
    with pytest.raises(tq.QuiltError, match=r"tq\.compile.*got a Net"):
        TOOLS[tool](Net(), torch.randn(2, 8))
    with pytest.raises(tq.QuiltError, match="lazy"):
        TOOLS[tool](tq.compile(torch.nn.LazyLinear(2), []), torch.randn(2, 8))


@pytest.mark.parametrize("tool", ["profile", "verify"])
@torch.no_grad()
def test_a_derived_tensor_does_not_keep_a_write_that_was_undone(tool):
    linear, x = torch.nn.Linear(8, 8, bias=False), torch.randn(2, 8)

    @tq.transform
    def copying(program):
        for node in tq.find_nodes(program, torch.nn.functional.linear):
            node.update_arg(1, tq.derive(program, torch.clone, node.args[1]))
        return program

    def function(x, decays):
        if decays:
            torch.compiler.disable(lambda: linear.weight.mul_(0.5))()
        return linear(x)

    fast = tq.compile(function, [copying])
    fast(x, False), fast(x, True)
    assert TOOLS[tool](fast, x, True)
    torch.testing.assert_close(fast(x, False), linear(x))


def test_a_compiled_method_and_a_compiled_forward_can_be_looked_at():
    class Encoder(Net):
        def encode(self, x):
            return self.layers[0](x)

    fast, model, x = tq.compile(Encoder(), [], methods=["encode"]), Net(), torch.randn(2, 8)
    model.forward = tq.compile(model.forward, [tq.ReplacePattern("silu", torch.relu)])
    assert "g0.bwd.r0" in [row["region"] for row in tq.profile(fast.encode, x)]
    assert tq.verify(model, x).op == "relu"
    assert fast.stats.traces == model.forward.stats.traces == 0
