"""The cost of entering a call: a module with 300 parameters and almost no arithmetic.

python -m benchmarks.entry
"""

import argparse
import copy
import dataclasses
from pathlib import Path

import torch

import torchquilt as tq
from benchmarks import report
from benchmarks.timing import interleave, speedup


class Shift(torch.nn.Module):
    """Adds three parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Parameter(torch.randn(4)) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.a + self.b + self.c


@torch.no_grad()
def main() -> None:
    """Print each contestant's time per call."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parameters", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(Shift() for _ in range(given.parameters // 3))).to(given.device)
    x = torch.randn(4, device=given.device)
    ours = tq.compile(copy.deepcopy(model))
    runs = {"eager": model, "compile": torch.compile(copy.deepcopy(model)), "torchquilt": ours}
    for run in runs.values():
        for _ in range(4):
            torch.testing.assert_close(run(x), model(x))
    steps = {name: lambda run=run: run(x) for name, run in runs.items()}
    timings = interleave(steps, given.device, seconds=given.seconds)
    ratios = {name: speedup(timings["torchquilt"], timing) for name, timing in timings.items()}
    rows = [
        [n, f"{t.median * 1e6:.1f}", f"{t.p99 * 1e6:.1f}", str(ratios[n])]
        for n, t in timings.items()
    ]
    table = report.markdown(["", "median, µs", "p99, µs", "times ours"], rows)
    text = f"{report.machine(given.device)}\n\n{table}\n\n{ours.stats}"
    data = {
        name: {"median": timing.median, "our_speedup": dataclasses.asdict(ratios[name])}
        for name, timing in timings.items()
    }
    report.save(given.out, "entry", data, text)
    print(text)


if __name__ == "__main__":
    main()
