"""The simulator refuses what CUDA refuses during a capture, and allows what CUDA allows.

These call the runtime directly, because a failed capture can leave torch's allocator unusable.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import simulated_gpu

pytestmark = pytest.mark.simulated

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
ILLEGAL_STATE = 401
UNSUPPORTED, INVALIDATED, MERGE, UNMATCHED, UNJOINED = range(900, 905)
ISOLATION, IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = range(905, 909)
LEGACY = None


class Cuda:
    """``cuda.Name(...)`` is ``cudaName(...)``, which returns 0 or an error's number."""

    def __init__(self):
        self._runtime = ctypes.CDLL("libcudart.so.13")
        self.memory = self.new("Malloc", ctypes.c_size_t(8))

    def __getattr__(self, name):
        return self._runtime[f"cuda{name}"]

    def new(self, name, *args):
        handle = ctypes.c_void_p()
        assert getattr(self, name)(ctypes.byref(handle), *args) == 0
        return handle

    def stream(self, blocking=False):
        return self.new("StreamCreateWithFlags", int(not blocking))

    def capturing(self, mode=GLOBAL, blocking=False):
        stream = self.stream(blocking)
        assert self.StreamBeginCapture(stream, mode) == 0
        return stream

    def event(self, stream):
        event = self.new("EventCreate")
        assert self.EventRecord(event, stream) == 0
        return event

    def work(self, stream):
        return self.MemsetAsync(self.memory, 7, ctypes.c_size_t(8), stream)

    def end(self, stream):
        self.graph = ctypes.c_void_p()
        error = self.StreamEndCapture(stream, ctypes.byref(self.graph))
        assert bool(error) != bool(self.graph)
        return error

    def executable(self):
        assert self.work(stream := self.capturing()) == self.end(stream) == 0
        return self.new("GraphInstantiate", self.graph, ctypes.c_ulonglong(0))


@pytest.fixture
def cuda():
    yield (runtime := Cuda())
    runtime.GetLastError()
    assert runtime.Free(runtime.memory) == 0  # which also shows that no capture is left open


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def test_captured_work_runs_only_when_its_graph_is_launched(cuda):
    executable = cuda.executable()
    assert ctypes.string_at(cuda.memory, 1) == b"\0"
    assert cuda.GraphLaunch(executable, LEGACY) == 0
    assert ctypes.string_at(cuda.memory, 1) == b"\7"


#: What each call makes of the capturing stream, an event and a graph from before, and its error.
CONFLICTS = {
    "synchronising it": (lambda c, s, e, g: c.StreamSynchronize(s), UNSUPPORTED),
    "querying it": (lambda c, s, e, g: c.StreamQuery(s), UNSUPPORTED),
    "synchronising the device": (lambda c, s, e, g: c.DeviceSynchronize(), UNSUPPORTED),
    "launching a graph into it": (lambda c, s, e, g: c.GraphLaunch(g, s), UNSUPPORTED),
    "querying its event": (lambda c, s, e, g: c.EventQuery(c.event(s)), CAPTURED_EVENT),
    "waiting for its event": (lambda c, s, e, g: c.EventSynchronize(c.event(s)), CAPTURED_EVENT),
    "depending on uncaptured work": (lambda c, s, e, g: c.StreamWaitEvent(s, e, 0), ISOLATION),
    "forking the legacy stream": (
        lambda c, s, e, g: c.StreamWaitEvent(LEGACY, c.event(s), 0),
        IMPLICIT,
    ),
}


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_spoils_a_capture_in_every_mode_and_from_any_thread(cuda, name, mode):
    (call, error), before = CONFLICTS[name], (cuda.event(cuda.stream()), cuda.executable())
    stream, violations = cuda.capturing(mode), simulated_gpu.counts()["violations"]
    assert in_another_thread(call, cuda, stream, *before) == error
    assert cuda.work(stream) == cuda.end(stream) == INVALIDATED
    assert simulated_gpu.counts()["violations"] == violations + 1
    assert cuda.work(stream) == cuda.StreamSynchronize(stream) == 0


UNSAFE = {
    "Malloc": lambda c: (ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8)),
    "HostAlloc": lambda c: (ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8), 0),
    "Free": lambda c: (c.new("Malloc", ctypes.c_size_t(8)),),
    "StreamSynchronize": lambda c: (c.stream(),),
    "EventQuery": lambda c: (c.event(c.stream()),),
    "GraphExecDestroy": lambda c: (c.executable(),),
}


