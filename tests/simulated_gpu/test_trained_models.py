"""Trained checkpoints through the default stack on CUDA: equal to eager, and replayed."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import torchquilt as tq

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::torchquilt.QuiltWarning"),
]
GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"


def load(kind, name):
    """The compiled model, an eager twin and the tokenizer."""
    try:
        model, tokenizer = kind.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return tq.compile(copy.deepcopy(model.cuda())), model, tokenizer


def assert_compiled_and_replayed(fast, replays):
    assert fast.stats.replays >= replays and fast.stats.fallbacks == 0
    blocks = [region for region in fast.regions.values() if "block" in region.data]
    plain = {region.name: region.notes for region in blocks if region.compiler != "Inductor"}
    assert not plain, plain
    assert sum("@triton.jit" in region.code for region in blocks) >= fast.config.num_hidden_layers


def test_gpt2_generates_eagers_tokens():
    fast, eager, tokenizer = load(hf.AutoModelForCausalLM, GPT2)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt").to("cuda")
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": "static",
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, wanted = (model.generate(**prompt, **options) for model in (fast, eager))
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(got.logits, wanted.logits, rtol=1e-4, atol=1e-4)
    assert "five, six" in tokenizer.decode(got.sequences[0])
    assert_compiled_and_replayed(fast, 3)


def test_gpt2_trains_with_eagers_losses_and_gradients():
    fast, eager, tokenizer = load(hf.AutoModelForCausalLM, GPT2)
    tokens = tokenizer("A quilt is sewn from many pieces.", return_tensors="pt").input_ids.cuda()
    optimizer = torch.optim.SGD(fast.parameters(), lr=1e-3)

    def step(model, seed):
        torch.manual_seed(seed)
        model.train().zero_grad()
        result = model(input_ids=tokens, labels=tokens, use_cache=False)
        loss = result.loss
        if model is eager:  # A CPU's float32 softmax over 50,257 words moves gradients by 1e-3.
            loss = cross_entropy(result.logits[0, :-1].double(), tokens[0, 1:])
        loss.backward()
        return loss.item(), [weight.grad for weight in model.parameters()]

    def distance(got, wanted):
        return max(((a - b).norm() / b.norm()).item() for a, b in zip(got, wanted, strict=True))

    errors, roundings = [], []
    for seed in range(3):
        eager.load_state_dict(fast.state_dict())
        (loss, got), (eagers_loss, wanted) = step(fast, seed), step(eager, seed)
        assert loss == pytest.approx(eagers_loss, rel=1e-4)
        # The yardstick is how far eager's own gradients move if each weight moves by its last bit.
        for weight in eager.parameters():
            weight.detach().view(torch.int32).bitwise_xor_(1)
        errors.append(distance(got, wanted))
        roundings.append(distance(step(eager, seed)[1], wanted))
        optimizer.step()
    assert max(errors) < 3 * max(roundings) < 0.01
    assert_compiled_and_replayed(fast, 4)


@torch.no_grad()
def test_minilm_embeds_as_eager_does():
    fast, eager, tokenizer = load(hf.AutoModel, MINILM)
    for first, second, other in [
        ("A cat sleeps.", "The kitten is taking a nap.", "Stocks fell today."),
        ("It rains.", "The weather is wet.", "He plays the violin."),
        ("I bake bread.", "A loaf is in the oven.", "The train is late."),
    ]:
        batch = tokenizer(
            [first, second, other], padding="max_length", max_length=12, return_tensors="pt"
        ).to("cuda")
        got, wanted = (model(**batch).last_hidden_state for model in (fast, eager))
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        means = (got * batch.attention_mask[..., None]).sum(1)
        near, far = torch.cosine_similarity(means[:1], means[1:])
        assert near > far + 0.2
    assert_compiled_and_replayed(fast, 2)
