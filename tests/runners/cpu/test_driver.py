"""The CPU driver has a CUDA graph's semantics, and gives eager's results."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from torchquilt.errors import QuiltError
from torchquilt.runners.cpu import arena
from torchquilt.runners.cpu.driver import CpuDriver
from torchquilt.runners.cpu.trace import Buffer, Step, View

aten = torch.ops.aten
CPU = torch.device("cpu")


def record(function, *args, pool=None, transparent=True):
    def region(*args):
        return function(*args)

    region.transparent = transparent
    return CpuDriver().record(region, args, CPU, pool)


def check_replays(function, *args, **options):
    """Record, then compare outputs, inputs and random state with eager's on fresh values."""
    before, state = [arg.clone() for arg in args], torch.get_rng_state()
    recording = record(function, *args, **options)
    torch.testing.assert_close(list(args), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    for _ in range(3):
        if args[0].is_floating_point():
            args[0].normal_()
        copies, state = [arg.clone() for arg in args], torch.get_rng_state()
        expected, after = function(*copies), torch.get_rng_state()
        torch.set_rng_state(state)
        recording.replay()
        torch.testing.assert_close([*recording.outputs, *args], [*expected, *copies])
        assert torch.equal(torch.get_rng_state(), after)
    return recording


def ops(recording):
    return [step.function for step in recording.steps]


def test_python_runs_once_and_views_are_no_steps():
    calls = []

    def function(x):
        calls.append(1)
        return [x.t()[1:].unsqueeze(0).sin()[0].split(1)[1].cos()]

    recording = record(function, torch.randn(4, 3))
    recording.replay()
    recording.replay()
    assert len(calls) == 1
    assert ops(recording) == [aten.sin.default, aten.cos.default]


def test_addresses_and_scalars_are_frozen_and_outputs_are_overwritten():
    x = torch.ones(3)
    memory = x.data
    recording = record(lambda x, n: [x * n, n], x, 2)
    output, n = recording.outputs
    x.data = torch.zeros(3)
    recording.replay()
    assert (output.tolist(), n) == ([2, 2, 2], 2)
    memory.fill_(4)
    recording.replay()
    assert output.tolist() == [8, 8, 8]


@pytest.mark.parametrize("transparent", [True, False])
def test_writes_and_draws_happen_on_replay_alone(transparent):
    def function(x, total):
        total[1:].add_(F.dropout(x, 0.5))
        return [total * torch.rand(6), x[2:]]

    check_replays(function, torch.randn(5), torch.randn(6), transparent=transparent)


def test_a_generator_of_the_users_is_restored():
    generator = torch.Generator().manual_seed(1)
    recording = record(lambda: [torch.randn(4, generator=generator)])
    recording.replay()
    expected = torch.randn(4, generator=torch.Generator().manual_seed(1))
    assert torch.equal(recording.outputs[0], expected)


def test_running_statistics_move_once_per_replay():
    def function(x, mean, variance):
        return [F.batch_norm(x, mean, variance, training=True)]

    check_replays(function, torch.randn(8, 3), torch.zeros(3), torch.ones(3))


def test_a_tensor_literal_starts_afresh_on_each_replay():
    check_replays(lambda x: [torch.tensor([1.0, 2.0]).add_(x)], torch.randn(2))


@pytest.mark.parametrize("transparent", [True, False])
def test_no_version_counter_moves(transparent):
    x = torch.zeros(3)
    recording = record(lambda x: [x.add_(1) * 2], x, transparent=transparent)
    versions = x._version, recording.outputs[0]._version
    recording.replay()
    assert (x._version, recording.outputs[0]._version) == versions
    assert (versions[0], x.tolist()) == (0, [1, 1, 1])


def test_outputs_keep_their_strides_and_aliases():
    def function(x):
        y = x.t().exp()
        return [y, y[1], x[1:], x.sum().expand(2, 2)]

    x = torch.randn(3, 4)
    outputs = check_replays(function, x).outputs
    assert [out.stride() for out in outputs] == [out.stride() for out in function(x)]
    assert outputs[1].data_ptr() == outputs[0][1].data_ptr()
    assert outputs[2].data_ptr() == x[1:].data_ptr()


def test_memory_around_a_result_is_kept_for_as_strided():
    def function(x):
        whole = x.sin()
        scattered = torch.slice_scatter(whole[2:6], x[:2], 0, 0, 2)
        return [scattered.as_strided((8,), (1,), 0) * 1]

    check_replays(function, torch.randn(8))


def test_the_callers_modes_do_not_reach_a_recording():
    x, weight = torch.randn(2, 4, 8), torch.nn.Parameter(torch.randn(3, 4, 3))
    with torch.inference_mode(), torch.autocast("cpu"):
        recording = record(lambda x, weight: [F.conv1d(x, weight)], x, weight)
    for mode in (torch.enable_grad(), torch.autocast("cpu"), torch.inference_mode()):
        x.normal_()
        with mode:
            recording.replay()
        torch.testing.assert_close(recording.outputs[0], F.conv1d(x, weight))
    assert not recording.outputs[0].is_inference()
    assert not recording.outputs[0].requires_grad


def test_an_opaque_callable_is_one_step_on_fixed_buffers():
    seen = []

    def function(x):
        seen.append(x.data_ptr())
        return [torch.from_numpy(x.numpy() * 2)]

    x = torch.ones(3)
    recording = record(function, x, transparent=False)
    x.fill_(3)
    recording.replay()
    assert (len(recording.steps), seen) == (1, [x.data_ptr()] * 2)
    assert recording.outputs[0].tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    "function",
    [lambda x: [x[x > 0]], lambda x: [int(x.sum())], lambda x: [x if x[0] > 0 else -x]],
    ids=["size", "number", "alias"],
)
def test_an_opaque_callable_that_changes_its_results_form_is_an_error(function):
    x = torch.ones(3)
    recording = record(function, x, transparent=False)
    x[:2] = -1
    with pytest.raises(QuiltError, match="cannot be replayed"):
        recording.replay()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.sum().item(), "Python number"),
        (lambda x: x.nonzero(), "size"),
        (lambda x: x[x > 0], "size"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: torch.complex(x, x).conj(), "conjugated"),
        (lambda x: x.sin().resize_(100), "resized"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_nothing_changed(function, reason):
    x, state = torch.ones(3), torch.get_rng_state()
    with pytest.raises(QuiltError, match=reason):
        record(lambda x: [function(x.add_(torch.rand(3)))], x)
    assert x.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)
    assert not CpuDriver().is_capturing(CPU)


