"""Peak memory: of this process and its compilers on Linux, or of torch's allocator on a GPU."""

import contextlib
import ctypes
import gc
import os
import threading
from pathlib import Path

import torch

_SAMPLE_SECONDS = 0.05


class Peak:
    """Follows the memory in use within ``with``. ``megabytes`` is None if it cannot be read."""

    def __init__(self, device: str = "cpu") -> None:
        self.megabytes: float | None = None
        #: The megabytes that the GPU's allocator held at the start.
        self.reserved_before = 0.0
        self._on_gpu = device != "cpu"
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._kilobytes = 0

    def __enter__(self) -> "Peak":
        gc.collect()
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            self.reserved_before = torch.cuda.memory_reserved() / 2**20
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        if self._on_gpu:
            self.megabytes = torch.cuda.max_memory_reserved() / 2**20
        else:
            self.megabytes = max(self._kilobytes, _status(os.getpid(), "VmHWM")) / 1024 or None

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            # A child that has not yet started its program shows its parent's size.
            sizes = {_status(pid, "VmRSS") for pid in _family(os.getpid())}
            self._kilobytes = max(self._kilobytes, sum(sizes))


def _family(pid: int) -> list[int]:
    found = [pid]
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            found += (each for child in listing.read_text().split() for each in _family(int(child)))
    return found


def _status(pid: int, field: str) -> int:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1])
    return 0
