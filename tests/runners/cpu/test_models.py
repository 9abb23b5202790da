"""Whole models on the CPU driver."""

from dataclasses import dataclass

import pytest
import torch

import torchquilt as tq
from tests.models import gpt2, llama
from torchquilt.runners.cpu.library import library


def test_replayed_aten_ops_have_eagers_bits():
    model, inputs = llama(2)
    compiled = tq.compile(model.eval(), [tq.CUDAGraphRunner()])
    with torch.no_grad():
        for given in [inputs() for _ in range(4)]:
            assert torch.equal(compiled(**given).logits, model(**given).logits)
    assert compiled.stats.replays >= 2


def test_training_with_dropout_keeps_eagers_gradients_and_random_state():
    model, _ = gpt2(2)
    compiled = tq.compile(model, [tq.CUDAGraphRunner()])
    for seed in range(4):
        tokens, seen = torch.randint(0, 128, (4, 16)), []
        for each in (compiled, model):
            torch.manual_seed(seed)
            loss = each(input_ids=tokens, use_cache=False).logits.square().mean()
            seen.append([torch.autograd.grad(loss, list(model.parameters())), torch.rand(1)])
        torch.testing.assert_close(*seen)
    assert compiled.stats.replays >= 4


def test_compiled_layers_replay_without_python_and_with_their_warm_ups_bits():
    if library.load() is None:
        pytest.skip("needs a C compiler")
    model, inputs = llama(3)
    compiled, given = tq.compile(model.eval()), inputs()
    with torch.no_grad():
        first, *others = (compiled(**given).logits for _ in range(3))
        with torch.profiler.profile() as profile:
            others.append(compiled(**given).logits)
        torch.testing.assert_close(first, model(**given).logits)
    assert compiled.stats.replays >= 2
    assert all(torch.equal(first, other) for other in others)
    names = [event.name for event in profile.events()]
    assert names.count("aten::mm") <= 1, "only the head, which is not compiled, is torch's"
    assert not any("attention" in name for name in names)


def test_an_opaque_region_is_one_step_in_the_middle_of_a_run():
    addresses = []

    def tanh(x):
        addresses.append(x.data_ptr())
        return [torch.from_numpy(x.numpy().copy()).tanh()]

    @dataclass(frozen=True)
    class ThroughNumpy(tq.Transform):
        stage = tq.Stage.COMPILE

        def apply(self, program):
            list(program.regions.values())[1].callable = tanh
            return program

    def function(x):
        return x.sin().tanh().cos()

    passes = [tq.SplitAt(torch.ops.aten.tanh), ThroughNumpy(), tq.CUDAGraphRunner()]
    compiled = tq.compile(function, passes)
    for x in torch.randn(5, 16).unbind():
        torch.testing.assert_close(compiled(x.clone()), function(x))
    assert (compiled.stats.captures, compiled.stats.replays) == (1, 4)
    assert len(set(addresses[-4:])) == 1
