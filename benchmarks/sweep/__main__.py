"""Check each architecture against eager, and print a table.

Each model runs four inference calls and four training steps with fresh inputs, and is then saved
and loaded. Exits with 1 if any result differs from eager's.
"""

import argparse
import copy
import json
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.testing import assert_close

import torchquilt as tq
from benchmarks.sweep.models import CASES, Case

CALLS = 4
COLUMNS = ("model", "family", "outputs", "gradients", "ops replayed", "regions", "save and load")


def same(ours: Any, eagers: Any) -> None:
    """Equal to within float32 rounding, measured against the largest value among ``eagers``."""
    scale = max(float(each.detach().abs().max()) for each in eagers if each is not None)
    assert_close(ours, eagers, rtol=1e-4, atol=1e-4 * scale)


def infer(case: Case, fast: Any, model: torch.nn.Module) -> None:
    with torch.no_grad():
        for _ in range(CALLS):
            given = case.inputs()
            same([fast(**given)[0]], [model(**given)[0]])


def train(case: Case, model: torch.nn.Module, transforms: Any) -> None:
    twin, fast = copy.deepcopy(model), tq.compile(model, transforms)
    for seed in range(CALLS):
        given, results = case.inputs(), []
        for each in (fast, twin):
            each.zero_grad()
            torch.manual_seed(seed)
            output = each(**given)[0]
            (output * torch.rand(output.shape)).sum().backward()
            results.append(([output], [weight.grad for weight in each.parameters()]))
        for ours, eagers in zip(*results, strict=True):
            same(ours, eagers)
    assert fast.stats.replays, "nothing was replayed"


def reload(case: Case, fast: tq.Compiled, model: torch.nn.Module) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fast.save(Path(folder, "model.quilt"))
        loaded = tq.load(Path(folder, "model.quilt"))
    infer(case, loaded, model)
    assert loaded.stats.traces == 0, "the loaded model traced"


def replayed_share(fast: tq.Compiled) -> float:
    """Of the traced ATen ops, those in regions that a capture has replayed."""
    runner = list(fast.pipeline)[-1]
    captures = [capture for capture in runner.cache.values() if capture.replays]
    replayed = {node for capture in captures for node in capture.region.nodes}
    return len(replayed) / max(1, sum(len(region.nodes) for region in fast.regions.values()))


def attempt(check: Any, *args: Any) -> str:
    try:
        check(*args)
    except Exception as error:  # the sweep reports each failure and goes on
        traceback.print_exc()
        return f"FAILED: {type(error).__name__}"
    return "equal"


def sweep(name: str, case: Case, transforms: Any) -> dict[str, str]:
    torch.manual_seed(0)
    model = case.build().eval()
    fast = tq.compile(model, transforms)
    row = {"model": name, "family": case.family, "outputs": attempt(infer, case, fast, model)}
    distinct = len({region.fingerprint for region in fast.regions.values()})
    row["ops replayed"] = f"{replayed_share(fast):.0%}"
    row["regions"] = f"{len(fast.regions)} ({distinct} distinct)"
    if fast.stats.traces > 1:
        row["regions"] += f" in {fast.stats.traces} graphs"
    row["save and load"] = attempt(reload, case, fast, model)
    row["gradients"] = attempt(train, case, model.train(), transforms)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--no-inductor", action="store_true", help="replay ATen ops; much quicker")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    if unknown := set(options.models) - set(CASES):
        parser.error(f"no such model: {', '.join(unknown)}")
    torch.set_num_threads(1)
    warnings.simplefilter("always", tq.QuiltWarning)
    transforms = ["ShareRepeats", "CUDAGraphRunner"] if options.no_inductor else None
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    rows = []
    for name in options.models or CASES:
        try:
            rows.append(sweep(name, CASES[name], transforms))
        except ImportError as error:
            print(f"{name} needs a package that does not import: {error}", file=sys.stderr)
            continue
        print(f"| {' | '.join(rows[-1][column] for column in COLUMNS)} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    return int(any("FAILED" in cell for row in rows for cell in row.values()))


if __name__ == "__main__":
    sys.exit(main())
