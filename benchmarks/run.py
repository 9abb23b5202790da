"""Run the suite: every workload against its peers, checked against eager.

    python -m benchmarks.run
    python -m benchmarks.run --workloads llama32 --batch 1 --threads 1 --cold
    python -m benchmarks.run --workloads gpt2 whisper bert --batch 1 --dtype float32 bfloat16
    python -m benchmarks.run --workloads gpt2 --batch 1 --contestants int8 llama.cpp torchao compile

The report is rewritten after each case. A later run into the same folder replaces the cases that
it measures and keeps the others.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks import measure, report, workloads
from benchmarks.contestants import CONTESTANTS, FLOORS, OURS, default_contestants
from benchmarks.measure import Case


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cpu", help="cpu or cuda")
    add("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.USUAL)
    add("--contestants", nargs="+", choices=CONTESTANTS, help="default: the main table's")
    add("--batch", nargs="+", type=int, default=[1, 10])
    add("--threads", nargs="+", type=int, help="default: one and all; on a GPU, one")
    add("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"], default=[None])
    add("--depth", type=int, help="layers, in place of each workload's own number")
    add("--seconds", type=float, default=1.5, help="of timing, per contestant and case")
    add(
        "--cold",
        nargs="*",
        choices=CONTESTANTS,
        help="whose first call and memory to measure, each in a fresh process; default: everyone's",
    )
    add("--out", type=Path, default=Path("benchmarks/results"))
    add("--cache", type=Path, help="compiled code for the steady runs; default: OUT/cache")
    return parser.parse_args()


def _measure(case: Case, names: list[str], given: argparse.Namespace) -> dict[str, Any]:
    cache = given.cache or given.out / "cache"
    starting = [name for name in names if name not in FLOORS] if given.cold is None else given.cold
    # The cold runs go first and hand on what they compiled, so that nothing is compiled twice.
    starts = {name: measure.cold(case, name, keep=cache) for name in starting}
    result = {"contestants": {}, **measure.steady(case, names, given.seconds, cache)}
    for name, start in starts.items():
        result["contestants"][name] = start | result["contestants"].get(name, {})
    return {"case": dataclasses.asdict(case), **result}


def _is_sound(result: dict[str, Any]) -> bool:
    ours = result["contestants"].get(OURS, {})
    return "error" not in result and "error" not in ours and ours.get("matches", True)


def main() -> int:
    """Exits with 1 if torchquilt fails or differs from eager anywhere."""
    given = _arguments()
    names = given.contestants or default_contestants(given.device)
    threads = given.threads or sorted({1, os.cpu_count() or 1} if given.device == "cpu" else {1})
    results = {"machine": report.machine(given.device), "cases": []}
    if (earlier := given.out / "suite.json").exists():
        kept = json.loads(earlier.read_text())
        results = kept if kept["machine"] == results["machine"] else results
    sound = True
    cases = itertools.product(threads, given.dtype, given.batch, given.workloads)
    for count, dtype, batch, workload in cases:
        case = Case(workload, given.device, batch, count, given.depth, dtype)
        print(f"measuring {case}", file=sys.stderr)
        result = _measure(case, names, given)
        sound &= _is_sound(result)
        results["cases"] = [c for c in results["cases"] if c["case"] != result["case"]] + [result]
        report.save(given.out, "suite", results, report.tables(results))
        if importlib.util.find_spec("matplotlib"):
            report.plot(results, given.out / "suite.png")
    print(report.tables(results))
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
