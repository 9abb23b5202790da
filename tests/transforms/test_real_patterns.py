"""Patterns, as a user would write them, find their ops in the models that people have."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


def rms_norm(x, weight, eps):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))


def fused_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def swiglu(gate, up):
    return F.silu(gate) * up


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def rolled_rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat((-second, first), -1), sin)


def attention(q, k, v, mask, scale):
    return (q @ k.mT * scale + mask).softmax(-1) @ v


def fused_attention(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


FUSIONS = [
    tq.ReplacePattern(rms_norm, fused_norm),
    tq.ReplacePattern(swiglu, lambda gate, up: gate * up * gate.sigmoid()),
    tq.ReplacePattern(rotary, rolled_rotary),
    tq.ReplacePattern(attention, fused_attention),
]
#: The norms in a layer.
FAMILIES = {"llama": 2, "mistral": 2, "qwen2": 2, "qwen3": 4, "phi3": 2, "granite": 2}


def model_of(family, layers=1, dtype=torch.float32):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        head_dim=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=layers,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        use_cache=False,
        initializer_range=0.2,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model.to(dtype).eval()


def matches(fast):
    return [record.matches for record in fast._scope.traced["g0"].history]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_four_usual_fusions_match(family, dtype):
    model, ids = model_of(family, dtype=dtype), torch.randint(3, 64, (2, 6))
    fast = tq.compile(model, FUSIONS)
    got, eager = fast(ids).last_hidden_state, model(ids).last_hidden_state
    assert matches(fast) == [FAMILIES[family] + 1, 1, 2, 1]
    if dtype is torch.float32:
        assert_close(got, eager)
    else:  # a fused op rounds elsewhere, so both are measured against float64
        exact = model.double()(ids).last_hidden_state
        assert (got - exact).norm() < 1.5 * (eager - exact).norm()


def add_norm(x, residual, weight, eps):
    total = residual + x
    return rms_norm(total, weight, eps), total


def fused_add_norm(x, residual, weight, eps):
    total = torch.add(x, residual)
    return fused_norm(total, weight, eps), total


@pytest.mark.parametrize("kernel", [False, True])
@torch.no_grad()
def test_a_pattern_with_two_results_spans_the_edges_of_shared_blocks(kernel):
    model, ids = model_of("llama", layers=4), torch.randint(3, 64, (2, 6))
    fused = tq.Kernel(fused_add_norm, like=add_norm) if kernel else fused_add_norm
    fast = tq.compile(model, [tq.ReplacePattern(add_norm, fused), tq.ShareRepeats()])
    assert_close(fast(ids).last_hidden_state, model(ids).last_hidden_state)
    assert matches(fast) == [8]
    assert any("traced once for 4 calls" in trace.reason for trace in fast._scope.traces)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_pattern_may_spell_the_models_casts_in_its_own_way(dtype):
    def with_casts(x, weight, eps):
        wide = x.float()
        return weight * (wide * (wide.pow(2).mean(2, True) + eps).rsqrt()).type_as(x).contiguous()

    model, ids = model_of("llama", dtype=dtype), torch.randint(3, 64, (2, 6))
    fast = tq.compile(model, [tq.ReplacePattern(with_casts, with_casts)])
    assert_close(fast(ids).last_hidden_state, model(ids).last_hidden_state)
    assert matches(fast) == [3]


@torch.no_grad()
def test_the_nearest_miss_is_the_one_with_most_of_the_pattern():
    def with_sqrt(x, weight, eps):
        return weight * (x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + eps))

    fast = tq.compile(model_of("llama"), [tq.ReplacePattern(with_sqrt, fused_norm)])
    told = "it calls rsqrt where the pattern calls sqrt. It has 5 of the pattern's 6 ops"
    with pytest.warns(tq.QuiltWarning, match=told):
        fast(torch.randint(3, 64, (2, 6)))


HARMLESS = [
    *(lambda x: x.clone(), lambda x: x.contiguous(), lambda x: x.to(x.dtype), lambda x: x.float()),
    *(lambda x: x.view(4, 4), lambda x: x.flatten().view(4, -1), lambda x: x[..., :4]),
    *(lambda x: x.expand(4, 4), lambda x: F.dropout(x, 0.5, False), lambda x: x.double().float()),
]
HARMFUL = [
    *(lambda x: x.half().float(), lambda x: x.int().float(), lambda x: x.t(), lambda x: x.detach()),
    *(lambda x: x.t().reshape(4, 4), lambda x: x[:1].expand(4, 4), lambda x: x[[1, 0, 2, 3]]),
    *(lambda x: x.clone().mul_(2), lambda x: F.dropout(x, 0.5), lambda x: x.view(4, 1, 4)),
]


@pytest.mark.parametrize("seed", range(2 * len(HARMFUL)))
def test_only_what_changes_nothing_is_seen_through(seed):
    rng = random.Random(seed)
    first, second, third = steps = [*rng.sample(HARMLESS, 2), HARMLESS[seed // 2]]
    if seed % 2:
        steps[rng.randrange(3)] = HARMFUL[seed // 2]
        first, second, third = steps

    def model(x):
        return second(first(x.sin()).exp()) * third(x)

    def pattern(x):
        return x.sin().exp() * x

    x = (5 * torch.randn(4, 4)).requires_grad_()
    fast = tq.compile(model, [tq.ReplacePattern(pattern, pattern)])
    with pytest.warns(tq.QuiltWarning, match="never matched") if seed % 2 else nullcontext():
        outs = [(torch.manual_seed(0), run(x))[1] for run in (fast, model)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))
    assert matches(fast) == [1 - seed % 2]


def written_meanwhile(x):
    before = x.clone()
    return x.add_(1).sin() * before


@pytest.mark.parametrize(
    ("model", "pattern"),
    [
        (written_meanwhile, lambda x, one: x.add_(one).sin() * x),
        (lambda x: (lambda c: (x.add_(1), x.sin() * c)[1])(x.clone()), lambda x: x.sin() * x),
        (lambda x: x.add_(1).sin() + x, lambda x: x.clone().add_(1).sin()),
        (lambda x: x.view(3, 1).add_(1) + x, lambda x: x.clone().view(3, 1)),
    ],
)
def test_a_copy_is_not_seen_through_where_a_write_would_tell(model, pattern):
    fast = tq.compile(model, [tq.ReplacePattern(pattern, pattern)])
    with pytest.warns(tq.QuiltWarning, match="never matched"):
        assert_close(fast(torch.ones(3)), model(torch.ones(3)))
