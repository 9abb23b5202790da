"""The `decode` workload on either cache: its speed, and where a token's time goes.

    python -m benchmarks.generate
    scripts/simulate-gpu.sh -m benchmarks.generate --device cuda --depth 4

On a GPU it counts instead: graph launches and syncs for each token, and captures for each call.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import report, workloads
from benchmarks.contestants import CONTESTANTS, OURS, Entry
from benchmarks.timing import interleave, speedup
from torchquilt.front import dispatch
from torchquilt.runners.cpu.driver import CpuRecording

CACHES = {"static": "static", "growing": None}
#: The tokens of a call whose work is counted. The simulated GPU is slow.
_TOKENS = 8


def _workload(cache: str, device: str, depth: int | None) -> workloads.Workload:
    workload = workloads.build("decode", device, depth=depth, wide=False)
    workload.inputs["cache_implementation"], workload.keeps_cache = CACHES[cache], False
    return workload


def _warmed_up(workload: workloads.Workload, name: str) -> Entry:
    entry = CONTESTANTS[name](workload)
    with entry.compiling:
        tokens = [entry.step() for _ in range(2)][-1]
    if workload.model.device.type == "cpu":
        assert torch.equal(tokens, workload.step(workload.model)()), f"{name} differs from eager"
    return entry


@contextlib.contextmanager
def _spans(owner: Any, name: str) -> Iterator[list[tuple[float, float]]]:
    """When each call of ``owner.name`` starts and ends."""
    spans, plain = [], getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = plain(*args, **kwargs)
        spans.append((start, time.perf_counter()))
        return result

    with mock.patch.object(owner, name, timed):
        yield spans


def parts_of_a_token(entry: Entry, calls: int = 5) -> dict[str, float]:
    """The median seconds of each part. The last is all else that a call of the model does."""
    with (
        _spans(type(entry.compiled), "__call__") as model,
        _spans(dispatch, "first_accepting") as guards,
        _spans(CpuRecording, "replay") as replays,
    ):
        for _ in range(calls):
            entry.step()

    def median(spans: list[tuple[float, float]]) -> float:
        inside = ([b - a for a, b in spans if start <= a < end] for start, end in model)
        return statistics.median(map(sum, inside))

    gaps = (start - end for (_, end), (start, _) in itertools.pairwise(model))
    parts = {"guards": median(guards), "replayed kernels": median(replays)}
    rest = median(model) - sum(parts.values())
    return {"transformers' loop": statistics.median(gaps), **parts, "the rest": rest}


def on_cpu(cache: str, depth: int | None, peers: list[str], seconds: float) -> dict[str, str]:
    """One row of the table."""
    workload = _workload(cache, "cpu", depth)
    entries = {name: _warmed_up(workload, name) for name in (OURS, *peers)}
    before = entries[OURS].compiled.stats
    times = interleave({name: entry.step for name, entry in entries.items()}, seconds=seconds)
    ours, after = times[OURS], entries[OURS].compiled.stats
    parts = parts_of_a_token(entries[OURS])
    token = sum(parts.values())
    return {
        "ms per call": f"{ours.median * 1e3:.0f}",
        **{f"over {name}": str(speedup(ours, times[name])) for name in peers},
        "slowest call": f"{ours.samples[-1] / ours.median:.2f}×",
        "new captures": str(after.captures - before.captures),
        "fallbacks": str(after.fallbacks),
        **{name: f"{part * 1e6:.0f} µs, {part / token:.0%}" for name, part in parts.items()},
    }


def on_gpu(cache: str, depth: int | None) -> dict[str, str]:
    """One row of the table. The first token comes from the prompt, which is not captured."""
    from benchmarks.gpu_work import work_of

    workload = _workload(cache, "cuda", depth)
    workload.inputs.update(max_new_tokens=_TOKENS, min_new_tokens=_TOKENS)
    eager, ours = (_warmed_up(workload, name) for name in ("eager", OURS))
    before = ours.compiled.stats
    theirs, work = (work_of(entry.step, 2) for entry in (eager, ours))
    return {
        "graph launches per token": f"{work['graph_launches'] / (_TOKENS - 1):.2f}",
        "syncs per token": f"{work['syncs'] / _TOKENS:.2f}",
        "eager's": f"{theirs['syncs'] / _TOKENS:.2f}",
        "new captures": str(ours.compiled.stats.captures - before.captures),
        "fallbacks": str(ours.compiled.stats.fallbacks),
    }


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--caches", nargs="+", choices=CACHES, default=list(CACHES))
    add("--peers", nargs="*", choices=CONTESTANTS, default=["compile"])
    add("--depth", type=int, help="layers, in place of the workload's own number")
    add("--seconds", type=float, default=3, help="of timing, per contestant and cache")
    given = parser.parse_args()
    torch.set_num_threads(1)
    rows = {
        cache: on_cpu(cache, given.depth, given.peers, given.seconds)
        if given.device == "cpu"
        else on_gpu(cache, given.depth)
        for cache in given.caches
    }
    lines = [[name, *(row[name] for row in rows.values())] for name in rows[given.caches[0]]]
    print(f"{report.machine(given.device)}\n\n{report.markdown(['cache', *rows], lines)}")


if __name__ == "__main__":
    main()
