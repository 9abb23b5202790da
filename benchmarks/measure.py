"""The two measurements, each made in a process of its own: a cold start, and the steady state."""

import dataclasses
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import accuracy, workloads
from benchmarks.contestants import CONTESTANTS, OURS, Entry, Unsupported
from benchmarks.memory import Peak
from benchmarks.timing import Timing, interleave, speedup, timed

#: Enough calls to trace, warm up, capture and replay.
WARM_UP_CALLS = 4
_TOLERANCE = {torch.float32: 1e-4, torch.int64: 0.0}


@dataclass(frozen=True)
class Case:
    """One workload at one size."""

    workload: str
    device: str = "cpu"
    batch: int = 1
    threads: int = 1
    depth: int | None = None
    dtype: str | None = None

    def __str__(self) -> str:
        parts = [self.workload, self.depth and f"{self.depth} layers", self.dtype]
        return f"{', '.join(filter(None, parts))}, batch {self.batch}, {self.threads} thread(s)"

    def build(self, wide: bool | None = None) -> workloads.Workload:
        """Set this process's threads, and make the workload."""
        torch.set_num_threads(self.threads)
        dtype = getattr(torch, self.dtype) if self.dtype else None
        return workloads.build(
            self.workload, self.device, batch=self.batch, depth=self.depth, wide=wide, dtype=dtype
        )


def cold(case: Case, contestant: str, keep: Path | None = None) -> dict[str, Any]:
    """First call and peak memory, from an empty cache. What it cached is added to ``keep``."""
    with tempfile.TemporaryDirectory(prefix="cold-") as cache:
        result = _in_fresh_process("cold", case, contestant, Path(cache))
        if keep is not None:
            shutil.copytree(cache, keep, dirs_exist_ok=True)
    return result


def steady(case: Case, contestants: list[str], seconds: float, cache: Path) -> dict[str, Any]:
    """Each contestant's difference from eager, and its time per call, taken in turns."""
    return _in_fresh_process("steady", case, [contestants, seconds], cache)


def _in_fresh_process(kind: str, case: Case, arguments: Any, cache: Path) -> dict[str, Any]:
    environment = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **os.environ,
        "TORCHINDUCTOR_CACHE_DIR": str(cache.resolve()),
        "TORCHQUILT_CACHE_DIR": str(cache.resolve() / "torchquilt"),
    }
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        request = json.dumps([kind, dataclasses.asdict(case), arguments, str(answer)])
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.measure", request],
            cwd=Path(__file__).parent.parent,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if answer.exists():
            return json.loads(answer.read_text())
    print(done.stderr[-2000:], file=sys.stderr)
    return {"error": f"its process ended with status {done.returncode}"}


class _Trivial(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(64))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (x.sin() * self.scale,)


def _warm_up(entry: Entry, device: str, turns: int = 1) -> tuple[list[float], list[torch.Tensor]]:
    """The seconds and results of the first calls, each made from the same seed as eager's."""
    seconds: list[float] = []
    results: list[torch.Tensor] = []
    with entry.compiling:
        for seed in range(max(WARM_UP_CALLS, 2 * turns)):
            torch.manual_seed(seed)
            seconds.append(timed(lambda: results.append(entry.step().clone()), device))
    return seconds, results


def _cold(case: Case, contestant: str) -> dict[str, Any]:
    workload = case.build()
    inputs = {"x": torch.ones(8, 64, device=case.device)}
    trivial = workloads.Workload("", "forward", _Trivial().to(case.device), inputs, ("_Trivial",))
    fixed = timed(lambda: _warm_up(CONTESTANTS[contestant](trivial), case.device))
    model = workload.own_model()
    workload.own_model = lambda: model  # copying it is no part of compiling
    workload.model = model  # and the original is freed
    with Peak(case.device) as compiling:
        start = time.perf_counter()
        entry = CONTESTANTS[contestant](workload)
        prepared = time.perf_counter() - start
        seconds, _ = _warm_up(entry, case.device, len(workload.turns))
    with Peak(case.device) as running:
        usual = statistics.median(timed(entry.step, case.device) for _ in range(3))
    return {
        # Whatever the next calls take beyond the steady time is still the cost of starting.
        "first_call": prepared + seconds[0] + sum(max(each - usual, 0) for each in seconds[1:]),
        **({"answers": prepared + sum(seconds[:3])} if workload.kind == "generate" else {}),
        "fixed_cost": fixed,
        "compiling_mb": compiling.megabytes,
        "running_mb": running.megabytes,
        **_counters(entry),
    }


def _steady(case: Case, arguments: tuple[list[str], float]) -> dict[str, Any]:
    names, seconds = arguments
    timer = functools.partial(interleave, device=case.device, seconds=seconds)
    return contest(case.build(), names, timer)