@pytest.mark.parametrize(
    ("capture_mode", "same_thread", "thread_mode", "refused"),
    [
        (GLOBAL, True, GLOBAL, True),
        (GLOBAL, True, THREAD_LOCAL, True),
        (GLOBAL, True, RELAXED, False),
        (GLOBAL, False, GLOBAL, True),
        (GLOBAL, False, THREAD_LOCAL, False),
        (THREAD_LOCAL, True, GLOBAL, True),
        (THREAD_LOCAL, False, GLOBAL, False),
        (RELAXED, True, GLOBAL, False),
    ],
)
@pytest.mark.parametrize("name", UNSAFE)
def test_the_modes_decide_who_may_make_an_unsafe_call(
    cuda, name, capture_mode, same_thread, thread_mode, refused
):
    def call():
        mode = ctypes.c_int(thread_mode)
        cuda.ThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        error = getattr(cuda, name)(*args)
        cuda.ThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return error

    args = UNSAFE[name](cuda)
    stream = cuda.capturing(capture_mode)
    errors = call() if same_thread else in_another_thread(call), cuda.end(stream)
    assert errors == ((UNSUPPORTED, INVALIDATED) if refused else (0, 0))


@pytest.mark.parametrize("blocking", [False, True])
def test_the_legacy_stream_is_unusable_while_a_blocking_stream_captures(cuda, blocking):
    stream = cuda.capturing(RELAXED, blocking)
    assert (cuda.work(LEGACY), cuda.end(stream)) == (
        (IMPLICIT, INVALIDATED) if blocking else (0, 0)
    )


def test_asking_after_the_legacy_stream_fails_then_too_but_spoils_nothing(cuda):
    stream = cuda.capturing(blocking=True)
    assert cuda.StreamIsCapturing(LEGACY, ctypes.byref(ctypes.c_int())) == IMPLICIT
    assert cuda.end(stream) == 0


def test_torch_itself_refuses_a_copy_from_memory_that_is_not_pinned():
    x, host = torch.ones(2, device="cuda"), torch.ones(2)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="pinned"):
        x.neg().copy_(host, non_blocking=True)


@pytest.mark.parametrize("joined", ["never", "too early", "at the end"])
def test_a_forked_stream_must_be_joined(cuda, joined):
    stream, fork = cuda.capturing(), cuda.stream()
    assert cuda.StreamWaitEvent(fork, cuda.event(stream), 0) == cuda.work(fork) == 0
    if joined != "never":
        assert cuda.StreamWaitEvent(stream, cuda.event(fork), 0) == 0
    if joined == "too early":
        assert cuda.work(fork) == 0
    assert cuda.end(stream) == (0 if joined == "at the end" else UNJOINED)
    assert cuda.StreamSynchronize(fork) == 0


def test_a_capture_ends_in_its_own_stream_and_thread(cuda):
    stream, fork = cuda.capturing(), cuda.stream()
    cuda.StreamWaitEvent(fork, cuda.event(stream), 0)
    assert (cuda.end(fork), cuda.end(stream)) == (UNMATCHED, INVALIDATED)
    assert in_another_thread(cuda.end, cuda.capturing(THREAD_LOCAL)) == WRONG_THREAD
    assert in_another_thread(cuda.end, cuda.capturing(RELAXED)) == 0


def test_two_captures_do_not_merge(cuda):
    first, second = cuda.capturing(), cuda.capturing()
    assert cuda.StreamWaitEvent(first, cuda.event(second), 0) == MERGE
    assert cuda.end(first) == cuda.end(second) == INVALIDATED


def test_neither_the_legacy_stream_nor_a_capturing_one_begins_a_capture(cuda):
    assert cuda.StreamBeginCapture(LEGACY, GLOBAL) == UNSUPPORTED
    assert cuda.StreamBeginCapture(stream := cuda.capturing(), GLOBAL) == ILLEGAL_STATE
    assert cuda.end(stream) == 0


def test_attention_with_dropout_is_not_captured_by_halves():
    q, graph = torch.randn(1, 2, 8, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        saved = torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True, 0.5)
    graph.replay()
    with pytest.raises(RuntimeError, match="but not both"):
        torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            q, q, q, q, None, *saved, 0.5, [True, True, True, False]
        )
