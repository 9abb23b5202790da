"""Draw random numbers from the state that a kernel would be given, captured or not.

The numbers are the CPU generator's, so they are not a GPU's. They do follow the CUDA generator's
seed and offset, so that a replay draws what the same ops would draw one by one.
"""

import contextlib
import ctypes
import threading

import torch

from tests.simulated_gpu import library

_lock = threading.RLock()


class PhiloxState(ctypes.Structure):
    """torch's ``PhiloxCudaState``. In a capture, the seed and the offset are addresses."""

    _fields_ = (
        ("seed", ctypes.c_int64),
        ("offset", ctypes.c_int64),
        ("offset_in_graph", ctypes.c_int64),
        ("captured", ctypes.c_bool),
    )

    def read(self):
        """The seed and the offset, at the time that the kernel runs."""
        if not self.captured:
            return self.seed, self.offset
        seed, offset = (ctypes.c_int64.from_address(a).value for a in (self.seed, self.offset))
        return seed, offset + self.offset_in_graph


_philox_state = library.torch_function(
    "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm", PhiloxState, ctypes.c_void_p, ctypes.c_uint64
)


def state_of(generator):
    """Where ``generator``, or the default one, stands. Ask only after an op has drawn from it."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    return _philox_state(generator._cdata, 0)


@contextlib.contextmanager
def drawing_from(seed, offset):
    with _lock, torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(hash((seed, offset)) % 2**32)
        yield
