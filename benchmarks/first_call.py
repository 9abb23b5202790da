"""First calls from an empty cache, beside torch.compile and blocks compiled by hand.

    python -m benchmarks.first_call
    python -m benchmarks.first_call --cases llama32:4 llama32:32 --contestants torchquilt
    python -m benchmarks.first_call --cases prompts prompts-static gpt2 whisper

Each figure comes from a fresh process that first compiles a trivial function. What that took is
reported as the fixed cost. Inductor keeps its precompiled header outside every cache, so the
first run on a machine has a higher fixed cost.

"First call" is what the first calls take beyond their steady time. "Three answers" is the whole
time of the first three calls of ``generate``, which in ``prompts`` and ``gpt2`` differ in length.
"""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from benchmarks import measure, report, workloads
from benchmarks.contestants import CONTESTANTS, OURS
from benchmarks.measure import Case

_AGAINST_PEERS = ["llama32:32", "flux", "train:24", "prompts:24"]
_AGAINST_DEPTH = ["llama32:4", "prompts:4", "prompts:32"]


def _case(text: str) -> Case:
    name, _, depth = text.partition(":")
    if name not in workloads.NAMES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(workloads.NAMES)}")
    return Case(name, depth=int(depth) if depth else None)


def _table(rows: list[dict[str, Any]]) -> str:
    ours = {str(row["case"]): row for row in rows if row["contestant"] == OURS}
    times = ["first call, s", "times ours", "three answers, s", "times ours"]
    header = ["", "", *times, "fixed cost, s", "peak MB", "regions compiled"]
    lines = []
    for row in rows:
        cells = [row.get("error") or row.get("unsupported"), *[""] * 6]
        if "first_call" in row:
            base = ours.get(str(row["case"]), {})
            cells = [
                *_seconds(row.get("first_call"), base.get("first_call")),
                *_seconds(row.get("answers"), base.get("answers")),
                f"{row['fixed_cost']:.1f}",
                f"{row['compiling_mb'] or 0:.0f}",
                str(row.get("stats", {}).get("compiled_regions", "")),
            ]
        lines.append([str(Case(**row["case"])), row["contestant"], *cells])
    return report.markdown(header, lines)


def _seconds(taken: float | None, ours: float | None) -> list[str]:
    return [f"{taken:.2f}" if taken else "", f"{taken / ours:.1f}×" if taken and ours else ""]


def main() -> int:
    """Exits with 1 if torchquilt fails anywhere."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cpu")
    add("--cases", nargs="+", type=_case, metavar="WORKLOAD[:LAYERS]")
    add("--contestants", nargs="+", choices=CONTESTANTS, default=[OURS, "compile", "by-hand"])
    add("--out", type=Path, default=Path("benchmarks/results"))
    add("--cache", type=Path, help="where to keep what was compiled, for benchmarks.run to reuse")
    given = parser.parse_args()
    cases = given.cases or list(map(_case, _AGAINST_PEERS))
    plan = [(case, name) for case in cases for name in given.contestants]
    if not given.cases:
        plan += [(_case(text), OURS) for text in _AGAINST_DEPTH]
    machine, rows = report.machine(given.device), []
    for case, name in plan:
        case = dataclasses.replace(case, device=given.device)
        print(f"measuring {name} on {case}", file=sys.stderr)
        start = measure.cold(case, name, keep=given.cache)
        rows.append({"case": dataclasses.asdict(case), "contestant": name, **start})
        text = f"{machine}\n\n{_table(rows)}"
        report.save(given.out, "first_call", {"machine": machine, "rows": rows}, text)
    print(text)
    return int(any("error" in row for row in rows if row["contestant"] == OURS))


if __name__ == "__main__":
    sys.exit(main())
