"""Two gloo ranks under torchrun, against the uncompiled run."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

OVERLAP = """
import sys, torch, torch.distributed as dist, torchquilt as tq
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
sys.path.insert(0, sys.argv[1])
from distributed import Block

def hook(_, bucket):
    seen.append(fast.stats.replays)
    return allreduce_hook(None, bucket)

dist.init_process_group("gloo")
fast = tq.compile(torch.nn.Sequential(*(Block() for _ in range(4))), ["CUDAGraphRunner"])
model, seen = torch.nn.parallel.DistributedDataParallel(fast, bucket_cap_mb=0.1), []
model.register_comm_hook(None, hook)
for _ in range(5):
    seen.clear()
    model(torch.randn(8, 64)).sum().backward()
assert seen[0] < seen[-1], f"no bucket was reduced before the last replay of the backward: {seen}"
dist.destroy_process_group()
"""

WHOLE_STEP = """
import sys, torch, torch.distributed as dist, torchquilt as tq
sys.path.insert(0, sys.argv[1])
from distributed import Block, DTensor, ddp, fsdp

def step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()

def trained(spread, step):
    torch.manual_seed(0)
    model = spread(torch.nn.Sequential(Block(), Block()), dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    torch.manual_seed(dist.get_rank())
    losses = [step(model, optimizer, torch.randn(8, 64)) for _ in range(20)]
    return losses, [w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters()]

dist.init_process_group("gloo")
for spread in ddp, fsdp:
    fast = tq.compile(step, ["CUDAGraphRunner"])
    torch.testing.assert_close(trained(spread, fast), trained(spread, step))
    replayed = {name for name, r in fast.regions.items() if getattr(r.callable, "replays", 0)}
    assert {"fwd", "bwd"} <= {name.split(".")[1] for name in replayed}, replayed
dist.destroy_process_group()
"""


def torchrun(*arguments, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, **environment, "PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dumps, cache = tmp_path_factory.mktemp("dumps"), tmp_path_factory.mktemp("shared")
    printed = torchrun(
        *(ROOT / "examples/distributed.py", "ddp", "fsdp", "tensor"),
        TORCHQUILT_DUMP_DIR=dumps,
        TORCHQUILT_CACHE_DIR=cache,
    )
    return printed, dumps


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tensor"])
def test_two_ranks_train_as_they_do_uncompiled_and_replay(run, name):
    stats = ast.literal_eval(re.search(rf"{name}: equal to the uncompiled run; (.*)", run[0])[1])
    assert stats["replays"] > 0


def test_each_rank_dumps_into_a_folder_of_its_own(run):
    assert len({path.parent for path in run[1].glob("*/graph_0")}) == 2


def test_ddp_reduces_gradients_while_the_backward_still_runs(tmp_path):
    (script := tmp_path / "overlap.py").write_text(OVERLAP)
    torchrun(script, ROOT / "examples")


@pytest.mark.slow
def test_a_whole_step_on_two_ranks_leaves_eagers_weights(tmp_path):
    (script := tmp_path / "step.py").write_text(WHOLE_STEP)
    torchrun(script, ROOT / "examples")
