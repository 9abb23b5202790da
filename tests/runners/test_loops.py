"""Training and generation, as people write them."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torchquilt as tq
from tests import models
from tests.runners.twins import Twins, mlp, stacks


def train(model, call, batches, autocast):
    """Fifty steps of an ordinary loop. Returns every training and evaluation loss."""
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    losses = []

    def loss_of(tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = call(input_ids=tokens, labels=tokens, use_cache=False).loss
        losses.append(loss.detach())
        return loss

    for step in range(50):
        call.train()
        for half in range(2):
            (loss_of(batches[(2 * step + half) % len(batches)]) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            call.eval()
            with torch.no_grad():
                loss_of(batches[0])
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("before", "autocast", "checkpointing"),
    [
        pytest.param((), False, False, id="plain", marks=pytest.mark.slow),
        pytest.param((), True, True, id="autocast and checkpointing"),
        pytest.param(
            (tq.ShareRepeats(), tq.Inductor()), True, True, id="inductor", marks=pytest.mark.slow
        ),
    ],
)
def test_training_follows_eagers_loss_for_fifty_steps(device, before, autocast, checkpointing):
    model, _ = models.gpt2(layers=1)
    assert model.lm_head.weight is model.transformer.wte.weight and model.config.resid_pdrop
    model.transformer.wpe.requires_grad_(False)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    twins = Twins(model.to(device), before)
    batches = [torch.randint(0, 128, (2, 8), device=device) for _ in range(4)]
    # Traced, transformers builds a mask. That rules out flash attention, whose draws are its own.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        got = train(twins.model, twins.fast, batches, autocast)
        wanted = train(twins.eager, twins.eager, batches, autocast)
    tolerance = torch.finfo(torch.bfloat16).eps if autocast else 1e-4
    assert_close(got, wanted, rtol=tolerance, atol=0)
    assert wanted[-1] < 0.8 * wanted[0]
    assert twins.stats.fallbacks == 0
    captures = twins.runner.cache.values()
    # On CUDA the first evaluation shows that the loop keeps a lent loss, so all is captured again.
    steady = 97 if device.type == "cpu" else 79
    for direction in ("fwd", "bwd"):
        assert max(c.replays for c in captures if direction in c.key.region) >= steady


@stacks
def test_saved_activations_reach_the_backward_without_a_copy(device, before):
    twins = Twins(mlp(device), before)
    for _ in range(3):
        twins.fast(torch.randn(300, 4, device=device)).sum().backward()
    forward, backward = twins.runner.cache.values()
    batch, weights = 300 * 4 * 4, sum(p.nbytes for p in twins.model.parameters())
    # In go the batch and the gradient. On CUDA the result and the gradients are lent, not copied.
    copies_out = device.type == "cpu"
    assert forward.copied_bytes == batch + copies_out * batch
    assert backward.copied_bytes == 2 * batch + copies_out * weights
    saved = [port for port in backward.region.inputs if port.shape == (300, 8)]
    assert saved and all(port.static and "saved" in port.reason for port in saved)


def test_a_weight_changed_before_the_backward_is_an_error_as_in_eager(device):
    twins = Twins(mlp(device))
    for _ in range(3):
        twins.fast(torch.randn(3, 4, device=device)).sum().backward()
    for out, model in zip(twins.both(torch.randn(3, 4, device=device)), twins.each(), strict=True):
        with torch.no_grad():
            model[2].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_activations_that_a_hook_keeps_are_not_overwritten(device):
    twins = Twins(mlp(device))
    for _ in range(4):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach()[None], lambda t: t[0]):
            pairs = [twins.both(torch.randn(3, 4, device=device)) for _ in range(2)]
        for outs in zip(*pairs, strict=True):
            sum(out.square().sum() for out in outs).backward()
        twins.assert_same_gradients()
    assert twins.stats.replays >= 12


@stacks
def test_the_optimizer_step_compiles_and_replays(device, before):
    model = mlp(device)
    twin, runner = copy.deepcopy(model), tq.CUDAGraphRunner()
    optimizers = [
        torch.optim.AdamW(each.parameters(), lr=torch.tensor(0.01)) for each in (model, twin)
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"].to(device)
        optimizer.param_groups[0]["capturable"] = device.type == "cuda"
    step = tq.compile(optimizers[0].step, [*before, runner])
    for _ in range(8):
        x = torch.randn(3, 4, device=device)
        steps = step, optimizers[1].step
        for each, run, schedule in zip((model, twin), steps, schedules, strict=True):
            each.zero_grad()
            each(x).square().sum().backward()
            run()
            schedule.step()
        assert_close(model.state_dict(), twin.state_dict())
    assert step.stats.fallbacks == 0
    assert max(capture.replays for capture in runner.cache.values()) >= 6


@pytest.fixture
def llama(device):
    return Twins(models.llama(layers=1)[0].eval().to(device))


def generate(twins, new, **options):
    tokens = torch.randint(3, 128, (1, 5), device=twins.model.device)
    options.update(max_new_tokens=new, min_new_tokens=new, do_sample=False, pad_token_id=0)
    got, wanted = (
        model.generate(tokens, disable_compile=True, **options)
        for model in (twins.fast, twins.eager)
    )
    assert torch.equal(got, wanted)


def test_decoding_replays_and_uses_each_new_static_cache_in_place(llama):
    generate(llama, 12, cache_implementation="static")
    traces = llama.stats.traces
    for _ in range(3):
        before = llama.stats
        generate(llama, 12, cache_implementation="static")
        assert llama.stats.replays >= before.replays + 11
    assert llama.stats.captures == before.captures
    assert (llama.stats.traces, llama.stats.fallbacks) == (traces, 0)
    decode = max(llama.runner.cache.values(), key=lambda capture: capture.replays)
    cache = [
        i for i, port in enumerate(decode.region.inputs) if port.name.endswith(("keys", "values"))
    ]
    assert decode.replays >= 11 and len(cache) == 2 and all(decode.static_mask[i] for i in cache)
    assert len(llama.runner.cache) == 1


@pytest.mark.slow
def test_a_static_cache_of_the_users_is_recorded_once(llama):
    cache = hf.StaticCache(llama.model.config, max_cache_len=16)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    for _ in range(4):
        captures, tokens = (
            llama.stats.captures,
            torch.randint(3, 128, (1, 5)).to(llama.model.device),
        )
        got = llama.fast.generate(tokens, past_key_values=cache, disable_compile=True, **options)
        assert torch.equal(got, llama.eager.generate(tokens, **options))
        cache.reset()
    assert llama.stats.captures == captures and llama.stats.replays >= 26


def test_beam_search_replays(llama):
    for _ in range(2):
        generate(llama, 10, num_beams=3, cache_implementation="static")
    assert llama.stats.replays >= 16 and llama.stats.captures <= 4
