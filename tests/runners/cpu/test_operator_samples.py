"""torch's own operator samples: each replays to eager's result, or falls back with a reason."""

import itertools
import random
import warnings
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree

import torchquilt as tq
from torchquilt.runners.cpu.driver import CpuDriver

#: Their results are uninitialised memory, or that is where the sample reads.
UNDEFINED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if op.supports_dtype(torch.float32, "cpu"))
    return [op for op in usable if op.name not in UNDEFINED and "jiterator" not in op.name]


def cases(op, most, device="cpu"):
    """Samples as a function of tensors alone, with two sets of values for those tensors."""
    drawn = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        samples = op.sample_inputs(device, torch.float32, set_seed=False)
        drawn.append([pytree.tree_flatten((s.input, s.args, s.kwargs)) for s in samples])
    pairs = list(zip(*drawn, strict=False))
    for (leaves, spec), (others, _) in random.Random(0).sample(pairs, min(most, len(pairs))):
        fits = list(map(outline, leaves)) == list(map(outline, others))
        values = [
            list(filter(torch.is_tensor, each)) for each in (leaves, others if fits else leaves)
        ]
        yield over_tensors(op, leaves, spec), values


def outline(leaf):
    if not torch.is_tensor(leaf):
        return repr(leaf)
    return leaf.shape, leaf.dtype, leaf.stride() if leaf.layout is torch.strided else id(leaf)


def over_tensors(op, leaves, spec):
    # Random operators come wrapped in a function that sets the seed, which hides a wrong draw.
    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    operator = unseeded(op.op) if "wrapper_set_seed" in names else op.op
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    constants = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def function(*tensors):
        filled = list(constants)
        for i, place in enumerate(places):
            filled[place] = tensors[i]
        first, args, kwargs = pytree.tree_unflatten(filled, spec)
        return pytree.tree_leaves(operator(first, *args, **kwargs))

    return function


def unseeded(wrapper):
    scope = {**wrapper.__globals__, "wrapper_set_seed": lambda op, *a, **k: op(*a, **k)}
    copy = type(wrapper)(wrapper.__code__, scope, None, wrapper.__defaults__, wrapper.__closure__)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return copy


def twin(tensor):
    """A copy with the same strides and offset, in a copy of the whole storage."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def observe(function, tensors):
    torch.manual_seed(7)
    return {"results": list(function(*tensors)), "inputs": tensors, "random": torch.rand(2)}


def through_driver(function, values):
    buffers = list(map(twin, values[0]))
    function.transparent = True
    try:
        recording = CpuDriver().record(function, buffers, torch.device("cpu"), None)
    except tq.QuiltError:
        return "refused"
    for tensors in reversed(values):
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.untyped_storage().copy_(tensor.untyped_storage())
        got = observe(lambda *_: recording.replay() or recording.outputs, buffers)
        want = observe(function, list(map(twin, tensors)))
        torch.testing.assert_close(got, want, equal_nan=True)
    return "replayed"


def through_runner(function, values):
    compiled = tq.compile(function, [tq.CUDAGraphRunner()])
    for tensors in itertools.islice(itertools.cycle(values), 4):
        got, want = (observe(each, list(map(twin, tensors))) for each in (compiled, function))
        torch.testing.assert_close(got, want, equal_nan=True)
    if compiled.stats.replays:
        return "replayed"
    reasons = [region.data["capture"]["reason"] for region in compiled.regions.values()]
    assert compiled.stats.fallbacks or all(reasons), "neither replayed nor explained"
    return "plain"


def sweep(operators, run, most):
    outcomes, wrong = Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in operators:
            for function, values in cases(op, most):
                try:
                    outcomes[run(function, values)] += 1
                except Exception as error:
                    wrong[op.full_name] = f"{type(error).__name__}: {str(error)[:300]}"
    print(len(operators), "operators:", dict(outcomes))
    assert not wrong, "\n".join(f"{name}: {error!r}" for name, error in wrong.items())
    assert outcomes["replayed"] > outcomes.total() / 2


def test_a_sample_of_operators_equals_eager_through_the_runner(operators):
    sweep(random.Random(0).sample(operators, 40), through_runner, 1)


def test_a_sample_of_operators_equals_eager_on_the_driver(operators):
    sweep(random.Random(1).sample(operators, 80), through_driver, 3)


@pytest.mark.slow
def test_every_operator_equals_eager_through_the_runner(operators):
    sweep(operators, through_runner, 2)


@pytest.mark.slow
def test_every_operator_equals_eager_on_the_driver(operators):
    sweep(operators, through_driver, 100)
