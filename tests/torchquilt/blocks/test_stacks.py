"""Generated stacks of blocks, one of which differs, do as eager does."""

import pytest

import torchquilt as tq
from tests.torchquilt.blocks.stacks import BETWEEN, Stack, check, shared_calls


def named(stack):
    return "-".join(
        str(value) for name, value in vars(stack).items() if value != getattr(Stack, name)
    )


@pytest.mark.parametrize(
    "stack",
    [
        *(Stack(value=name) for name in ("method", "dispatcher", "checkpoint", "hook order")),
        *(Stack(value=name) for name in ("sentinel", "two modules", "two tensors")),
        *(Stack(value=name) for name in ("global tensor", "global's tensor")),
        Stack(value="absent"),
        Stack(value="absent", holder="dict"),
        *(Stack(argument=name) for name in ("attribute", "parameter")),
        *(Stack(cache=name) for name in ("views", "pairs", "in place", "borrowed global")),
        Stack(cache="index as argument", training=True),
        Stack(cache="growing", odd_layer="window", odd_one=2),
        Stack(cache="growing", odd_layer="writes to its input"),
        Stack(cache="layer", odd_layer="other number"),
        Stack(cache="growing", dynamic=True, training=True),
        *(Stack(result=name, training=True) for name in ("added in place", "steep and unused")),
    ],
    ids=named,
)
def test_equal_blocks_still_share_a_trace_beside_a_hazard(stack):
    assert shared_calls(check(stack)) >= 3


@pytest.mark.parametrize(
    ("stack", "reason"),
    [
        (Stack(value="opaque closure"), "its f is another function"),
        *((Stack(value="absent", reading=each), "traced apart") for each in (6, 9)),
        (Stack(effect="hook on the input", training=True), "hook on a gradient"),
        (Stack(effect="hook on a weight", training=True), "hook on a gradient"),
        (Stack(effect="attribute of a result"), "attribute of a tensor"),
        (Stack(argument="leaf", training=True), "is_leaf"),
        (Stack(argument="gradient", training=True), "grad"),
        (Stack(argument="own buffer"), "some other object"),
        (Stack(cache="index read too"), "its index is 1, not 0"),
        (Stack(cache="counter"), "answers it differently"),
        (Stack(cache="error"), "catches an error"),
        (Stack(cache="options", odd_layer="changes the options"), "traced apart"),
        (Stack(cache="borrowed global", odd_layer="reads a global"), "traced call by call"),
        (Stack(result="attribute"), "its index is 1, not 0"),
        (Stack(result="own list"), "a list that something else holds"),
    ],
    ids=lambda value: named(value) if isinstance(value, Stack) else "",
)
def test_what_cannot_be_repeated_is_traced_in_place_and_explained(stack, reason):
    assert reason in str(check(stack).explain())


#: The work between blocks that makes autograd take the graph whole, and why.
WHOLE = {
    "transposed in place": "more than compute",
    **{name: "two tensors share" for name in BETWEEN if "under" in name or "through" in name},
    "view returned": "view of an input",
    "address": "addresses a storage",
    "constant": "no plain tensor",
    "gradient on": "gradients on",
}


@pytest.mark.parametrize("between", BETWEEN)
def test_the_work_between_blocks_is_lowered_once_where_that_is_safe(between, lowered_whole):
    fast = check(Stack(between=between, odd_one=2, varying=between == "size"))
    assert shared_calls(fast) >= 3
    assert bool(lowered_whole) == (between in WHOLE), lowered_whole
    assert all(WHOLE[between] in line for line in lowered_whole), lowered_whole


@pytest.mark.parametrize(
    ("draw", "seeds"),
    [
        (Stack.drawn, range(24)),
        (Stack.drawn_with_state, range(12)),
        pytest.param(Stack.drawn, range(24, 1000), marks=pytest.mark.slow),
        pytest.param(Stack.drawn_with_state, range(12, 500), marks=pytest.mark.slow),
        pytest.param(Stack.drawn_with_work_between, range(300), marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_drawn_stacks_do_as_eager_does(draw, seeds):
    shared = 0
    for stack in map(draw, seeds):
        try:
            fast = check(stack, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
        except Exception as error:
            error.add_note(f"{stack}\n{stack.source()}")
            raise
        shared += bool(fast and shared_calls(fast))
        assert not fast or "the trace failed" not in str(fast.explain()), stack
    assert shared >= len(seeds) / 3
