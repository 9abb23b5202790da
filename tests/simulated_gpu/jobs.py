"""A job computes on the CPU what some kernels would have, in place, at their addresses."""

import contextlib
import ctypes
import itertools
import traceback

import torch

from tests.simulated_gpu import library

_captured = {}
_numbers = itertools.count()


@contextlib.contextmanager
def unobserved():
    """Keep the simulator's own ops from autograd, autocast and the caller's modes."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._InferenceMode(True),
        torch._C._DisableAutocast(),
    ):
        yield


def on_host(value):
    """A CPU tensor on the same memory. Like a kernel's pointer, it keeps no device memory alive."""
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    if value.is_cuda:
        # data_ptr() would count as a write to copy-on-write memory. That is the host code's to do.
        storage = torch._C._construct_storage_from_data_pointer(
            torch._C._data_address(value), torch.device("cpu"), storage.nbytes()
        )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def enqueue(job, stream):
    """Run ``job`` now, or at each launch of the graph that the raw ``stream`` is capturing."""
    status = ctypes.c_int()
    library.load().cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    if not status.value:
        job()
        return
    _captured[number := next(_numbers)] = job
    library.load().simulator_enqueue_job(ctypes.c_void_p(stream), _run_captured, number)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int)
@torch.compiler.disable
def _run_captured(number):
    try:
        with unobserved():
            _captured[number]()
    except BaseException:  # It cannot pass through C. The launch fails in its place.
        traceback.print_exc()
        return False
    return True
