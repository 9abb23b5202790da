"""The GPU command's tests: each file in a process that a CUDA fault in another cannot spoil."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
#: The longest first.
FILES = (
    "tests/runners/test_loops.py",
    "tests/runners/test_hazards.py",
    "tests/transforms/inductor/test_gpu_code.py",
    "tests/runners/test_state_machine.py",
    "tests/runners/test_cuda_driver.py",
    "tests/runners/test_memory.py",
    "tests/runners/test_policy.py",
    "tests/transforms/test_seams.py",
    "tests/transforms/test_buckets.py",
    "tests/transforms/test_runner.py",
    "tests/transforms/inductor/test_fused_dropout.py",
)
_MARKERS = {"cuda": "cuda and not simulated and not slow", "cpu": "not cuda and not slow"}


def run(target: str, device: str, deadline: float) -> dict[str, Any]:
    """The outcome and the log of ``target``'s tests, stopped at the monotonic ``deadline``."""
    start = time.monotonic()
    row: dict[str, Any] = {"file": target, "passed": 0, "skipped": 0, "failed": []}
    with tempfile.TemporaryDirectory() as folder:
        xml, log = Path(folder, "tests.xml"), Path(folder, "log")
        command = [sys.executable, "-m", "pytest", "-v", "-m", _MARKERS[device], target]
        with log.open("w") as output, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [*command, f"--junitxml={xml}", f"--basetemp={folder}/temp"],
                cwd=ROOT,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=max(deadline - start, 0),
                check=False,
            )
        row.update(log=log.read_text(errors="replace"), seconds=time.monotonic() - start)
        if not xml.exists():
            return {**row, "failed": ["it crashed or was stopped at the time limit; see tests.log"]}
        for test in ElementTree.parse(xml).iter("testcase"):
            faults = [*test.iter("failure"), *test.iter("error")]
            lines = (fault.get("message", "").partition("\n")[0][:200] for fault in faults)
            row["failed"] += [f"{test.get('name')}: {line}" for line in lines]
            if not faults:
                row["passed" if test.find("skipped") is None else "skipped"] += 1
    return row
