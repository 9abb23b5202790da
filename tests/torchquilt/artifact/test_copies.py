import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import torchquilt as tq
from tests.torchquilt.artifact.subjects import QUICK, Branching, Net


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


COPIES = [copy.deepcopy, through_pickle, through_torch]


@tq.compile(transforms=QUICK)
def decorated(x):
    return x.sin() + 1


@pytest.mark.parametrize("make", [Net, Branching])
@pytest.mark.parametrize("copied", COPIES)
@torch.no_grad()
def test_a_copy_has_the_compiled_code_its_own_weights_and_no_captures(copied, make):
    fast, x = tq.compile(make().eval(), QUICK), torch.rand(3, 4)
    before = [fast(x) for _ in range(3)][-1]
    twin = copied(fast)
    assert isinstance(twin, tq.Compiled) and not twin.pipeline[-1].cache
    next(twin.parameters()).add_(1)
    for _ in range(4):
        assert_close(twin(x), twin.original(x))
    assert (twin.stats.traces, twin.stats.captures) == (0, fast.stats.captures)
    assert twin.stats.replays > 0 and not torch.allclose(twin(x), before)
    assert_close(fast(x), before)
    assert_close(twin(x[:2]), twin.original(x[:2]))
    assert twin.stats.traces > 0 and twin.stats.fallbacks == 0


@pytest.mark.parametrize("copied", COPIES)
def test_functions_and_uncalled_models_are_copied_too(copied):
    x, model = torch.rand(3, 4), Net().eval()
    assert_close(copied(tq.compile(model, QUICK))(x), model(x))
    for fast in (decorated, tq.compile(lambda x: model(x) * 2, QUICK)):
        expected = fast(x)
        twin = copied(fast)
        assert_close(twin(x), expected)
        assert twin.stats.traces == 0


def test_a_copy_of_a_model_compiled_ahead_still_refuses_other_calls():
    x = torch.rand(3, 4)
    twin = copy.deepcopy(tq.aot_compile(Net().eval(), [(x,)], QUICK))
    assert twin.guard_check(x)
    with pytest.raises(tq.GuardError):
        twin(x[:2])


@pytest.mark.parametrize(
    "transforms", [[], QUICK, [tq.Inductor()], [tq.Inductor(), *QUICK]], ids=str
)
@torch.no_grad()
def test_a_regions_callable_is_copied_and_captures_again(transforms):
    fast = tq.compile(Net().eval(), [tq.SplitByModule("norm"), *transforms])
    fast(torch.rand(3, 4))
    region = fast.regions["g0.inf.r1"]
    inputs = region.example_inputs()
    for copied in COPIES:
        twin = copied(region.callable)
        for _ in range(3):
            assert_close(list(twin(*inputs)), list(region.graph_module(*inputs)))
        if QUICK[0] in transforms:
            assert (twin.model.scope.stats.captures, twin.model.scope.stats.replays) == (1, 2)


def test_a_spawned_process_runs_it_without_tracing():
    fast, x = tq.compile(Net().eval().requires_grad_(False), QUICK), torch.rand(3, 4)
    expected = fast(x)
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        result, traces = pool.apply(
            eval, ("fast(x).tolist(), fast.stats.traces", {"fast": fast, "x": x})
        )
    assert_close(torch.tensor(result), expected)
    assert traces == 0


@pytest.mark.parametrize("last", [tq.CheckNaN(), tq.TimeRegions()], ids=str)
@torch.no_grad()
def test_a_pass_after_the_runner_does_not_keep_a_copy_from_capturing(last):
    fast, x = tq.compile(Net().eval(), [*QUICK, last]), torch.rand(3, 4)
    fast(x)
    twin = copy.deepcopy(fast)
    for _ in range(3):
        assert_close(twin(x), fast.original(x))
    assert twin.stats.traces == 0 and twin.stats.replays > 0
