"""transformers' ``generate``, unedited: eager's tokens, and a replay for each step."""

import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tests.runners.twins import Twins
from torchquilt.runners.policy import growth

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")

SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
WHISPER = {
    "vocab_size": 128,
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
    "encoder_layers": 1,
    "decoder_layers": 2,
    **{f"{side}coder_attention_heads": 2 for side in ("en", "de")},
    **{f"{side}coder_ffn_dim": 48 for side in ("en", "de")},
}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **HEADS)),
    "window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **HEADS, sliding_window=9)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=128, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)),
}
caches = pytest.mark.parametrize("cache", [None, "static"], ids=["growing", "static"])


def twins_of(name, device="cpu"):
    torch.manual_seed(0)
    return Twins(MODELS[name]().eval().to(device))


def generate(model, given, count=12, pads=True, **options):
    if not given.is_floating_point():
        options["attention_mask"] = mask = torch.ones_like(given)
        mask[1:, : pads * (given.shape[1] // 2)] = 0
    torch.manual_seed(1)
    options = {"max_new_tokens": count, "min_new_tokens": count, **options}
    options |= {"pad_token_id": 0, "return_dict_in_generate": True, "disable_compile": True}
    return model.generate(given, **options)


def cache_of(result):
    return result.cache if "cache" in result else result.past_key_values


def contents(cache):
    parts = [cache] if hasattr(cache, "layers") else [cache.self_attention_cache]
    return [(layer.keys, layer.values) for part in parts for layer in part.layers]


def agree(twins, given, *args, **options):
    got, wanted = (generate(model, given, *args, **options) for model in (twins.fast, twins.eager))
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(contents(cache_of(got)), contents(cache_of(wanted)))
    return got


def tokens(batch, length, device="cpu"):
    return torch.randint(3, 128, (batch, length), device=device)


@pytest.fixture(scope="module")
def llama():
    twins = twins_of("llama")
    agree(twins, tokens(2, 5))
    return twins


def test_other_lengths_and_batch_sizes_need_no_trace_and_other_lengths_no_capture(llama):
    agree(llama, tokens(3, 4))
    before = llama.stats
    for length in [*range(2, 16), 5, 5, 5]:
        agree(llama, tokens(2 + length % 2, length), 4)
    assert (llama.stats.traces, llama.stats.captures) == (2, before.captures)
    assert llama.stats.replays >= before.replays + 17 * 3 * 3 and not llama.stats.fallbacks
    report = llama.fast.explain()
    assert growth.REASON in str(report) and growth.REASON not in str(report.findings)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}], ids=str)
def test_sampling_and_beams(llama, options):
    before = llama.stats.replays
    agree(llama, tokens(2, 7), **options)
    assert llama.stats.replays >= before + 30 and llama.stats.traces == 2


def test_a_stream_that_stops_early(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    given, streams, before = tokens(2, 6), (Streamer(), Streamer()), llama.stats.replays
    ends = generate(llama.eager, given).sequences[:, 9].tolist()
    for model, streamer in zip((llama.fast, llama.eager), streams, strict=True):
        generate(model, given, min_new_tokens=2, eos_token_id=ends, streamer=streamer)
    assert_close(*streams)
    assert len(streams[0]) < 12 and llama.stats.replays > before


def test_generations_in_threads_never_see_each_others_cache(llama):
    given, before = [tokens(2, length) for length in (4, 4, 6, 9)], llama.stats.replays
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda each: generate(llama.fast, each).sequences, given))
    assert_close(got, [generate(llama.eager, each).sequences for each in given])
    assert llama.stats.replays >= before + 4 * 33


@pytest.mark.slow
def test_the_plugin_does_not_import_transformers():
    script = "import sys, torch, torchquilt as tq; tq.compile(torch.nn.Tanh(), [])(torch.ones(2))"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'transformers' not in sys.modules"], check=True
    )


@pytest.mark.slow
@caches
@pytest.mark.parametrize("name", MODELS)
def test_every_token_replays_and_a_new_call_captures_nothing(name, cache, device):
    twins = twins_of(name, device)
    for turn, length in enumerate([12, 12, 10, 12, 11]):
        sound = torch.randn(2, 8, 24, device=device)
        given = sound if name == "whisper" else tokens(2, 12 if name == "t5" else length, device)
        before = twins.stats
        agree(twins, given, cache_implementation=cache)
        if turn > 1:
            assert (twins.stats.traces, twins.stats.captures) == (before.traces, before.captures)
            assert twins.stats.replays >= before.replays + 10
    agree(twins, given, cache_implementation=cache, num_beams=2)
    assert not twins.stats.fallbacks


@pytest.mark.slow
@caches
def test_a_thousand_calls_of_random_shapes_stop_tracing_and_capturing(cache):
    twins, rng = twins_of("llama"), random.Random(0)
    generate(twins.fast, tokens(2, 24), 6, cache_implementation=cache)  # the longest comes first
    for call in range(1000):
        given = tokens(rng.randint(1, 3), rng.choice([1, 1, 1, *range(2, 25)]))
        options = rng.choice([{}, {"do_sample": True}, {"num_beams": 2}])
        how = given, rng.randint(3, 6), rng.random() < 0.5
        got = generate(twins.fast, *how, cache_implementation=cache, **options).sequences
        if call % 10 == 0:
            wanted = generate(twins.eager, *how, cache_implementation=cache, **options).sequences
            assert torch.equal(got, wanted)
        if call == 500:
            halfway = twins.stats
    assert twins.stats.traces == halfway.traces <= 10
    assert twins.stats.captures == halfway.captures <= 50 and not twins.stats.fallbacks


@pytest.mark.slow
@caches
def test_a_cache_can_be_copied_cropped_and_passed_back(cache):
    twins, given = twins_of("llama"), tokens(2, 5)

    def converse(model):
        room = {"cache_implementation": cache, "max_cache_len": 40} if cache else {}
        first = generate(model, given, pads=False, **room)
        kept, shorter = cache_of(first), copy.deepcopy(cache_of(first))
        shorter.crop(-6)
        again = generate(model, first.sequences[:, :-3], pads=False, past_key_values=shorter)
        more = generate(model, first.sequences, pads=False, past_key_values=kept)
        return again.sequences, more.sequences, contents(shorter), contents(kept)

    assert_close(converse(twins.fast), converse(twins.eager))
    assert twins.stats.replays > 25 and not twins.stats.fallbacks
