"""Peak reserved GPU memory, against eager and torch.compile(mode="reduce-overhead").

    python -m benchmarks.gpu_memory
    scripts/simulate-gpu.sh -m benchmarks.gpu_memory --models weights --modes train --shapes 32

Each figure comes from a process of its own, and covers compiling, warm-up, capture and replay.
"""

import argparse
import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

import torchquilt as tq
from benchmarks import report
from benchmarks.contestants import OURS, THEIRS
from benchmarks.gpu_counts import COMPILERS
from benchmarks.gpu_work import at_real_size, device_name, fresh_processes

#: The width of eight layers, and the rows of the largest batch: 2 GiB of weights or of activations.
MODELS = {"weights": (8192, 2048), "activations": (1024, 65536)}
_LAYERS = 8
_ROUNDS = 4


class Scenario(NamedTuple):
    """A model, ``"train"`` or ``"infer"``, and how many batch sizes take turns."""

    model: str
    mode: str
    shapes: int


def peak(scenario: Scenario, contestant: str) -> tuple[float, int | None]:
    """The most GiB that this process reserves for ``scenario``, and our replays in it."""
    width, most = MODELS[scenario.model]
    sizes = [most * (i + 1) // scenario.shapes for i in range(scenario.shapes)]
    warnings.simplefilter("ignore", tq.QuiltWarning)
    with at_real_size(), torch.set_grad_enabled(scenario.mode == "train"):
        with torch.device("cuda"):
            layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(_LAYERS)]
        model = nn.Sequential(*layers)
        fast = COMPILERS[contestant](model)
        for rows in sizes * _ROUNDS:
            loss = fast(torch.zeros(rows, width, device="cuda")).sum()
            if loss.requires_grad:
                loss.backward()
                model.zero_grad()
    replays = fast.stats.replays if isinstance(fast, tq.Compiled) else None
    return torch.cuda.max_memory_reserved() / 2**30, replays


def table(scenarios: Sequence[Scenario], contestants: Sequence[str]) -> str:
    """A row for each scenario. A figure of ours comes with its replays, since eager is cheap."""
    rows = []
    with fresh_processes() as pool:
        for scenario in scenarios:
            found = (pool.apply(peak, (scenario, name)) for name in contestants)
            cells = [f"{gib:.2f}" + (n is not None) * f" ({n} replays)" for gib, n in found]
            rows.append([*map(str, scenario), *cells])
    return report.markdown(["large", "", "shapes", *contestants], rows)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes, usual = ["infer", "train"], ["eager", OURS, THEIRS]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--shapes", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--contestants", nargs="+", choices=COMPILERS, default=usual)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. scripts/simulate-gpu.sh simulates one.")
    scenarios = [Scenario(*s) for s in itertools.product(given.models, given.modes, given.shapes)]
    text = table(scenarios, given.contestants)
    print(f"GiB reserved on {device_name()}, torch {torch.__version__}\n\n{text}")


if __name__ == "__main__":
    main()
