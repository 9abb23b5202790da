"""torch's operator samples, forward and backward, break no rule of capture and equal eager.

The whole sweep: scripts/test-cuda.sh -m "cuda and slow" tests/simulated_gpu
"""

import itertools
import random
import warnings
from collections import Counter

import pytest
import torch

import torchquilt as tq
from tests import simulated_gpu
from tests.runners.cpu.test_operator_samples import UNDEFINED, cases, twin

pytestmark = pytest.mark.simulated
PARTS = 16
#: The simulator has no NVRTC, and no sparse tensors.
LEFT_OUT = ("jiterator", "sparse.")


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if op.supports_dtype(torch.float32, "cuda"))
    return [op for op in usable if op.name not in UNDEFINED and not op.name.startswith(LEFT_OUT)]


def observe(function, tensors, backward):
    tensors = list(map(twin, tensors))
    leaves = [x.requires_grad_() for x in tensors if backward and x.is_floating_point()]
    torch.manual_seed(7)
    results = list(function(*tensors))
    outputs = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    gradients = outputs and torch.autograd.grad(
        outputs, leaves, list(map(torch.ones_like, outputs)), materialize_grads=True
    )
    return results, tensors, gradients, torch.rand(2, device="cuda")


def run(function, values, backward):
    try:
        wanted = [observe(function, tensors, backward) for tensors in values]
    except (RuntimeError, IndexError):  # in eager: host code read what no simulated kernel wrote
        return run(function, values, False) if backward else "not simulated"
    compiled = tq.compile(function, [tq.CUDAGraphRunner()])
    before = simulated_gpu.counts()["violations"]
    for tensors, want in itertools.islice(itertools.cycle(zip(values, wanted, strict=True)), 4):
        got = observe(compiled, tensors, backward)
        assert simulated_gpu.counts()["violations"] == before, "a rule of capture was broken"
        torch.testing.assert_close(got, want, equal_nan=True)
    return "replayed" if compiled.stats.replays else "plain"


def sweep(operators, most):
    outcomes, wrong = Counter(), {}
    with warnings.catch_warnings(action="ignore"):
        for op in operators:
            for function, values in cases(op, most, "cuda"):
                try:
                    outcomes[run(function, values, op.supports_autograd)] += 1
                except Exception as error:
                    wrong[op.full_name] = f"{type(error).__name__}: {str(error)[:300]}"
    print(len(operators), "operators:", dict(outcomes))
    assert not wrong, "\n".join(f"{name}: {error!r}" for name, error in wrong.items())
    assert outcomes["replayed"] > outcomes.total() / 3


def test_a_sample_of_operators_breaks_no_rule(operators):
    sweep(random.Random(0).sample(operators, 40), 1)


def test_ops_whose_wait_torch_does_not_report_break_no_rule(operators):
    sweep([op for op in operators if op.name in ("mode", "unique", "sort", "topk", "median")], 1)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_operator_breaks_a_rule(operators, part):
    sweep(operators[part::PARTS], 1)
