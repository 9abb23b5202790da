"""Train on several processes, compiled and uncompiled, and check that the two agree.

torchrun --nproc-per-node 2 examples/distributed.py ddp fsdp tensor
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchquilt as tq

DEVICE = "cuda" if torch.cuda.device_count() >= int(os.environ.get("WORLD_SIZE", 2)) else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def ddp(model, mesh):
    # Small buckets, so that even this small model's gradients are reduced in several steps.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.2)


def fsdp(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def train(model, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator, losses = torch.Generator().manual_seed(seed), []
    for _ in range(10):
        loss = model(torch.randn(8, 64, generator=generator).to(DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    weights = [w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters()]
    return torch.tensor(losses), weights


def main(names):
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for name in names:
        spread = {"ddp": ddp, "fsdp": fsdp, "tensor": tensor}[name]
        torch.manual_seed(0)
        model = nn.Sequential(*(Block() for _ in range(4))).to(DEVICE)
        seed = 0 if name == "tensor" else dist.get_rank()
        wanted = train(spread(copy.deepcopy(model), mesh), seed)
        fast = tq.compile(spread(model, mesh))
        torch.testing.assert_close(train(fast, seed), wanted)
        if dist.get_rank() == 0:
            print(f"{name}: equal to the uncompiled run; {dict(fast.stats)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:] or ["ddp"])
