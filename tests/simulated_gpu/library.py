"""The simulated CUDA library's own functions, which torch does not know of."""

import ctypes
import functools

COUNTERS = (
    "kernels",  # launched one by one
    "graph_launches",
    "graph_kernels",  # in the graphs that were launched
    "copies",  # calls of cudaMemcpy, in graphs too; a strided copy is a kernel
    "copied_bytes",
    "syncs",
    "captures",
    "mallocs",
    "violations",  # of the rules of capture
)


@functools.cache
def load():
    found = ctypes.PyDLL("libsimulator.so")
    found.simulator_enter_op.restype = found.simulator_leave_op.restype = ctypes.c_bool
    found.simulator_swap_memory.restype = ctypes.c_size_t
    return found


def torch_function(symbol, result, *arguments):
    """A C++ function of torch's CUDA library."""
    import torch

    found = ctypes.PyDLL(f"{torch.__path__[0]}/lib/libtorch_cuda.so")
    return ctypes.PYFUNCTYPE(result, *arguments)((symbol, found))


def _counters():
    return (ctypes.c_long * len(COUNTERS)).in_dll(load(), "simulator_counts")


def counts():
    return dict(zip(COUNTERS, _counters(), strict=True))


def count_violation():
    _counters()[COUNTERS.index("violations")] += 1


def has_values():
    """The library's flag, to read or to set."""
    return ctypes.c_bool.in_dll(load(), "simulator_has_values")


def swap_memory(size):
    """Set the size of the device's memory, and return what it was."""
    properties = torch_function(
        "_ZN2at4cuda19getDevicePropertiesEa", ctypes.c_void_p, ctypes.c_int8
    )
    return load().simulator_swap_memory(ctypes.c_size_t(size), ctypes.c_void_p(properties(0)))
