"""Decoding with a cache that grows: the work on the new token replays, and the cache is eager's."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.twins import Twins
from torchquilt.runners.policy import growth

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Decoder(nn.Module):
    """Attention written out, with a list of pairs for a cache."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))

    def forward(self, x, cache):
        grown = []
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            query, key, value = layer(x).chunk(3, -1)
            keys, values = torch.cat([keys, key], 1), torch.cat([values, value], 1)
            x = (x + (query @ keys.mT).softmax(-1) @ values).tanh()
            grown.append((keys, values))
        return x, grown


@torch.no_grad()
def decode(model, x, cache, steps):
    kept = []
    for _ in range(steps):
        x, cache = model(x, cache)
        kept.append((x, cache))
    return kept


def start(length, device="cpu"):
    pairs = [tuple(torch.randn(2, length, 8, device=device) for _ in "kv") for _ in range(2)]
    return torch.randn(2, 1, 8, device=device), pairs


def test_a_hand_written_decoder_replays_and_every_cache_on_the_way_is_kept(device):
    twins = Twins(Decoder().to(device))
    for length in (3, 9, 40):
        before, given = twins.stats, start(length, device)
        assert_close(*(decode(model, *given, 20) for model in (twins.fast, twins.eager)))
    assert twins.stats.captures == before.captures and not twins.stats.fallbacks
    assert twins.stats.replays == before.replays + 3 * 20


def test_decodings_in_threads_never_see_each_others_cache():
    twins, given = Twins(Decoder()), [start(length) for length in (3, 3, 5, 8)]
    decode(twins.fast, *start(4), 5)
    before = twins.stats.replays
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda each: decode(twins.fast, *each, 40), given))
    assert_close(got, [decode(twins.eager, *each, 40) for each in given])
    assert twins.stats.replays > before + 300


@torch.no_grad()
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.cat([x, y.sin()]),
        lambda x, y: torch.cat([x, y.sin()]).cos(),
        lambda x, y: ((joined := torch.cat([x, y])), joined.cos()),
    ],
    ids=["only returned", "only used", "nothing is computed"],
)
def test_another_concatenation_stays_in_its_capture(function):
    fast = tq.compile(function, [tq.CUDAGraphRunner()], dynamic=True)
    fast(torch.randn(5, 3), torch.randn(2, 3))
    assert [region.data["capture"]["captured"] for region in fast.regions.values()] == [True]


SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **HEADS)),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **HEADS, sliding_window=9)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=128, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0
        )
    ),
}


def generate(model, tokens, **options):
    mask = torch.ones_like(tokens)
    mask[1:, :2] = 0
    torch.manual_seed(1)
    lengths = {"max_new_tokens": 16, "min_new_tokens": 16}
    options |= {"pad_token_id": 0, "return_dict_in_generate": True, **lengths}
    return model.generate(tokens, attention_mask=mask, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "batch", "options"),
    [
        ("llama", 2, {"do_sample": True}),
        slow("llama", 1, {"num_beams": 3}),
        slow("window", 2, {}),
        slow("t5", 2, {}),
    ],
    ids=str,
)
def test_generate_replays_every_token_and_a_new_call_captures_nothing(name, batch, options, device):
    twins = Twins(MODELS[name]().eval().to(device))
    for _ in range(4):
        before, tokens = twins.stats, torch.randint(3, 128, (batch, 5), device=device)
        got, wanted = (generate(model, tokens, **options) for model in (twins.fast, twins.eager))
        assert torch.equal(got.sequences, wanted.sequences)
        assert_close(list(got.past_key_values), list(wanted.past_key_values))
    assert twins.stats.captures == before.captures and not twins.stats.fallbacks
    assert twins.stats.replays >= before.replays + 3 * 14
    report = twins.fast.explain()
    assert growth.REASON in str(report) and growth.REASON not in str(report.findings)


@pytest.mark.slow
def test_a_cache_can_be_copied_cropped_and_passed_back():
    twins, tokens = Twins(MODELS["llama"]().eval()), torch.randint(3, 128, (1, 5))

    def converse(model):
        first = generate(model, tokens)
        shorter = copy.deepcopy(first.past_key_values)
        shorter.crop(-6)
        again = generate(model, first.sequences[:, :-3], past_key_values=shorter)
        more = generate(model, first.sequences, past_key_values=first.past_key_values)
        return again.sequences, more.sequences, list(shorter), list(first.past_key_values)

    assert_close(converse(twins.fast), converse(twins.eager))
    assert twins.stats.replays > 100
