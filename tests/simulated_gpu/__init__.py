"""A simulated GPU, on which torch's real CUDA build runs. CONTRIBUTING.md says what it can show.

``scripts/simulate-gpu.sh`` starts Python on it. Elsewhere, only ``is_active`` may be called.

| file | job |
| --- | --- |
| ``cuda/`` | the C library that stands in for NVIDIA's |
| ``build.py`` | builds it, in an environment that has torch's CUDA build |
| ``library.py`` | calls it from Python |
| ``values.py`` | turns real values on and off |
| ``jobs.py`` | queues work for the CPU on the device's addresses |
| ``operators.py``, ``cpu_kernels.py``, ``random_state.py`` | the values of ATen ops |
| ``triton_kernels.py`` | the values of Triton kernels |
"""

import contextlib
import gc
import os

from tests.simulated_gpu import library


def is_active():
    """Whether this process has the simulated GPU."""
    return "SIMULATED_GPU" in os.environ


def counts():
    """The work of this process so far, by the names in ``library.COUNTERS``."""
    return library.counts()


@contextlib.contextmanager
def memory_limit(bytes):
    """Give the device this much memory, of which tensors that are alive take their share."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    before = library.swap_memory(bytes)
    try:
        yield
    finally:
        library.swap_memory(before)


@contextlib.contextmanager
def without_values():
    """Only count kernels, and copies of more than 64 KiB. What the host reads back is zero.

    Memory that is never written costs nothing, so models of real size fit. No Python of the
    simulator's runs, so the host's time is torch's and ours.
    """
    from tests.simulated_gpu import values

    before = values.turn(False)
    try:
        yield
    finally:
        values.turn(before)
