"""A strict stand-in for ``torch.cuda``, on CPU tensors, that raises where CUDA or torch would.

A capture executes nothing: its results are NaN until it is replayed. A replay destroys what
younger graphs of its pool have allocated, which a real one may do.
"""

import contextlib
import gc
import itertools
import threading
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchquilt._compat import capture as private
from torchquilt.runners import cuda, tenant

#: Ops that wait for the device. Tests add to it through ``Cuda.synchronising``.
SYNCHRONISING = {"aten._local_scalar_dense.default", "aten.nonzero.default"}


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


class Stream:
    def __init__(self, world, name):
        self.world, self.name, self.cuda_stream = world, name, id(self)
        self.graph = None

    def wait_stream(self, stream):
        require(self.graph is None and stream.graph is None, "waited across a capture")
        self.world.log.append(f"{self.name} waits for {stream.name}")

    def synchronize(self):
        require(self.world.capturing is None, "synchronised during a capture")
        self.world.log.append(f"synchronize {self.name}")


class _Tape(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.steps, self.made, self.before = graph, [], [], []
        self.random_state = torch.get_rng_state()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if str(op) in self.graph.world.synchronising:
            self.graph.invalid = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if op._schema.is_mutable:
            self.before.append((args[0], args[0].clone()))
        result = op(*args, **(kwargs or {}))
        given = {t.untyped_storage()._cdata for t in _tensors((args, kwargs))}
        new = [t for t in _tensors(result) if t.untyped_storage()._cdata not in given]
        if new or op._schema.is_mutable:
            self.steps.append((op, args, kwargs or {}, _tensors(result) if new else []))
            self.made += new
        return result

    def undo(self):
        for tensor, value in reversed(self.before):
            tensor.data.copy_(value)
        torch.set_rng_state(self.random_state)
        self.destroy()

    def destroy(self):
        for tensor in self.made:
            tensor.untyped_storage().fill_(255)

    def run(self):
        for op, args, kwargs, results in self.steps:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs))
            for result, value in zip(results, _tensors(op(*args, **kwargs)), strict=False):
                result.data.copy_(value)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph:
    def __init__(self, world):
        self.world, self.tape, self.invalid, self.ready = world, None, False, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        world, stream = self.world, self.world.current_stream()
        require(self.tape is None, "this CUDAGraph instance already owns a captured graph")
        require(stream is not world.default, "graphs must be captured on a non-default stream")
        require(world.capturing is None, "another capture is under way")
        require(capture_error_mode == "thread_local", "a data loader's thread would spoil this")
        require(not gc.isenabled(), "a collection would free memory during the capture")
        require(not torch.is_autocast_cache_enabled(), "a cached cast would outlive the capture")
        require(not torch.is_inference_mode_enabled(), "the generator's seed would be read-only")
        require(world.log[-1] == "clear cuBLAS", "an older cuBLAS workspace would be recorded")
        require(pool not in world.pools or world.pools[pool], "this pool died with its last graph")
        self.pool, self.age = pool, next(world.numbers)
        world.pools.setdefault(pool, weakref.WeakSet()).add(self)
        world.capturing = stream.graph = self
        self.device, self.tape = world.current_device(), _Tape(self).__enter__()
        world.log.append(f"begin on {stream.name}")

    def capture_end(self):
        stream = self.world.current_stream()
        require(stream.graph is self, "capture must end on the same stream it began on")
        self.tape.__exit__(None, None, None)
        self.tape.undo()
        self.world.capturing = stream.graph = None
        self.world.log.append("end")
        require(not self.invalid, "operation failed due to a previous error during capture")
        require(self.tape.steps or not self.world.refuses_empty, "the CUDA graph is empty")
        self.ready = True

    def replay(self):
        require(self.ready, "called replay without a preceding successful capture")
        require(self.world.current_stream().graph is None, "replayed during a capture")
        require(self.world.current_device() == self.device, "replayed on another device")
        self.world.log.append(f"replay on {self.world.current_stream().name}")
        self.tape.run()
        for other in list(self.world.pools[self.pool]):
            if other.age > self.age:
                other.tape.destroy()

    def reset(self):
        require(self.world.capturing is None, "freed a pool during a capture")
        self.world.pools[self.pool].discard(self)
        self.ready = False


class Cuda:
    """The part of ``torch.cuda`` that the driver may use. ``log`` has the calls in order."""

    def __init__(self):
        self.log, self.pools, self.capturing = [], {}, None
        self.numbers = itertools.count(1)
        self.synchronising, self.refuses_empty = set(SYNCHRONISING), False
        self.default, self._local = Stream(self, "default"), threading.local()

    def Stream(self, device=None):
        return Stream(self, "side")

    def CUDAGraph(self):
        return Graph(self)

    def graph_pool_handle(self):
        return 0, next(self.numbers)

    def current_device(self):
        return getattr(self._local, "device", None)

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.default)

    def is_current_stream_capturing(self):
        return self.current_stream().graph is not None

    def memory_reserved(self, device=None):
        return 0

    def stream(self, stream):
        return self._set("stream", stream, self.current_stream())

    def device(self, device):
        index = device.index if isinstance(device, torch.device) else device
        return self._set("device", index, self.current_device())

    @contextlib.contextmanager
    def _set(self, name, value, before):
        setattr(self._local, name, value)
        try:
            yield
        finally:
            setattr(self._local, name, before)


class _Module(types.SimpleNamespace):
    def __getattr__(self, name):
        return getattr(self.real, name)


@contextlib.contextmanager
def installed(monkeypatch, version="2.13.0"):
    """Make the CUDA driver run on a stand-in, and the runner use it for CPU tensors."""
    world = Cuda()
    number = type(torch.__version__)(version)
    monkeypatch.setattr(cuda, "torch", _Module(real=torch, cuda=world, __version__=number))
    replaced = {
        "clear_cublas_workspaces": lambda: world.log.append("clear cuBLAS"),
        "current_raw_stream": lambda index: world.current_stream().cuda_stream,
    }
    monkeypatch.setattr(cuda, "private", _Module(real=private, **replaced))
    monkeypatch.setattr(tenant, "_cpu", cuda.CudaDriver)
    cuda._side_stream.cache_clear()
    try:
        yield world
    finally:
        # Models that the test has dropped must release their graphs while the stand-in is there.
        gc.collect()
        cuda._side_stream.cache_clear()
