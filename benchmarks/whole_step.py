"""A training step compiled whole, against a compiled model and torch's compiled optimizer.

python -m benchmarks.whole_step
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchquilt as tq
from benchmarks import report, timing, workloads

OURS = "torchquilt, whole step"


def _step(workload: workloads.Workload, name: str) -> Callable[[], Any]:
    model: Any = workload.own_model()
    fused = None if name == "torch.compile" else True  # torch does not compile the fused one
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)
    update: Any = lambda: optimizer.step()  # noqa: E731
    if name == "torch.compile":
        model, update = torch.compile(model), torch.compile(update)
    elif name == "torchquilt, model":
        model = tq.compile(model)

    def step() -> Any:
        loss = model(**workload.inputs).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.detach()

    return tq.compile(step, fullgraph=True) if name == OURS else step


def main() -> None:
    """Print the time of a step for each, and how many times faster the whole step is."""
    parser = argparse.ArgumentParser(description=__doc__)
    peers = ["torchquilt, model", "torch.compile", "eager"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--depth", type=int, help="the number of layers")
    parser.add_argument("--seconds", type=float, default=5.0, help="to time each for")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    workload = workloads.build("train", given.device, depth=given.depth)
    steps = {name: _step(workload, name) for name in (OURS, *given.peers)}
    for step in steps.values():
        for _ in range(5):
            step()
    times = timing.interleave(steps, given.device, seconds=given.seconds)
    rows = [
        [name, f"{each.median * 1e3:.2f}", str(timing.speedup(times[OURS], each))]
        for name, each in times.items()
    ]
    table = report.markdown(["", "step, ms", "the whole step is faster by"], rows)
    text = f"{report.machine(given.device)}\n\n{table}"
    report.save(given.out, "whole_step", {name: each.median for name, each in times.items()}, text)
    print(text)


if __name__ == "__main__":
    main()
