"""A repeated block is traced once, and only where that provably changes nothing."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests.models import llama


class Block(nn.Module):
    def __init__(self, body, **attributes):
        super().__init__()
        self.fc, self.other, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body
        vars(self).update(attributes)

    def forward(self, *args):
        return self.body(self, *args)


class Tower(nn.Module):
    def __init__(self, blocks, run=None):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(blocks), run or (lambda block, x: block(x))

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x


def tower(body, run=None, **attributes):
    return Tower([Block(body, **copy.deepcopy(attributes)) for _ in range(5)], run)


def notes(fast, kind):
    return [trace.reason for trace in fast._scope.traces if trace.kind == kind]


def trained_like_eager(model, transforms=None):
    twin = copy.deepcopy(model)
    fast = tq.compile(model, transforms or [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    for seed in range(4):
        x, results = torch.randn(3, 4), []
        for each in (fast, twin):
            each.zero_grad()
            torch.manual_seed(seed)
            output = each(x.clone())
            output.sum().backward()
            grads = [weight.grad for weight in each.parameters()]
            results.append((output, grads, list(each.buffers()), torch.rand(1)))
        assert_close(*results)
    assert fast.stats.replays > 0
    return fast


def residual(self, x):
    return x + self.fc(x).tanh()


def test_dynamo_sees_as_many_ops_at_any_depth():
    counts = []
    for layers in (3, 12):
        model, inputs = llama(layers)
        given = inputs()
        with torch.no_grad():
            fast = tq.compile(model, [tq.ShareRepeats()])
            assert_close(fast(**given).logits, model(**given).logits)
        traced = [*fast._scope.traced.values(), *fast._scope.blocks.values()]
        counts.append(sum(len(tq.find_nodes(each, nn.functional.linear)) for each in traced))
    assert counts == [8, 8]


def test_each_call_keeps_its_own_modules_and_weights():
    fast = trained_like_eager(tower(residual))
    for direction in ("fwd", "bwd"):
        regions = [r for name, r in fast.regions.items() if direction in name]
        paths = {call.path for region in regions for call in region.modules}
        assert paths >= {f"blocks.{i}.fc" for i in range(5)}
    assert "blocks.4.fc.weight" in {p.name for r in fast.regions.values() for p in r.inputs}
    assert all(region.forward for name, region in fast.regions.items() if "bwd" in name)


def test_s2_each_block_may_hold_its_own_processor():
    class Processor:
        def __call__(self, x):
            return x.sin()

    model = tower(lambda self, x: self.processor(self.fc(x)), processor=Processor())
    assert "traced once for 4 calls" in notes(trained_like_eager(model), "block")[0]


def test_s3_the_first_block_is_traced_apart_when_its_input_needs_no_gradient():
    fast = trained_like_eager(tower(residual))
    assert "need of a gradient" in notes(fast, "block refused")[0]


def test_s4_a_block_with_another_constant_is_traced_apart_and_says_why():
    model = tower(lambda self, x: self.fc(x) * self.scale, scale=2)
    model.blocks[3].scale = 3
    assert any("scale is 3, not 2" in n for n in notes(trained_like_eager(model), "block refused"))


def test_blocks_that_all_differ_take_the_general_path():
    model = Tower([Block(lambda self, x: self.fc(x) / self.n, n=n + 1) for n in range(8)])
    assert "call by call" in notes(trained_like_eager(model), "block refused")[-1]


def test_dropout_draws_eagers_numbers_even_for_two_equal_calls():
    model = tower(
        lambda self, x: nn.functional.dropout(self.fc(x), 0.5), lambda block, x: block(x) + block(x)
    )
    assert notes(trained_like_eager(model), "block")


def test_a_weight_behind_a_blocks_unused_output_gets_no_gradient():
    model = tower(lambda self, x: (self.fc(x), self.other(x), None), lambda block, x: block(x)[0])
    assert notes(trained_like_eager(model), "block")
    assert model.blocks[2].other.weight.grad is None


def under_no_grad(block, x):
    with torch.no_grad():
        y = block(x)
    return y + block(x)


def under_autocast(block, x):
    with torch.autocast("cpu", torch.bfloat16):
        return block(x).float()


@pytest.mark.parametrize(
    "run",
    [
        lambda block, x: block(x).t().sin().t(),
        lambda block, x: block(x).mul_(2),
        lambda block, x: checkpoint(block, x, use_reentrant=False),
        under_no_grad,
        under_autocast,
        lambda block, x: (setattr(block, "gain", 0.5), block(x))[1],
    ],
    ids=["transposed gradient", "changed output", "checkpoint", "no_grad", "autocast", "set first"],
)
def test_what_surrounds_a_call_is_respected(run):
    model = tower(lambda self, x: self.fc(x).sin() * self.gain, run, gain=1)
    assert trained_like_eager(model).stats.fallbacks == 0


def noting(self, x):
    self.seen[0] = x.shape[0]
    return self.fc(x)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (noting, "changes Python state"),
        (lambda self, x: self.fc(x.mul_(2)), "in place"),
        (lambda self, x: {"out": self.fc(x)}, "returns a dict"),
        (lambda self, x: self.fc(x) if x.sum() > -99 else x, "one graph"),
    ],
)
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_a_block_with_effects_takes_the_general_path_and_says_why(body, reason):
    def run(block, x):
        output = block(x * 1)
        return output["out"] if isinstance(output, dict) else output

    model = tower(body, run, seen=[0])
    fast = trained_like_eager(model)
    assert model.blocks[2].seen == [3 if body is noting else 0]
    if reason != "one graph":
        assert reason in notes(fast, "block refused")[0]
    assert not notes(fast, "block")


def test_batch_norm_in_a_block_counts_each_step_once():
    trained_like_eager(Tower([nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(4)]))


def test_tied_and_frozen_weights_in_blocks():
    model = tower(residual)
    model.blocks[3].fc.weight = model.blocks[1].fc.weight
    model.blocks[2].requires_grad_(False)
    trained_like_eager(model)


def test_a_rewrite_reaches_into_the_block_and_its_gradient():
    swap = tq.ReplacePattern(lambda x: x.tanh(), lambda x: x.sin())
    model = tower(residual)
    twin = Tower(copy.deepcopy(list(model.blocks)))
    for block in twin.blocks:
        block.body = lambda self, x: x + self.fc(x).sin()
    x = torch.randn(3, 4)
    tq.compile(model, [swap, tq.ShareRepeats()])(x).sum().backward()
    twin(x).sum().backward()
    assert_close(model.blocks[1].fc.weight.grad, twin.blocks[1].fc.weight.grad)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_blocks_are_traced_once_in_any_mode_and_right_when_sizes_change(mode):
    model = tower(residual).requires_grad_(False)
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    with mode():
        for rows in (3, 3, 3, 5, 6, 6):
            x = torch.randn(rows, 4)
            assert_close(fast(x), model(x))
    assert "traced once for 5 calls" in notes(fast, "block")[0]
    assert notes(fast, "block")[0] == notes(fast, "block")[1]
    assert (fast.stats.traces, fast.stats.replays, fast.stats.fallbacks) == (2, 3, 0)


@dataclass
class Settings:
    gain: float


@pytest.mark.parametrize(
    ("gains", "dynamic"),
    [([1.0, 1.0, 1.0, 2.0, 1.0], None), ([1.0, 2.0, 3.0, 4.0, 5.0], None), ([1.0] * 5, True)],
)
def test_a_float_in_an_object_may_differ_and_change(gains, dynamic):
    def body(self, x):
        return nn.functional.leaky_relu(self.fc(x), self.settings.gain) * self.settings.gain

    model = Tower([Block(body, settings=Settings(gain)) for gain in gains])
    fast, x = tq.compile(model, [tq.ShareRepeats()], dynamic=dynamic), torch.randn(3, 4)
    with torch.no_grad():
        for step in range(3):
            assert_close(fast(x), model(x))
            for block in model.blocks[step::2]:
                block.settings.gain /= 2
    assert fast.stats.traces >= 1
    assert fast.stats.fallbacks == 0


@torch.no_grad()
def test_a_float_that_changes_in_every_call_becomes_an_input():
    model = tower(lambda self, x: self.fc(x) * self.settings.gain, settings=Settings(1.0))
    fast, x = tq.compile(model, [tq.ShareRepeats()]), torch.randn(3, 4)
    for _ in range(8):
        for block in model.blocks:
            block.settings.gain *= 0.9
        assert_close(fast(x), model(x))
    assert fast.stats.traces <= 4
    assert "keeps changing" in notes(fast, "block refused")[-1]


def test_when_sharing_fails_the_model_is_traced_without_it(monkeypatch):
    def fail(*_):
        raise KeyError("an accident")

    monkeypatch.setattr("torchquilt.front.blocks.inline.differentiate", fail)
    fast = trained_like_eager(tower(residual))
    assert (fast.stats.traces, fast.stats.fallbacks) == (1, 0)
    assert "with shared blocks the trace failed ('an accident')" in str(fast.explain())


@torch.library.custom_op("torchquilt_tests::quantize", mutates_args=())
def quantize(x: torch.Tensor, kind: str) -> torch.Tensor:
    return x.round().clamp(*{"u8": (0, 255), "s8": (-128, 127)}[kind])


quantize.register_fake(lambda x, kind: torch.empty_like(x))


def test_text_that_looks_like_a_dynamic_size_keeps_two_regions_apart():
    kinds = ["u8", "u8", "s8", "s8"]
    model = Tower([Block(lambda self, x: quantize(self.fc(x), self.kind), kind=k) for k in kinds])
    fast = tq.compile(model, [tq.ShareRepeats()], dynamic=True)
    with torch.no_grad():
        fast(torch.randn(5, 4))
    prints = [region.fingerprint for region in fast.regions.values()]
    assert prints[0] == prints[1] != prints[2] == prints[3]
