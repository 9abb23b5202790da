"""The simulator computes what the CPU does, and counts only what a GPU would have done."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, layer_norm, scaled_dot_product_attention
from torch.testing import assert_close

from tests import simulated_gpu

pytestmark = pytest.mark.simulated


@contextlib.contextmanager
def counted():
    """The counters that moved, once the block has ended."""
    before, moved = simulated_gpu.counts(), {}
    yield moved
    after = simulated_gpu.counts()
    moved |= {name: after[name] - before[name] for name in after if after[name] != before[name]}
    moved.pop("mallocs", None)


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    """A graph of ``function``, and the tensors that its replays write."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, function()


def test_only_the_ops_own_work_is_counted():
    x = torch.arange(8.0, device="cuda")
    with counted() as eager, sync_debug_mode("error"):
        result = x.sin().clone() * 2
    assert eager == {"kernels": 2, "copies": 1, "copied_bytes": 32}
    graph, replayed = captured(lambda: x.sin().clone() * 2)
    with counted() as replay, sync_debug_mode("error"):
        graph.replay()
    replay.pop("kernels", None)  # some releases of torch set the generator's seed at each replay
    assert replay == {"graph_launches": 1, "graph_kernels": 2, "copies": 1, "copied_bytes": 32}
    assert_close([result.cpu(), replayed.cpu()], [torch.arange(8.0).sin() * 2] * 2)


def test_a_graph_freezes_addresses_and_host_scalars_and_keeps_no_tensor_alive():
    x, scale = torch.ones(256, device="cuda"), torch.tensor(2.0)
    graph, result = captured(lambda: x.neg() * scale)
    x.add_(1), scale.add_(1), graph.replay()
    assert result.tolist() == [-4] * 256
    allocated = torch.cuda.memory_allocated()
    x = result = None
    assert torch.cuda.memory_allocated() == allocated - 2048


READ_WHAT_KERNELS_WROTE = {
    "item": lambda x: x.sum().item(),
    "nonzero": lambda x: x.nonzero(),
    "nonzero with out": lambda x: torch.nonzero(x, out=x.new_empty(0)),
    "a mask": lambda x: x[x > 1],
    "writing through a mask": lambda x: x.clone().index_put_((x > 2,), x[:2]),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "bincount": lambda x: x.bincount(),
    "unique": lambda x: x.unique(return_counts=True),
    "masked_fill with a tensor": lambda x: x.masked_fill(x > 1, x.sum()),
    "equal": lambda x: torch.equal(x, x + 0),
    "a solver": lambda x: torch.linalg.eigvalsh(x.float().diag()),
}


@pytest.mark.parametrize("name", READ_WHAT_KERNELS_WROTE)
def test_an_op_that_reads_its_kernels_results_is_right_and_is_seen_to_wait(name):
    function, x = READ_WHAT_KERNELS_WROTE[name], torch.tensor([3, 0, 2, 3])
    on_device = x.cuda()
    with counted() as work, sync_debug_mode("warn"), pytest.warns(match="synchronizing CUDA"):
        result = function(on_device)
    assert work["syncs"] == 1
    assert_close(result, function(x), check_device=False)
    with sync_debug_mode("error"), pytest.raises(RuntimeError, match="synchronizing CUDA"):
        function(on_device)


def test_a_replay_draws_what_the_ops_would_have():
    x, other = torch.ones(1000, device="cuda"), torch.Generator("cuda").manual_seed(1)

    def draw():
        return torch.rand(3, device="cuda"), dropout(x), dropout(x)

    graph, replayed = captured(draw)
    for seed in range(2):
        torch.manual_seed(seed)
        wanted = [draw(), draw()]
        torch.manual_seed(seed)
        x.clone().normal_(generator=other)
        for each in wanted:
            graph.replay()
            assert_close(replayed, each)
        assert not torch.equal(wanted[0][1], wanted[0][2])
        assert not torch.equal(wanted[0][1], wanted[1][1])


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(SDPBackend.EFFICIENT_ATTENTION, torch.float32), (SDPBackend.FLASH_ATTENTION, torch.float16)],
)
def test_attention_drops_the_same_weights_in_its_forward_and_backward(backend, dtype):
    q, k, grad = torch.randn(3, 1, 2, 8, 8, device="cuda", dtype=dtype)

    def step():
        # With the identity for values, the output is the weights that were kept.
        leaves = [q.detach(), k.detach(), torch.eye(8, out=q.new_empty(0)).repeat(1, 2, 1, 1)]
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(*(x.requires_grad_() for x in leaves), dropout_p=0.5)
        return leaves, out.detach(), torch.autograd.grad(out, leaves, grad)

    graph, replayed = captured(step)
    torch.manual_seed(1), graph.replay(), torch.manual_seed(1)
    leaves, out, grads = step()
    assert_close(replayed[1:], (out, grads))
    assert 0.3 < (out == 0).float().mean() < 0.7
    wanted = ((leaves[0] @ leaves[1].mT / 8**0.5).softmax(-1) * (out != 0) * 2) @ leaves[2]
    tolerance = {"atol": 5e-3, "rtol": 5e-3} if dtype == torch.float16 else {}
    assert_close((out, grads), (wanted, torch.autograd.grad(wanted, leaves, grad)), **tolerance)


def test_inductors_kernels_compute_eagers_values_and_are_replayed():
    def function(x):
        normal = layer_norm(x, x.shape[-1:]).tanh()
        return normal.softmax(-1), normal.argmax(-1), x.bfloat16()

    x = torch.randn(5, 3000, device="cuda")
    compiled = torch.compile(function)
    graph, replayed = captured(lambda: compiled(x))
    x.normal_(), graph.replay()
    assert_close(replayed, function(x.cpu()), check_device=False)
    assert torch.equal(replayed[2], x.bfloat16())


def test_a_kernel_that_fails_in_a_replay_is_an_error():
    x, index = torch.ones(2, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")
    graph, _ = captured(lambda: x[index])
    index.fill_(2)
    with pytest.raises(RuntimeError, match="a simulated kernel failed"):
        graph.replay()


def test_without_values_real_sizes_are_only_counted():
    with simulated_gpu.without_values():
        x = torch.empty(30 << 30, dtype=torch.uint8, device="cuda")
        with counted() as work:
            x.clone().add_(1)
        assert x[:9].fill_(1).nonzero().numel() == 0
    assert work == {"kernels": 16, "copies": 1, "copied_bytes": 30 << 30}
    assert x[:9].fill_(1).nonzero().numel() == 9
    del x
    torch.cuda.empty_cache()


def test_the_memory_limit_is_the_devices_size():
    with simulated_gpu.memory_limit(8 << 30):
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties().total_memory
        assert torch.cuda.mem_get_info()[1] == 8 << 30
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(9 << 30, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties().total_memory > 9 << 30


def test_a_child_process_has_values_too():
    code = "import torch; assert torch.ones(3, device='cuda').sum() == 3"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_number_can_be_raised_to_a_tensor():
    exponent = torch.arange(4.0)
    assert_close((2.5 ** exponent.cuda()).cpu(), 2.5**exponent)
