"""Print which blocks of each architecture are traced once. It compiles nothing and is quick.

Run it before and after a change to the rules of sharing, and compare the two outputs.
"""

import argparse
import sys

import torch

import torchquilt as tq
from benchmarks.sweep.models import CASES, Case


def sharing(case: Case, training: bool) -> list[str]:
    """What ``explain()`` says of the blocks after one call, and the number of distinct regions."""
    torch.manual_seed(0)
    fast = tq.compile(case.build().train(training), [tq.ShareRepeats()])
    with torch.set_grad_enabled(training):
        fast(**case.inputs())
    notes = [trace for trace in fast._scope.traces if trace.kind.startswith("block")]
    distinct = len({region.fingerprint for region in fast.regions.values()})
    return [
        f"{len(fast.regions)} regions, {distinct} distinct, {fast.stats.fallbacks} fallbacks",
        *(f"{note.where}: {note.reason}" for note in notes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join(CASES)}")
    for name in parser.parse_args().models or CASES:
        for mode in ("inference", "training"):
            try:
                lines = sharing(CASES[name], mode == "training")
            except ImportError as error:
                print(f"{name} needs a package that does not import: {error}", file=sys.stderr)
                break
            print(*(f"{name}, {mode}: {line}" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
