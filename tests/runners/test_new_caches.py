"""A decoder that makes a cache of fixed size for each text: its prompts, and its caches' homes."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests import simulated_gpu
from tests.runners.twins import Twins
from torchquilt.runners.policy import prompts

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Cache:
    def __init__(self):
        self.keys, self.filled = None, torch.tensor(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x, cache):
        if cache.keys is None:
            cache.keys, cache.filled = x.new_zeros(len(x), 48, 6), cache.filled.to(x.device)
        cache.keys.index_copy_(1, torch.arange(x.shape[1], device=x.device) + cache.filled, x)
        cache.filled.add_(x.shape[1])
        return ((self.layer(x[:, -1:]) @ cache.keys.mT).softmax(-1) @ cache.keys).tanh()


@torch.no_grad()
def tokens(model, x, cache, count=5):
    for _ in range(count):
        yield (x := model(x, cache))


def write(model, prompt, count=5):
    cache = Cache()
    return list(tokens(model, prompt, cache, count)), vars(cache)


def warmed_up(device="cpu"):
    twins = Twins(Decoder().to(device), dynamic=True)
    write(twins.fast, torch.randn(4, 9, 6, device=device))
    return twins


@pytest.fixture(scope="module")
def twins():
    return warmed_up()


def test_a_thousand_texts_of_random_shapes_capture_once_for_each_batch_size(twins):
    choose, before = random.Random(0).randint, twins.stats
    steps = 0
    for _ in range(1000):
        prompt, count = torch.randn(choose(2, 4), choose(2, 40), 6), choose(3, 5)
        assert_close(write(twins.fast, prompt, count), write(twins.eager, prompt, count))
        steps += count - 1
    assert twins.stats.traces == 2 and twins.stats.captures == before.captures + 2
    assert twins.stats.replays == before.replays + steps - 2 and not twins.stats.fallbacks
    assert prompts.REASON in str(twins.fast.explain())


@pytest.mark.parametrize(
    "keep",
    [lambda keys: keys, lambda keys: keys[1:, 2], torch.Tensor.untyped_storage, torch.Tensor.numpy],
    ids=["tensor", "view", "storage", "numpy"],
)
def test_no_later_text_writes_to_what_is_kept_of_a_cache(twins, keep):
    kept = [keep(write(twins.fast, torch.randn(4, 3, 6))[1]["keys"]) for _ in range(4)]
    wanted, before = [each.tolist() for each in kept], twins.stats.replays
    for _ in range(3):
        prompt = torch.randn(4, 7, 6)
        assert_close(write(twins.fast, prompt), write(twins.eager, prompt))
    assert [each.tolist() for each in kept] == wanted and twins.stats.replays > before


def test_a_cache_holds_no_byte_of_a_larger_one_before_it(twins):
    write(twins.fast, torch.randn(4, 30, 6))
    keys, file = write(twins.fast, torch.randn(2, 3, 6))[1]["keys"], io.BytesIO()
    torch.save(keys, file)
    for each in (keys, copy.deepcopy(keys), torch.load(io.BytesIO(file.getvalue()))):
        assert each.untyped_storage().nbytes() == keys.nbytes and torch.equal(each, keys)


def test_a_result_that_is_only_filled_like_a_cache_has_ordinary_memory():
    fast = tq.compile(lambda x: torch.zeros(2, 4).scatter(1, x, 1.0), [tq.CUDAGraphRunner()])
    assert fast(torch.tensor([[0], [3]])).resize_(100)[:8].tolist() == [1, 0, 0, 0, 0, 0, 0, 1]


def test_texts_that_take_turns_or_run_in_threads_never_see_each_others_cache(twins):
    given, before = [torch.randn(4, length, 6) for length in (3, 3, 5, 8)], twins.stats.replays
    wanted = [write(twins.eager, prompt, 30)[0] for prompt in given]
    in_turns = zip(*(tokens(twins.fast, prompt, Cache(), 30) for prompt in given), strict=True)
    assert_close(list(zip(*in_turns, strict=True)), wanted)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: write(twins.fast, x, 30)[0], given * 3)), wanted * 3)
    assert twins.stats.replays > before + 400


def test_a_new_text_captures_nothing_even_while_the_last_is_kept(device):
    twins = warmed_up(device)
    for turn, length in enumerate([5, 5, 5, 11, 3, 5, 17]):
        before, prompt = twins.stats, torch.randn(4, length, 6, device=device)
        got = write(twins.fast, prompt, 6)
        assert_close(got, write(twins.eager, prompt, 6))
        if turn > 1:
            assert twins.stats.captures == before.captures
            assert twins.stats.replays == before.replays + 5


@pytest.mark.simulated
def test_a_token_is_one_launch_and_no_sync():
    fast, cache = warmed_up("cuda").fast, Cache()
    text = tokens(fast, torch.randn(4, 5, 6, device="cuda"), cache, 11)
    next(text)
    before = simulated_gpu.counts()
    assert len(list(text)) == 10
    done = {name: count - before[name] for name, count in simulated_gpu.counts().items()}
    assert (done["graph_launches"], done["syncs"], done["captures"]) == (10, 0, 0)
