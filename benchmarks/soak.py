"""Long runs: flat memory over many calls and many shapes, and right results from many threads.

    python -m benchmarks.soak

Exits with 1 if memory grows by more than the allowance, or if any result differs from eager's.
Growth is measured over the second half of a run. With a small --scale, the bounded tables of
recent shapes are still filling then, and the shapes run fails.
"""

import argparse
import ctypes
import gc
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torchquilt as tq
from benchmarks import report

WIDTH = 64
#: The allowance for growth. A leak of small objects would not show in the size of the process.
MEGABYTES, OBJECTS = 4.0, 500


def _megabytes(device: str) -> float:
    gc.collect()
    if device != "cpu":
        return torch.cuda.memory_allocated() / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _model(device: str) -> nn.Module:
    # Not GELU: eager's keeps a oneDNN primitive for each shape, which would be counted as ours.
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*blocks).to(device)


def _is_wrong(fast: Any, model: nn.Module, x: torch.Tensor) -> bool:
    return not torch.allclose(fast(x), model(x), rtol=1e-4, atol=1e-5)


def _follow(step: Callable[[int], int], count: int, device: str) -> dict[str, Any]:
    """Run ``count`` steps. The first half may fill the bounded caches; the second may not grow."""
    wrong = sum(map(step, range(count // 2)))
    megabytes, objects = _megabytes(device), len(gc.get_objects())
    wrong += sum(map(step, range(count // 2, count)))
    megabytes, objects = _megabytes(device) - megabytes, len(gc.get_objects()) - objects
    return {"wrong": wrong, "megabytes": megabytes, "objects": objects}


@torch.no_grad()
def calls(count: int, device: str) -> tuple[Any, dict[str, Any]]:
    """One shape, with fresh values."""
    fast = tq.compile(model := _model(device))
    step = lambda _: _is_wrong(fast, model, torch.randn(8, WIDTH, device=device))  # noqa: E731
    return fast, _follow(step, count, device)


def training(count: int, device: str) -> tuple[Any, dict[str, Any]]:
    """Forward and backward, with each gradient of the input checked."""
    fast = tq.compile(model := _model(device))

    def step(_: int) -> bool:
        x = torch.randn(8, WIDTH, device=device, requires_grad=True)
        got, wanted = (torch.autograd.grad(each(x).square().sum(), x)[0] for each in (fast, model))
        return not torch.allclose(got, wanted, rtol=1e-4, atol=1e-5)

    return fast, _follow(step, count, device)


@torch.no_grad()
def shapes(count: int, device: str) -> tuple[Any, dict[str, Any]]:
    """Each shape three times, which is enough to be captured, and then never again."""
    fast = tq.compile(model := _model(device), dynamic=True)

    def step(i: int) -> int:
        x = torch.randn(2 + i % 50, 2 + i // 50, WIDTH, device=device)
        return sum(_is_wrong(fast, model, x) for _ in range(3))

    fast(torch.randn(3, 5, WIDTH, device=device))
    return fast, _follow(step, count, device)


def threads(count: int, device: str, workers: int = 8) -> tuple[Any, dict[str, Any]]:
    """``count`` calls from each thread, starting from a model that has not been traced."""
    fast = tq.compile(model := _model(device))

    @torch.no_grad()
    def work(_: int) -> int:
        batches = (torch.randn(8, WIDTH).to(device) for _ in range(count))
        return sum(_is_wrong(fast, model, x) for x in batches)

    with ThreadPoolExecutor(workers) as pool:
        return fast, {"wrong": sum(pool.map(work, range(workers)))}


def main() -> int:
    """Write soak.md and soak.json."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="of each run's length")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*keep changing", tq.QuiltWarning)
    results, rows = {}, []
    for run, full in ((calls, 10_000), (training, 10_000), (shapes, 2_000), (threads, 1_000)):
        count = max(int(full * given.scale), 8)
        fast, found = run(count, given.device)
        flat = found.get("megabytes", 0) <= MEGABYTES and found.get("objects", 0) <= OBJECTS
        passed = flat and not found["wrong"] and fast.stats.replays > 0
        results[run.__name__] = found | dict(fast.stats) | {"count": count, "passed": passed}
        growth = [f"{found[k]:+.4g}" if k in found else "" for k in ("megabytes", "objects")]
        counts = map(str, (count, fast.stats.captures, fast.stats.replays, found["wrong"]))
        rows.append([run.__name__, *counts, *growth, "ok" if passed else "FAILED"])
    header = ["run", "length", "captures", "replays", "wrong", "MB grown", "objects grown", ""]
    text = f"{report.machine(given.device)}\n\n{report.markdown(header, rows)}"
    report.save(given.out, "soak", results, text)
    print(text)
    return int(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
