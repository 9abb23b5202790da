"""How the time to cut a graph grows with its size: ten times the nodes, in turns.

python -m benchmarks.partition
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule

import torchquilt as tq
from benchmarks import report
from torchquilt.regions.partition import partition

aten = torch.ops.aten


def residual_chain(size: int) -> tq.Program:
    """``size`` nodes. Every tenth is a ``cumsum`` to cut around, and residuals span them."""
    graph, value = Graph(), torch.empty(4, device="meta")
    x = skip = graph.placeholder("x")
    for index in range(size):
        if index % 10 == 4:
            x = graph.call_function(aten.cumsum.default, (x, 0))
        elif index % 10 == 9:
            x = skip = graph.call_function(aten.add.Tensor, (x, skip))
        else:
            x = graph.call_function(aten.sin.default, (x,))
    for node in graph.nodes:
        node.meta["val"] = value
    graph.output((x,))
    return tq.Program("g0.inf", "inf", GraphModule(torch.nn.Module(), graph))


CUTS: dict[str, Callable[[tq.Program], object]] = {
    "two labels": lambda p: partition(p, lambda node: node.target is aten.cumsum.default, "cut"),
    "SplitAt": tq.SplitAt(aten.cumsum).apply,
    "ShareRepeats": tq.ShareRepeats().apply,
}


def _seconds(cut: Callable[[tq.Program], object], size: int) -> float:
    program = residual_chain(size)
    gc.collect()
    start = time.process_time()
    cut(program)
    seconds = time.process_time() - start
    if len(program.regions) < size // 10:
        raise AssertionError(f"only {len(program.regions)} regions were cut from {size} nodes")
    return seconds


def main() -> None:
    """Print each cut's time at both sizes, and the ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4000, help="the smaller size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    given = parser.parse_args()
    sizes, data = (given.nodes, 10 * given.nodes), {}
    for name, cut in CUTS.items():
        _seconds(cut, 100)  # imports
        rounds = [[_seconds(cut, size) for size in sizes] for _ in range(given.rounds)]
        data[name] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [[name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.1f}×"] for name, (a, b) in data.items()]
    header = ["", *(f"{size:,} nodes, s" for size in sizes), "ratio"]
    text = f"{report.machine()}\n\n{report.markdown(header, rows)}"
    report.save(given.out, "partition", {"nodes": sizes, "seconds": data}, text)
    print(text)


if __name__ == "__main__":
    main()
