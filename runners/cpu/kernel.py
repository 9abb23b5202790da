"""What a compiler uses so that the CPU driver can record its launches.

A callable with a true ``transparent`` attribute promises that its Python only allocates with
``empty_strided``, makes views, calls torch operators and calls ``Kernel``s. The driver runs that
Python once and keeps the launches. Any other callable is one step, called again on each replay.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from torchquilt._compat import cpu

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)


class Listener(Protocol):
    """Hears of the work that does not pass through torch's dispatcher."""

    def allocated(self, tensor: torch.Tensor) -> None:
        """``tensor`` has new memory."""

    def launching(self, kernel: "Kernel", args: Sequence[Any]) -> bool:
        """``kernel`` is about to run. Returns whether it has to."""


#: The recorder that this thread runs under, if any.
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


class Kernel:
    """A native function ``const char* entry(const int64_t* words)``.

    It takes a word per argument: an address, an integer, or for a ``float`` or ``double`` the bits
    of a double. It returns NULL, or an error message that stays valid until its thread's next call.

    Args:
        address: where the entry is.
        argtypes: the C type of each argument. A pointer that is not ``const`` may be written.
            A pointer is passed as a tensor, or as None for NULL.
        keepalive: whatever keeps the code loaded.
    """

    def __init__(self, address: int, argtypes: Sequence[str], keepalive: object = None) -> None:
        self.address = address
        self.keepalive = keepalive
        self.pointers = tuple(i for i, name in enumerate(argtypes) if "*" in name)
        self.writes = tuple("*" in name and "const" not in name.split() for name in argtypes)
        real = (name.split()[-1] in ("float", "double") for name in argtypes)
        self.pack = struct.Struct("".join("d" if is_real else "q" for is_real in real)).pack
        self.entry = _ENTRY(address)

    def __call__(self, *args: Any) -> None:
        if (recorder := listener.get()) is not None and not recorder.launching(self, args):
            return
        words = list(args)
        for i in self.pointers:
            words[i] = 0 if args[i] is None else args[i].data_ptr()
        launch(self.entry, self.pack(*words))


def launch(entry: Callable[[bytes], bytes | None], words: bytes) -> None:
    """Call an entry, and raise what it reports: an error in the data, such as a bad index."""
    # Asking applies torch's thread count to OpenMP, if this thread has run no operator yet.
    torch.get_num_threads()
    if (message := entry(words)) is not None:
        raise RuntimeError(message.decode(errors="replace"))


def empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor, which a recording places in its arena."""
    tensor: torch.Tensor = cpu.empty_strided(size, stride, dtype)
    if (recorder := listener.get()) is not None:
        recorder.allocated(tensor)
    return tensor


def reinterpret_tensor(
    tensor: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """Another view of ``tensor``'s memory, starting ``offset`` elements after it."""
    view: torch.Tensor = cpu.reinterpret_tensor(tensor, size, stride, offset)
    return view
