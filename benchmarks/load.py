"""Loading a saved model: time to the first result, steady state, and peak memory.

python -m benchmarks.load [--depth 32] [--rounds 3] [--megabytes 1024]
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchquilt as tq
from benchmarks import timing, workloads

#: Imported before any clock starts, for both contestants.
IMPORTS = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._functorch.aot_autograd",
    "torchquilt.loading",
)


def first_result(folder: Path, contestant: str, depth: int) -> float:
    """Seconds to the first result. ``torch.compile`` is handed the model, which we must read."""
    workload = workloads.build("llama32", depth=depth)
    start = time.perf_counter()
    if contestant == "tq.load":
        model = tq.load(folder / "llama.quilt")
    else:
        model = torch.compile(workload.model)
    result = workload.step(model)()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, workload.step(workload.model)())
    assert contestant != "tq.load" or model.stats.traces == 0
    return seconds


def peak_memory(folder: Path, action: str, megabytes: int) -> float:
    """The peak of resident memory over the level before ``action``, in units of the weights."""
    x = torch.randn(1, 512)

    def build(size: int) -> torch.nn.Module:
        """Two layers that hold ``size`` megabytes."""
        width = 256 * size
        sizes = ((512, width), (width, 512))
        return torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sizes))

    def save(size: int) -> Callable[[], Any]:
        fast = tq.aot_compile(build(size), [tq.Example(x, contexts="no_grad")])
        return lambda: fast.save(folder / f"{size}.quilt")

    def load(size: int) -> Callable[[], Any]:
        return lambda: torch.no_grad()(tq.load(folder / f"{size}.quilt"))(x)

    prepare = save if action == "save" else load
    prepare(1)()  # so that what is imported on first use is in the baseline
    run = prepare(megabytes)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    run()
    return (_resident("VmHWM") - before) / megabytes


def _resident(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def steady_state(folder: Path, depth: int) -> timing.Ratio:
    """Save the model, and time the loaded one against the one that was saved."""
    workload = workloads.build("llama32", depth=depth)
    fast = tq.compile(workload.model)
    workload.step(fast)()
    fast.save(folder / "llama.quilt")
    steps = {"saved": workload.step(fast), "loaded": workload.step(tq.load(folder / "llama.quilt"))}
    for step in [*steps.values()] * 4:
        step()
    timings = timing.interleave(steps, seconds=3)
    return timing.speedup(timings["loaded"], over=timings["saved"])


def in_fresh_process(measure: Callable[..., float], folder: Path, name: str, size: int) -> float:
    """Run one measurement. Only ``torch.compile`` keeps a cache from one process to the next."""
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "TORCHQUILT_CACHE_DIR": empty}
        if name == "torch.compile":
            environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        task = json.dumps([measure.__name__, str(folder), name, size])
        command = [sys.executable, "-m", "benchmarks.load", "--task", task]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--depth", type=int, default=32, help="the Llama's layers")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contestant")
    parser.add_argument("--megabytes", type=int, default=1024, help="weights, for peak memory")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    given = parser.parse_args()
    for module in IMPORTS:
        importlib.import_module(module)
    if given.task:
        measure, folder, name, size = json.loads(given.task)
        print(globals()[measure](Path(folder), name, size))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"steady state, loaded over saved: {steady_state(folder, given.depth)} as fast")
        in_fresh_process(first_result, folder, "torch.compile", given.depth)  # fills its cache
        seconds: dict[str, list[float]] = {"tq.load": [], "torch.compile": []}
        for contestant in [*seconds] * given.rounds:
            seconds[contestant].append(
                in_fresh_process(first_result, folder, contestant, given.depth)
            )
        ours, theirs = map(statistics.median, seconds.values())
        print(
            f"first result: tq.load {ours:.2f} s, torch.compile with a warm cache {theirs:.2f} s, "
            f"{theirs / ours:.1f}× sooner"
        )
        for action in ("save", "load"):
            peak = in_fresh_process(peak_memory, folder, action, given.megabytes)
            print(f"peak memory to {action} {given.megabytes} MB: {peak:.2f}× the weights")


if __name__ == "__main__":
    main()