def test_only_the_recording_thread_is_capturing():
    answers = []

    def function():
        other = threading.Thread(target=lambda: answers.append(CpuDriver().is_capturing(CPU)))
        other.start()
        other.join()
        return [CpuDriver().is_capturing(CPU)]

    assert (record(function).outputs, answers) == ([True], [False])


UPDATES = {
    "index_copy": lambda cache, x: cache.index_copy(0, torch.tensor([2]), x[None]),
    "index_put": lambda cache, x: cache.index_put([torch.tensor([2])], x),
    "slice_scatter": lambda cache, x: cache.slice_scatter(x[None], 0, 2, 3),
    "select_scatter": lambda cache, x: cache.select_scatter(x, 0, 2),
    "add": lambda cache, x: cache + x,
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_cache_is_updated_in_place(update):
    def function(x, caches):
        new = update(caches[1], x)
        caches[1].copy_(new)
        return [new[1:].sum(0)]

    caches = torch.randn(2, 100, 8)
    assert check_replays(function, torch.randn(8), caches).arena_bytes < caches[1].nbytes


@given(st.lists(st.tuples(*[st.integers(0, 7)] * 3), min_size=2, max_size=8))
@settings(max_examples=300)
def test_any_order_of_updates_stores_and_reads_equals_eager(program):
    def function(*inputs):
        values, read = list(inputs), []
        for kind, i, j in program:
            target, a, b = inputs[i % 2], values[-1 - i % len(values)], values[j % len(values)]
            if kind < 3:
                values.append(target + (b.t() if kind == 2 else b))
            elif kind < 6:
                target.copy_(values[-1 - j // 6])
            elif kind == 6:
                a.mul_(2)
            else:
                read.append(b.sin())
        return [*read, values[-1].cos()]

    check_replays(function, torch.randn(3, 3), torch.randn(3, 3))


def chain(x):
    for _ in range(20):
        x = x.sin()
    return [x]


def test_a_chain_needs_two_buffers_and_its_output():
    x = torch.randn(1024)
    assert check_replays(chain, x).bytes == 3 * x.nbytes


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 9), st.integers(0, 9)), max_size=30))
def test_buffers_that_are_live_together_never_overlap(lives):
    views = [View(Buffer(size), torch.uint8, (size,), (1,), 0) for size, *_ in lives]
    spans = [range(min(ends), max(ends) + 1) for _, *ends in lives]
    pairs = list(zip(views, spans, strict=True))
    size = arena.plan(
        [Step(print, [view for view, span in pairs if i in (span[0], span[-1])]) for i in range(10)]
    )
    for i in range(10):
        end = 0
        for buffer in sorted((v.buffer for v, span in pairs if i in span), key=lambda b: b.start):
            assert buffer.start >= end and buffer.start % arena.ALIGNMENT == 0
            end = buffer.start + buffer.bytes
        assert end <= size


