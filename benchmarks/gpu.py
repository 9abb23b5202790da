"""The GPU evidence: the CUDA tests, and a race against torch's own CUDA graphs.

    python -m benchmarks.gpu --out DIR
    python -m benchmarks.gpu --small --device cpu
    scripts/simulate-gpu.sh -m benchmarks.gpu --small --limit 3600

Tests and compiling run side by side; the timings then run one at a time. Whatever has not finished
by the time limit is stopped and reported as such. Exits with 1 unless every test passed, every
contestant ran, and torchquilt replayed and was accurate. A missed speed target is only reported.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_tests, report
from benchmarks.contestants import BY_HAND, OURS, THEIRS
from benchmarks.gpu_counts import DEPTHS
from benchmarks.gpu_race import Race
from benchmarks.measure import Case
from benchmarks.timing import Ratio
from tests import simulated_gpu

#: Dropout's masks cannot be repeated in float64, so training also runs without it.
RACES = {**DEPTHS, "train-no-dropout": DEPTHS["train"]}
#: How many times as fast as each peer we mean to be.
TARGETS = {BY_HAND: 1 / 1.05, THEIRS: 1.1}
#: The share of the time limit that is kept for the timings.
_TIMING_SHARE = 0.2


def is_sound(results: dict[str, Any]) -> bool:
    """Whether the command passes."""

    def raced(rows: dict[str, Any]) -> bool:
        ran = bool(rows) and all("median" in row for row in rows.values())
        return ran and rows[OURS].get("matches", True) and rows[OURS]["stats"]["replays"] > 0

    tested = all(row["passed"] and not row["failed"] for row in results["tests"])
    return tested and all(raced(case["contestants"]) for case in results["cases"])


def _against(target: float, row: dict[str, Any]) -> str:
    if "our_speedup" not in row:
        return ""
    ratio = Ratio(**row["our_speedup"])
    return f"{ratio}: {'met' if ratio.median >= target else 'MISSED'}"


def _text(results: dict[str, Any]) -> str:
    tests = results["tests"]
    counts = [
        [t["file"], *map(str, (t["passed"], len(t["failed"]), t["skipped"], round(t["seconds"])))]
        for t in tests
    ]
    verdict = "PASSED" if results["passed"] else "FAILED"
    parts = [
        f"# {verdict} on {results['device']}, in {results['seconds']:.0f} s",
        report.markdown(["tests", "passed", "failed", "skipped", "seconds"], counts),
        "\n".join(f"- {test['file']}: {line}" for test in tests for line in test["failed"]),
        report.tables(results),
    ]
    if results["is_rehearsal"]:
        parts.append("This was a rehearsal. Its times say nothing about a GPU at real size.")
    else:
        header = ["", *(f"{target:.2f}× {name}" for name, target in TARGETS.items())]
        rows = [
            [case["case"]["workload"]]
            + [_against(each, case["contestants"].get(name, {})) for name, each in TARGETS.items()]
            for case in results["cases"]
        ]
        parts += ["### Speed targets", report.markdown(header, rows)]
    return "\n\n".join(filter(None, parts))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--small", action="store_true", help="two narrow layers, a few tokens and a few calls")
    add("--workloads", nargs="*", choices=RACES, default=list(RACES))
    add("--tests", nargs="*", default=gpu_tests.FILES, help="pytest's names of files or tests")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that work at once")
    add("--limit", type=float, default=450, help="seconds for everything")
    add("--out", type=Path, default=Path("benchmarks/results/gpu"))
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. scripts/simulate-gpu.sh simulates one.")
    return given


def _races(given: argparse.Namespace) -> list[Race]:
    on_gpu = given.device == "cuda"
    # A failed hand-written capture can spoil its process, so it compiles last.
    names = ["eager", OURS, *(["runner-alone", THEIRS] if on_gpu else []), BY_HAND]
    depths = {name: 2 if given.small else RACES[name] for name in given.workloads}
    cases = (Case(name, given.device, depth=n, dtype="bfloat16") for name, n in depths.items())
    # Training compiles for longest, so it starts first.
    return [Race(case, names, given.small) for case in reversed(list(cases))]


def main() -> int:
    """Write gpu.md, gpu.json and tests.log."""
    given, start = _arguments(), time.monotonic()
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    races, ready_by = _races(given), start + (1 - _TIMING_SHARE) * given.limit
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(given.jobs) as pool:
        os.environ["TORCHQUILT_CACHE_DIR"] = cache
        try:
            compiling = [pool.submit(race.compile, ready_by) for race in races]
            tests = list(pool.map(lambda t: gpu_tests.run(t, given.device, ready_by), given.tests))
            for each in compiling:
                each.result()
            cases = [race.result(start + given.limit) for race in reversed(races)]
        finally:
            for race in races:
                race.stop()
    (given.out / "tests.log").write_text("".join(test.pop("log") for test in tests), "utf-8")
    results = {
        "device": "a simulated GPU" if simulated_gpu.is_active() else given.device,
        "machine": report.machine(given.device),
        "is_rehearsal": given.small or given.device == "cpu" or simulated_gpu.is_active(),
        "seconds": time.monotonic() - start,
        "tests": tests,
        "cases": cases,
    }
    results["passed"] = is_sound(results)
    report.save(given.out, "gpu", results, _text(results))
    print(f"{_text(results)}\n\nWritten to {given.out / 'gpu.md'}")
    return int(not results["passed"])


if __name__ == "__main__":
    sys.exit(main())
