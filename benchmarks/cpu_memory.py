"""What captures of many shapes add to a process's memory on the CPU, beside eager's own need.

    python -m benchmarks.cpu_memory

Each figure comes from a process of its own. It is the peak over four calls at each shape,
less the size of the process once the model is built and traced.
"""

import multiprocessing
from collections.abc import Callable, Sequence

import torch
from torch import nn

import torchquilt as tq
from benchmarks import report, workloads
from benchmarks.memory import Peak

_CALLS = 4
Case = tuple[nn.Module, Callable[[nn.Module, int], object], Sequence[int]]


def _wide_output() -> Case:
    @torch.no_grad()
    def call(model: nn.Module, rows: int) -> object:
        return model(torch.randn(rows, 16))

    return nn.Sequential(nn.Linear(16, 1024), nn.Tanh()), call, range(4096, 4096 + 41)


def _training() -> Case:
    def call(model: nn.Module, length: int) -> None:
        tokens = torch.randint(0, 1024, (4, length))
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return workloads.build("train").model, call, range(97, 97 + 32)


CASES = {"41 shapes with a 16 MB result": _wide_output, "`train` at 32 lengths": _training}


def growth(case: str, compiled: bool) -> tuple[float, float, int]:
    """The megabytes that the calls add, those of the largest capture alone, and the replays."""
    torch.set_num_threads(1)
    model, call, sizes = CASES[case]()
    runner = tq.CUDAGraphRunner()
    if compiled:
        model = tq.compile(model, [tq.ShareRepeats(), tq.Inductor(), runner], dynamic=True)
    for _ in range(3):
        call(model, max(sizes))
    largest = sum(capture.bytes for capture in runner.cache.values()) / 2**20
    runner.clear()
    with Peak() as idle:
        pass
    with Peak() as busy:
        for size in sizes:
            for _ in range(_CALLS):
                call(model, size)
    return busy.megabytes - idle.megabytes, largest, model.stats.replays if compiled else 0


def main() -> None:
    """Print the table."""
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in CASES:
            eager = pool.apply(growth, (case, False))[0]
            rows.append([case, *(f"{n:.0f}" for n in (eager, *pool.apply(growth, (case, True))))])
    print(report.markdown(["MB", "eager", "ours", "one shape's captures", "replays"], rows))


if __name__ == "__main__":
    main()
