import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.testing import assert_close

import torchquilt as tq
from torchquilt._compat import dynamo
from torchquilt._native.cache import cache_folder
from torchquilt.transforms.inductor import batch
from torchquilt.transforms.inductor.cache import DiskCache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHQUILT_CACHE_MB", raising=False)
    return tmp_path / "regions"


@dataclass(frozen=True)
class Tag(tq.Transform):
    stage = tq.Stage.PARTITION
    value: int = 0

    def apply(self, program):
        return program


def compiles(*passes, **options):
    """How many regions a fresh compile sends to Inductor. A lone product needs no C++."""
    fast = tq.compile(lambda a, b: a @ b, [*passes, tq.Inductor(**options)])
    a, b = torch.randn(2, 3, 3)
    assert_close(fast(a, b), a @ b)
    assert fast.regions["g0.inf.r0"].compiler == "Inductor"
    return fast.stats.compiled_regions


@torch.no_grad()
def test_a_deeper_model_reuses_the_blocks_of_a_shallower_one():
    for depth, expected in ((3, 1), (6, 0)):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth))
        model, x = nn.Sequential(*blocks), torch.randn(2, 8)
        fast = tq.compile(model, [tq.ShareRepeats(), tq.Inductor()])
        assert_close(fast(x), model(x))
        assert fast.stats.compiled_regions == expected
        assert [region.compiler for region in fast.regions.values()] == ["Inductor"] * depth


def test_a_dynamic_region_is_reused_only_where_its_assumptions_hold():
    def product(a, b):
        return a @ b if len(a) > 4 else a @ b  # noqa: RUF034  (the branch bounds the size)

    def compiled_for(*counts):
        fast = tq.compile(product, [tq.Inductor()], dynamic=True)
        for rows in counts:
            a, b = torch.randn(rows, 10), torch.randn(10, 11)
            assert_close(fast(a, b), a @ b)
        assert {region.compiler for region in fast.regions.values()} == {"Inductor"}
        return fast.stats.traces, fast.stats.compiled_regions

    assert [compiled_for(5, 6), compiled_for(7, 9), compiled_for(3)] == [(1, 1), (1, 0), (1, 1)]


def test_code_for_sizes_from_two_does_not_serve_sizes_from_one():
    def compiled_in(context, *counts):
        fast = tq.compile(lambda a, b: a @ b, [tq.Inductor()])
        for rows in counts:
            a, b = torch.randn(rows, 12), torch.randn(12, 13)
            dynamo.maybe_mark_dynamic(a, 0)
            with context():
                assert_close(fast(a, b), a @ b)
        return fast.stats.traces, fast.stats.compiled_regions

    assert compiled_in(contextlib.nullcontext, 5, 6) == (1, 1)
    assert [compiled_in(dynamo.sizes_from_one, 5, 1) for _ in range(2)] == [(1, 1), (1, 0)]


def test_the_key_covers_options_code_threads_and_torch(monkeypatch):
    assert [compiles(Tag()), compiles(Tag())] == [1, 0]
    assert compiles(Tag(1)) == 1
    assert compiles(Tag(), options={"pick_loop_orders": False}) == 1
    with monkeypatch.context() as patch:
        patch.setattr(Tag, "apply", lambda self, program: program or None)
        assert compiles(Tag()) == 1
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 3)
        assert compiles(Tag()) == 1
    assert f"torch {torch.__version__}" in batch.host_features()
    with monkeypatch.context() as patch:
        patch.setattr(batch, "host_features", lambda: frozenset(["torch 9.0"]))
        assert compiles(Tag()) == 1
    assert compiles(Tag()) == 0


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b.replace(b"buf0", b"buf1", 1)]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_an_entry_under_the_wrong_name_is_a_miss():
    cache = DiskCache()
    cache.put("a", 1)
    cache._path("a").rename(cache._path("b"))
    assert cache.get("b") is None


def test_a_write_that_is_cut_short_leaves_the_old_entry_and_is_swept_up(folder, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    cache = DiskCache()
    cache.put("key", "old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", die)
        cache.put("key", "new")
    assert cache.get("key") == "old"
    (partial,) = folder.glob("*.partial")
    os.utime(partial, (0, 0))
    cache.put("other", 1)
    assert not partial.exists()


def test_concurrent_writers_and_readers_see_only_whole_entries(monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_MB", "0.2")

    def work(turn):
        cache, key = DiskCache(), str(turn % 5)
        cache.put(key, key * 50_000)
        return cache.get(key) in (None, key * 50_000)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))


def test_past_its_limit_the_entry_used_longest_ago_goes(folder, monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_MB", "1")
    cache = DiskCache()
    for age, key in enumerate("abc"):
        cache.put(key, "x" * 300_000)
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.put("d", "x" * 300_000)
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file stands here")
    assert [compiles(), compiles()] == [1, 1]


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_MB", "plenty")
    with pytest.raises(tq.QuiltError, match="number of megabytes"):
        compiles()


def test_the_cache_follows_a_folder_chosen_for_inductor(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHQUILT_CACHE_DIR")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert cache_folder() == tmp_path / "torchquilt"


def _swap_operands(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        node.args = node.args[::-1]


class SwapOperands(CustomGraphPass):
    def __init__(self, identifier):
        self.identifier = identifier

    def __call__(self, graph):
        _swap_operands(graph)

    def uuid(self):
        return self.identifier


@pytest.mark.parametrize("hook", ["post_grad_custom_post_pass", "joint_custom_pre_pass"])
@pytest.mark.parametrize("as_option", [False, True])
@pytest.mark.parametrize(
    ("custom", "is_kept"),
    [(SwapOperands("swap"), True), (SwapOperands(None), False), (_swap_operands, False)],
)
def test_inductors_custom_passes_are_in_the_key_or_nothing_is_kept(
    hook, as_option, custom, is_kept
):
    def compiles_swapped():
        given = {hook: custom}
        fast = tq.compile(lambda a, b: a @ b, [tq.Inductor(options=given if as_option else None)])
        a, b = torch.randn(2, 3, 3)
        with config.patch({} if as_option else given):
            assert_close(fast(a, b), b @ a)
        return fast.stats.compiled_regions

    assert [compiles_swapped(), compiles(), compiles_swapped()] == [1, 1, 0 if is_kept else 1]
