"""Count what a step asks of the GPU: with the simulator's counters, or with torch's profiler."""

import contextlib
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tests import simulated_gpu

Step = Callable[[], object]
_COUNTED = "counted steps"


def device_name() -> str:
    """The GPU, in words that never pass the simulated one off as real."""
    return "a simulated GPU" if simulated_gpu.is_active() else torch.cuda.get_device_name()


def at_real_size() -> contextlib.AbstractContextManager[Any]:
    """On the simulator, compute no values: models of real size then fit and run at once."""
    return simulated_gpu.without_values() if simulated_gpu.is_active() else contextlib.nullcontext()


def fresh_processes() -> Any:
    """A pool that runs each task in a new process, which no earlier compilation has touched."""
    return multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)


def work_of(step: Step, calls: int = 3) -> dict[str, float]:
    """The kernels, graph launches, bytes copied and syncs of one warmed-up call."""
    torch.cuda.synchronize()
    total = (_simulated if simulated_gpu.is_active() else _profiled)(step, calls)
    return {name: count / calls for name, count in total.items()}


def _simulated(step: Step, calls: int) -> dict[str, int]:
    before = simulated_gpu.counts()
    for _ in range(calls):
        step()
    done = {name: count - before[name] for name, count in simulated_gpu.counts().items()}
    return {
        "kernels": done["kernels"] + done["graph_kernels"],
        **{name: done[name] for name in ("graph_launches", "copied_bytes", "syncs")},
    }


def _profiled(step: Step, calls: int) -> dict[str, int]:
    with torch.profiler.profile() as profile, torch.profiler.record_function(_COUNTED):
        for _ in range(calls):
            step()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := str(Path(folder, "trace.json")))
        return work_in_trace(json.loads(Path(path).read_text())["traceEvents"])


def work_in_trace(events: list[dict[str, Any]]) -> dict[str, int]:
    """The counts in a profiler's trace. The sync with which the profiler stops is left out."""

    def of(*categories: str) -> Iterable[dict[str, Any]]:
        return (event for event in events if event.get("cat") in categories)

    span = next(event for event in of("user_annotation") if event["name"] == _COUNTED)
    calls = [
        event["name"]
        for event in of("cuda_runtime", "cuda_driver")
        if span["ts"] <= event["ts"] <= span["ts"] + span["dur"]
    ]
    return {
        "kernels": len(list(of("kernel"))),
        "graph_launches": sum("GraphLaunch" in name for name in calls),
        "copied_bytes": sum(event["args"].get("bytes", 0) for event in of("gpu_memcpy")),
        "syncs": sum("Synchronize" in name for name in calls),
    }


def host_seconds(steps: Mapping[str, Step], rounds: int = 200) -> dict[str, float]:
    """Each step's median processor time, on all threads, starting with an idle GPU. In turns."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # refills the processor's caches after the previous contestant
            torch.cuda.synchronize()
            start = time.process_time()
            step()
            samples[name].append(time.process_time() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
