"""What a pass that does nothing costs, and whether merging linear layers pays.

python -m benchmarks.passes
"""

import argparse
import statistics
import time
import warnings

import torch

import torchquilt as tq
from benchmarks import workloads
from benchmarks.timing import interleave, speedup
from torchquilt.plugins.registry import pipeline_of


@tq.transform(tq.Stage.PARTITION)
def nothing(program: tq.Program) -> tq.Program:
    return program


def no_op_cost() -> None:
    """Time the pass, with its verifier and observers, on the largest graph of ``llama32``."""
    workload = workloads.build("llama32")
    fast = tq.compile(workload.model, [tq.ShareRepeats()])
    start = time.process_time()
    workload.step(fast)()
    first_call = time.process_time() - start
    program, pipeline = fast._scope.programs["g0.inf"], tq.Pipeline([nothing])
    costs = []
    for _ in range(21):
        start = time.process_time()
        pipeline.apply(program)
        costs.append(time.process_time() - start)
    cost, nodes = statistics.median(costs), len(program.graph_module.graph.nodes)
    print(f"no-op pass on {nodes} nodes: {cost * 1e3:.1f} ms", end=", ")
    print(f"{cost / first_call:.2%} of a first call of {first_call:.1f} s without a compiler")


def merging(name: str, batch: int, seconds: float) -> None:
    """Compare the default stack with and without ``MergeLinears``."""
    workload = workloads.build(name, batch=batch)
    stacks = {"plain": pipeline_of(None), "merged": [tq.MergeLinears(), pipeline_of(None)]}
    steps = {key: workload.step(tq.compile(workload.model, each)) for key, each in stacks.items()}
    expected = workload.step(workload.model)()
    for step in [*steps.values()] * 4:
        torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-4)
    timings = interleave(steps, seconds=seconds, rounds=20)
    print(f"MergeLinears on {name}, batch {batch}: {speedup(timings['merged'], timings['plain'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    warnings.simplefilter("error", tq.QuiltWarning)
    no_op_cost()
    for name, batch in (("llama32", 1), ("llama32", 16), ("minilm", 1)):
        merging(name, batch, seconds)


if __name__ == "__main__":
    main()
