"""A model that was compiled for ``tq.Generate`` serves every request within those bounds."""

import copy
import functools
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf

import torchquilt as tq
from tests import models
from tests.torchquilt.artifact import prompts
from tests.torchquilt.artifact.subjects import saved
from torchquilt.artifact import read_report

ROOT = Path(__file__).parents[3]
BOUNDS = tq.Generate(batch=4, length=24)
ONE = torch.tensor([[5, 6, 7]])


def small(name, **config):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = getattr(hf, f"{name}Config")(**sizes | heads | config)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def python(*args, given=None, **more):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **more}
    run = {"env": environment, "input": given, "stdout": subprocess.PIPE, "cwd": ROOT}
    return subprocess.run([sys.executable, *map(str, args)], check=True, **run).stdout


@functools.cache
def shipped(device):
    model = models.gpt2(layers=1)[0].eval().to(device)
    return model, saved(tq.aot_compile(model, [BOUNDS], [tq.CUDAGraphRunner()]))


def test_every_request_within_the_bounds_gives_eagers_tokens_without_a_trace(device):
    model, data = shipped(device.type)
    loaded = tq.load(data)
    prompts.check(loaded, model, BOUNDS, 16)
    assert (loaded.stats.traces, loaded.stats.fallbacks) == (0, 0)
    assert loaded.stats.replays


def test_a_request_outside_the_bounds_is_told_which():
    loaded = tq.load(shipped("cpu")[1])
    beams, embeds = {"num_beams": 3}, {"inputs_embeds": torch.ones(1, 3, 32)}
    for tokens, options, cause in [
        (ONE.repeat(5, 1), {}, r"5 sequences are over batch=4 .* tq.Generate\(batch=5, length=5\)"),
        (ONE.repeat(2, 1), beams, r"6 sequences \(a batch of 2, times num_beams=3\)"),
        (ONE, {"max_new_tokens": 22}, r"25 tokens \(a prompt of 3 and max_new_tokens=22\) .*=24"),
        (ONE, {"max_new_tokens": None, "max_length": 25}, r"\(max_length\) are over length=24"),
        (ONE, {"cache_implementation": "static"}, 'add tq.Generate.*cache="static"'),
        (ONE, {"use_cache": False}, "use_cache=False"),
        (ONE, {"output_hidden_states": True}, "output_hidden_states"),
        (ONE, {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        (ONE, {"token_type_ids": ONE}, "token_type_ids"),
        (None, embeds, "inputs_embeds"),
    ]:
        with pytest.raises(tq.GuardError, match=cause):
            loaded.generate(tokens, **{"max_new_tokens": 2, **options})
    assert (loaded.stats.traces, loaded.stats.captures) == (0, 0)


def test_the_bounds_travel_with_a_copy_and_give_way_to_on_miss():
    model, data = shipped("cpu")
    assert tq.read_manifest(data)["generate"] == [{"batch": 4, "length": 24, "cache": "dynamic"}]
    with pytest.raises(tq.GuardError, match="length=24"):
        tq.load(saved(copy.deepcopy(tq.load(data)))).generate(ONE, max_new_tokens=30)
    lenient = tq.load(data, model=model, on_miss="compile")
    tokens = ONE.repeat(5, 8)
    expected = model.generate(tokens, max_new_tokens=3)
    assert torch.equal(lenient.generate(tokens, max_new_tokens=3), expected)


def test_graphs_are_built_when_needed_and_every_view_has_them_all():
    model, data = shipped("cpu")
    fresh, used = tq.load(data), tq.load(data)
    expected = model.generate(ONE, max_new_tokens=3)
    with ThreadPoolExecutor(3) as pool:
        for tokens in pool.map(lambda _: used.generate(ONE, max_new_tokens=3), range(3)):
            assert torch.equal(tokens, expected)
    assert len(used._quilt_dispatcher.tracer.backend.scope.programs) == 2
    names = [region["name"] for region in read_report(data)["regions"]]
    assert [region["name"] for region in fresh.explain().to_dict()["regions"]] == names
    assert list(used.regions) == names


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"batch": 0}, "batch="),
        ({"batch": True}, "batch="),
        ({"length": 1}, "at least 2"),
        ({"length": 8.0}, "whole number"),
        ({"cache": "paged"}, '"dynamic" or "static"'),
    ],
)
def test_bounds_that_mean_nothing_are_refused(fields, cause):
    with pytest.raises(tq.QuiltError, match=cause):
        tq.Generate(**{"batch": 1, "length": 8, **fields})


def test_a_model_that_cannot_be_covered_is_refused_before_it_is_compiled():
    windowed = small("Mistral", sliding_window=4)
    for model, cache, cause in [
        (torch.nn.Linear(2, 2), "dynamic", "Linear is not one"),
        (models.t5(1)[0], "dynamic", "encoder-decoder"),
        (windowed, "static", 'Use cache="dynamic"'),
    ]:
        with pytest.raises(tq.QuiltError, match=cause):
            tq.aot_compile(model, tq.Generate(batch=1, length=8, cache=cache))


@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_the_model_is_left_as_it_was(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    model = models.gpt2(layers=1)[0].eval()
    names, state = set(vars(model)), torch.get_rng_state()
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tq.aot_compile(model, [tq.Generate(batch=1, length=3, cache="static")], [])
    assert 'compiling tq.Generate(batch=1, length=3, cache="static")' in terminal.getvalue()
    assert set(vars(model)) == names and torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "cache"),
    [
        ("Llama", {}, "dynamic"),
        ("Llama", {}, "static"),
        ("Mistral", {"sliding_window": 8}, "dynamic"),
        ("Qwen3", {"attn_implementation": "eager"}, "dynamic"),
    ],
)
def test_a_new_process_with_no_compiler_serves_the_bounds(name, config, cache, device, tmp_path):
    bounds = tq.Generate(batch=4, length=40, cache=cache)
    tq.aot_compile(small(name, **config).to(device), [bounds]).save(tmp_path / "lm.quilt")
    alone = {"CXX": "absent", "TORCHQUILT_CACHE_DIR": str(tmp_path / "empty")}
    said = python("-m", prompts.__name__, tmp_path / "lm.quilt", 40, **alone)
    assert b"traces=0, compiled_regions=0" in said and b"fallbacks=0" in said
    assert b"replays=0" not in said


@pytest.mark.slow
def test_compiling_ahead_again_takes_every_region_from_the_disk():
    bounds, model = tq.Generate(batch=1, length=8), small("Llama", intermediate_size=40)
    first, second = (tq.aot_compile(model, [bounds]) for _ in range(2))
    assert first.stats.compiled_regions and not second.stats.compiled_regions
    assert second.stats.traces == first.stats.traces
    prompts.check(second, model, bounds, 8)


@pytest.mark.slow
def test_the_example_client_runs_what_the_example_server_sends(tmp_path):
    small("Llama", vocab_size=384, num_hidden_layers=1).save_pretrained(tmp_path)
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    sent = python("examples/ship_server.py", tmp_path)
    said = python("examples/ship_client.py", tmp_path, given=sent, CXX="absent")
    assert b"traces=0" in said and b"over length=512" in said