def _seconds_per_token(
    workload: workloads.Workload, entries: Mapping[str, Entry]
) -> dict[str, float]:
    """The median time from one new token to the next, which leaves the prompt out."""
    clock, gaps = _TokenClock(), {name: [] for name in entries}
    with mock.patch.dict(workload.inputs, streamer=clock):
        for _, name in itertools.product(range(3), entries):
            clock.times.clear()
            whole = timed(entries[name].step)
            new = clock.times[-workload.inputs["max_new_tokens"] :]
            # A floor makes no tokens.
            even = [whole / workload.inputs["max_new_tokens"]]
            gaps[name] += [late - early for early, late in itertools.pairwise(new)] or even
    return {name: statistics.median(each) for name, each in gaps.items()}


class _TokenClock:
    """A streamer for ``generate`` that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def contest(
    workload: workloads.Workload,
    names: list[str],
    timer: Callable[[Mapping[str, workloads.Step]], dict[str, Timing]],
) -> dict[str, Any]:
    """Warm up and judge each contestant, and then have ``timer`` time them all."""
    device = next(workload.model.parameters()).device.type
    judge, entries, rows = _judge(workload, device), {}, {}
    for name in names:
        try:
            with Peak(device) as peak:
                entry = CONTESTANTS[name](workload)
                _, results = _warm_up(entry, device, len(workload.turns))
            rows[name] = judge(entry, results)
        except Exception as error:  # one that cannot run is reported, and the others go on
            rows[name] = _failure(error)
            continue
        entries[name] = entry
        if device != "cpu":
            rows[name]["reserved_mb"] = peak.megabytes - peak.reserved_before
    timings = timer({name: entry.step for name, entry in entries.items()})
    for name, timing in timings.items():
        rows[name] |= {"median": timing.median, "p99": timing.p99, "calls": len(timing.samples)}
        rows[name] |= _counters(entries[name])
        if OURS in timings:
            rows[name]["our_speedup"] = dataclasses.asdict(speedup(timings[OURS], timing))
        if "eager" in timings:
            rows[name]["over_eager"] = dataclasses.asdict(speedup(timing, timings["eager"]))
    if device == "cpu" and workload.kind == "generate" and "input_ids" in workload.inputs:
        for name, seconds in _seconds_per_token(workload, entries).items():
            rows[name]["token"] = seconds
    return {"contestants": rows, "notes": workload.notes}


def _judge(
    workload: workloads.Workload, device: str
) -> Callable[[Entry, list[torch.Tensor]], dict[str, Any]]:
    """What says whether a warmed-up contestant, with the results of its first calls, is right."""
    eager = CONTESTANTS["eager"](workload)
    _, expected = _warm_up(eager, device, len(workload.turns))
    is_coarse = next(workload.model.parameters()).dtype.itemsize < 4
    exact = is_coarse and not workload.has_dropout
    eagers_error = accuracy.error_of(eager.step, workload) if exact else 0.0

    def judge(entry: Entry, results: list[torch.Tensor]) -> dict[str, Any]:
        if entry.unchecked:
            return {"unchecked": entry.unchecked}
        if entry.rounds:
            return {"unchecked": f"it rounds the weights; {_distance(workload, results, expected)}"}
        if exact:
            error = accuracy.error_of(entry.step, workload)
            return {"float64_error": error, "matches": error <= accuracy.MARGIN * eagers_error}
        if is_coarse:
            return {"unchecked": "float64 cannot repeat dropout's masks; see train-no-dropout"}
        return _check(results, expected)

    return judge


def _check(results: list[torch.Tensor], expected: list[torch.Tensor]) -> dict[str, Any]:
    """The largest difference from eager, as a share of eager's largest value."""
    got, want = (torch.cat([x.flatten() for x in each]).double() for each in (results, expected))
    difference = ((got - want).abs().max() / want.abs().max()).item()
    return {"difference": difference, "matches": difference <= _TOLERANCE[expected[0].dtype]}


def _distance(
    workload: workloads.Workload, results: list[torch.Tensor], expected: list[torch.Tensor]
) -> str:
    if workload.kind != "generate":
        return f"it differs by {_check(results, expected)['difference']:.1e}"
    new = workload.inputs["max_new_tokens"]
    got, want = (torch.cat([x[:, -new:] for x in each]) for each in (results, expected))
    return f"{(got == want).double().mean():.0%} of its tokens are eager's"


def _counters(entry: Entry) -> dict[str, Any]:
    return {} if entry.compiled is None else {"stats": dict(entry.compiled.stats)}


def _failure(error: Exception) -> dict[str, str]:
    if isinstance(error, Unsupported):
        return {"unsupported": str(error)}
    traceback.print_exception(error)
    return {"error": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"}


def _serve(request: str) -> None:
    kind, case, arguments, answer = json.loads(request)
    try:
        result = {"cold": _cold, "steady": _steady}[kind](Case(**case), arguments)
    except (Unsupported, ImportError) as error:
        result = {"unsupported": str(error)}
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _serve(sys.argv[1])
