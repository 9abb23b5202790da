"""The GPU evidence: the CUDA half of the tests, and a race against torch's own CUDA graphs.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --device cpu     # a small form that keeps this command working

Tests and compiling run side by side; the timings then run one at a time. Whatever has not finished
by the time limit is stopped and reported as such. Exits with 1 unless every test passed and
torchquilt replayed and matched eager on every workload.
"""

import argparse
import dataclasses
import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks import measure, report
from benchmarks.contestants import CONTESTANTS, OURS
from benchmarks.gpu_by_hand import by_hand
from benchmarks.measure import Case
from benchmarks.timing import interleave

ROOT = Path(__file__).parent.parent
TESTS = (
    "tests/runners/test_hazards.py",
    "tests/runners/test_loops.py",
    "tests/runners/test_policy.py",
    "tests/runners/test_state_machine.py",
    "tests/transforms/test_buckets.py",
    "tests/transforms/test_runner.py",
)
#: Layers for each workload. Llama has few, so that a copy per contestant fits and compiles in time.
DEPTHS = {"llama32": 4, "decode": 4, "minilm": 6, "train": 6}
BY_HAND = "hand-written"


def _race(case: Case, names: list[str], seconds: float, parent: Connection) -> None:
    """Compile every contestant, say so, and time them when the parent has the device free."""

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        parent.send("ready")
        parent.recv()
        return interleave(*args, **kwargs)

    # This process exists for this one measurement, so nothing else sees the two changes.
    CONTESTANTS[BY_HAND], measure.interleave = by_hand, in_turn
    parent.send(measure._steady(case, (names, seconds)))


class Race:
    """One workload's process."""

    def __init__(self, case: Case, names: list[str], seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.case, (self._pipe, theirs) = case, context.Pipe()
        self._process = context.Process(target=_race, args=(case, names, seconds, theirs))
        self._process.start()
        theirs.close()
        self._error: str | None = None

    def _receive(self, deadline: float) -> Any:
        try:
            if self._error is None and self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            self._error = self._error or "it was stopped at the time limit"
        except EOFError:
            self._error = "its process ended early; the traceback is in the output"
        self.stop()
        return None

    def wait_until_compiled(self, deadline: float) -> None:
        self._receive(deadline)

    def result(self, deadline: float) -> dict[str, Any]:
        if self._error is None:
            self._pipe.send("go")
        found = self._receive(deadline) or {"contestants": {}, "error": self._error}
        self.stop()
        return {"case": dataclasses.asdict(self.case), **found}

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


class Tests:
    """One file's tests for one device, in a process that a CUDA fault in another cannot spoil."""

    def __init__(self, target: str, device: str, out: Path) -> None:
        self._target, name = target, Path(target.partition(":")[0]).stem
        self._xml, log = out / f"{name}.xml", out / f"{name}.log"
        self._xml.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", "-v", target, f"--junitxml={self._xml}"]
        # The brackets hold a test's parameters, of which the device comes first.
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, "-k", f"[{device}"], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT
            )

    def result(self, deadline: float) -> dict[str, Any]:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.stop()
        row: dict[str, Any] = {"file": self._target, "passed": 0, "skipped": 0, "failed": []}
        if not self._xml.exists():
            return {**row, "failed": ["it crashed or was stopped at the time limit; see its log"]}
        for test in ElementTree.parse(self._xml).iter("testcase"):
            faults = [*test.iter("failure"), *test.iter("error")]
            lines = (fault.get("message", "").partition("\n")[0][:200] for fault in faults)
            row["failed"] += [f"{test.get('name')}: {line}" for line in lines]
            if not faults:
                row["passed" if test.find("skipped") is None else "skipped"] += 1
        return row

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _is_sound(results: dict[str, Any]) -> bool:
    ours = [case["contestants"].get(OURS, {}) for case in results["cases"]]
    raced = all(row.get("matches") and row["stats"]["replays"] for row in ours)
    return raced and all(row["passed"] and not row["failed"] for row in results["tests"])


def _text(results: dict[str, Any]) -> str:
    tests = results["tests"]
    rows = [[t["file"], *map(str, (t["passed"], len(t["failed"]), t["skipped"]))] for t in tests]
    verdict = "PASSED" if results["passed"] else "FAILED"
    parts = [
        f"# {verdict} on {results['device']}, in {results['seconds']:.0f} s",
        report.markdown(["tests", "passed", "failed", "skipped"], rows),
        "\n".join(f"- {test['file']}: {line}" for test in tests for line in test["failed"]),
        report.tables(results),
        f"On a CPU, {BY_HAND} runs eagerly through its buffers." * (results["device"] == "cpu"),
    ]
    return "\n\n".join(filter(None, parts))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=DEPTHS)
    parser.add_argument("--limit", type=float, default=450, help="seconds for everything")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu"))
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Use --device cpu for the small CPU form.")
    return given


def main() -> int:
    """Write gpu.md, gpu.json and each test file's log."""
    given, start = _arguments(), time.monotonic()
    device, out, full = given.device, given.out.resolve(), given.device == "cuda"
    out.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    # A failed hand-written capture can spoil its process, so it compiles last.
    names = ["eager", OURS, *(["runner-alone", "reduce-overhead"] if full else []), BY_HAND]
    chosen = given.workloads or (DEPTHS if full else ["minilm"])
    cases = [Case(name, device, depth=DEPTHS[name] if full else 1) for name in chosen]
    targets = TESTS if full else [f"{TESTS[-1]}::test_static_and_copied_override_the_mask"]
    tests = [Tests(target, device, out) for target in targets]
    races = [Race(case, names, 1.5 if full else 0.1) for case in cases]
    try:
        compiled_by = start + 0.8 * given.limit
        results: dict[str, Any] = {"tests": [each.result(compiled_by) for each in tests]}
        for race in races:
            race.wait_until_compiled(compiled_by)
        results["cases"] = [race.result(start + given.limit) for race in races]
    finally:
        for each in (*tests, *races):
            each.stop()
    results |= {"machine": report.machine(device), "device": device, "passed": _is_sound(results)}
    results["seconds"] = time.monotonic() - start
    report.save(out, "gpu", results, _text(results))
    print(f"{_text(results)}\n\nWritten to {out / 'gpu.md'}")
    return int(not results["passed"])


if __name__ == "__main__":
    sys.exit(main())
