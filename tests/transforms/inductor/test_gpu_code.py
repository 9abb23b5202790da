"""Code for a GPU is stored whole, and is used only where it is right."""

import io
import json
import shutil
import types
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from torchquilt.transforms.inductor import CompiledRegion, gpu

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_DIR", str(tmp_path / "quilt"))


@pytest.fixture
def triton_builds(tmp_path, monkeypatch):
    """Call it to empty Triton's and Inductor's caches, and get a list of later compilations."""
    import triton

    def start():
        builds, compile_ = [], triton.compile
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setattr(
            triton, "compile", lambda *a, **k: builds.append(a) or compile_(*a, **k)
        )
        return builds

    return start


@pytest.fixture
def another_gpu(monkeypatch):
    def swap():
        real = torch.cuda.get_device_properties(0)
        other = types.SimpleNamespace(name="Other GPU", major=real.major, minor=real.minor)
        cuda = types.SimpleNamespace(device_count=lambda: 1, get_device_properties=lambda _: other)
        monkeypatch.setattr(gpu, "torch", types.SimpleNamespace(**{**vars(torch), "cuda": cuda}))

    return swap


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())


def scaled(x):
    return (x.sin() * 2).softmax(-1)


def saved(fast):
    fast.save(file := io.BytesIO())
    return file.getvalue()


def agrees_in_training(fast, model, rows=4):
    for _ in range(3):
        x, results = torch.randn(rows, 8, device="cuda"), []
        for each in (fast, model):
            out = each(x)
            results.append((out, torch.autograd.grad(out.square().sum(), [*each.parameters()])))
        assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_model_trains_with_no_kernel_compiled(triton_builds, dynamic):
    model = nn.Sequential(block(), block()).cuda()
    fast = tq.compile(model, dynamic=dynamic)
    agrees_in_training(fast, model)
    file, builds = saved(fast), triton_builds()
    loaded = tq.load(file)
    agrees_in_training(loaded, model, rows=6 if dynamic else 4)
    assert all("@triton.jit" in region.code for region in loaded.regions.values())
    assert (builds, loaded.stats.compiled_regions, loaded.stats.traces) == ([], 0, 0)
    assert loaded.stats.replays
    agrees_in_training(tq.load(saved(loaded)), model)
    assert builds == []


def test_the_disk_cache_holds_the_binaries_for_one_kind_of_gpu(triton_builds, another_gpu):
    def compiles():
        fast, x = tq.compile(scaled, [tq.Inductor()]), torch.randn(4, 8, device="cuda")
        assert_close(fast(x), scaled(x))
        return fast.stats.compiled_regions

    assert compiles() == 1
    builds = triton_builds()
    assert (compiles(), builds) == (0, [])
    another_gpu()
    assert compiles() == 1


def test_on_another_kind_of_gpu_a_load_rebuilds_and_says_so(another_gpu):
    model, x = block().cuda().requires_grad_(False), torch.randn(4, 8, device="cuda")
    (fast := tq.compile(model))(x)
    (plain := tq.compile(model, [tq.Inductor()]))(x)
    file, data = saved(fast), plain.regions["g0.inf.r0"].callable.to_data()
    another_gpu()
    with pytest.warns(tq.QuiltWarning, match=r"as cuda:0 \(here: Other GPU.*rebuilt"):
        loaded = tq.load(file)
    assert_close(loaded(x), model(x))
    assert loaded.stats.compiled_regions == 1
    with pytest.raises(tq.QuiltError, match="here: Other GPU"):
        CompiledRegion.from_data(data)


def test_gpu_code_is_not_tied_to_the_hosts_instruction_sets(tmp_path):
    (fast := tq.compile(scaled))(torch.randn(4, 8, device="cuda"))
    fast.save(tmp_path / "model.quilt")
    manifest = json.loads(zipfile.ZipFile(tmp_path / "model.quilt").read("manifest.json"))
    assert manifest["cpu_features"] == [] and list(manifest["gpus"]) == ["cuda:0"]


def test_a_kernel_whose_binary_was_deleted_is_stored_as_source(triton_builds, tmp_path):
    def function(x):
        return x.cos() * 1234.5

    triton_builds()
    fast, x = tq.compile(function, [tq.Inductor()]), torch.randn(4, 8, device="cuda")
    fast(x)
    shutil.rmtree(tmp_path / "TRITON_CACHE_DIR")
    data = json.loads(json.dumps(fast.regions["g0.inf.r0"].callable.to_data()))
    assert_close(CompiledRegion.from_data(data)(x)[0], function(x))


@pytest.mark.parametrize("offset", range(5))
def test_kernels_see_only_aligned_inputs_and_writes_reach_the_original(offset, monkeypatch):
    def function(x, y):
        return x.add_(y.sin()) * 2

    fast = tq.compile(function, [tq.Inductor()])
    fast(torch.randn(4, 8, device="cuda"), torch.randn(8, device="cuda").expand(4, 8))
    code, addresses = fast.regions["g0.inf.r0"].callable, []
    for kernel in code.gpu.kernels.values():

        def spy(*args, run=kernel.tuner.run, **kwargs):
            addresses.extend(each.data_ptr() for each in args if torch.is_tensor(each))
            return run(*args, **kwargs)

        monkeypatch.setattr(kernel.tuner, "run", spy)
    memory, results = torch.randn(2, 40, device="cuda"), []
    for each in (fast, function):
        first, second = (row.clone()[offset:] for row in memory)
        results.append((each(first[:32].view(4, 8), second[:8].expand(4, 8)), first))
    assert_close(*results)
    assert addresses and not any(address % 16 for address in addresses)


def test_a_region_on_both_devices_is_stored_whole():
    def function(x, y):
        return x.sin() + 1, y.cos() * 2

    fast, x, y = tq.compile(function, [tq.Inductor()]), torch.randn(8), torch.randn(8).cuda()
    fast(x, y)
    code = CompiledRegion.from_data(fast.regions["g0.inf.r0"].callable.to_data())
    assert code.library and code.gpu.kernels
    assert_close(tuple(code(x, y)), function(x, y))