def test_recordings_share_one_arena_and_replay_in_any_order():
    pool = CpuDriver().new_pool(CPU)
    inputs = [torch.randn(size) for size in (64, 1024, 256)]
    recordings = [record(chain, x, pool=pool) for x in inputs]
    assert pool.bytes == 2 * inputs[1].nbytes
    for i in (1, 0, 2, 1):
        recordings[i].replay()
    for recording, x in zip(recordings, inputs, strict=True):
        torch.testing.assert_close(recording.outputs, chain(x))
        recording.release()
    assert pool.bytes == 0


def test_a_recording_holds_its_inputs_memory_until_it_is_released():
    x = torch.ones(4, 4)
    memory = weakref.ref(x.untyped_storage())
    recording = record(lambda x: [x @ x], x)
    del x
    gc.collect()
    recording.replay()
    assert memory() is not None
    (output,) = recording.outputs
    recording.release()
    gc.collect()
    assert memory() is None
    assert output.eq(4).all()
    with pytest.raises(QuiltError, match="released"):
        recording.replay()


def test_what_no_input_affects_is_computed_once_unless_it_is_written_or_returned():
    def function(x):
        steps = torch.arange(4.0).exp()
        total = torch.ones(4).add_(x)
        return [x.maximum(steps), total.sin(), steps.cos(), torch.rand(4).sin()]

    recording = check_replays(function, torch.randn(4))
    assert not {aten.arange.default, aten.exp.default} & set(ops(recording))
    recording.outputs[2].zero_()
    recording.replay()
    assert torch.equal(recording.outputs[2], torch.arange(4.0).exp().cos())


def test_large_constants_are_not_kept():
    def function(x):
        return [sum(x + torch.full((100_000,), i).max() for i in range(10))]

    assert check_replays(function, torch.randn(1)).bytes < 2 * 800_000


def test_a_higher_order_operator_is_one_step():
    def function(x):
        branches = (lambda x: (x.sin(),), lambda x: (x.cos(),))
        return [torch.ops.higher_order.cond(x.sum() > 0, *branches, (x,))[0].exp()]

    assert torch.ops.higher_order.cond in ops(check_replays(function, torch.randn(3)))
