"""Notice every write to a weight, those through ``.data`` too, which move no version counter.

A weight's memory is marked copy-on-write, with no second owner. Whatever asks torch for a pointer
to write through then takes the mark off, and leaves the memory where it is.
"""

import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchquilt._compat import dynamo, passes
from torchquilt._compat.fields import identity_of, version_of
from torchquilt.transforms.toolkit.derived.absent import is_left_out

#: Several compiled models may follow one weight, so the records are the process's.
LOCK = threading.RLock()


@dataclass
class _Memory:
    #: Another number whenever the memory may have been written to.
    generation: int = 0
    #: What it held, if it cannot be marked.
    copy: Tensor | None = None
    #: The same bytes, by way of a storage that has no mark.
    twin: torch.UntypedStorage | None = None


_memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
_latest = 0


def latest() -> int:
    """While this stays, a weight that is marked has not been written to and marked again."""
    return _latest


def is_marked(weight: Tensor) -> bool:
    """False after a write, and always for memory that torch does not own."""
    return is_left_out(weight) or bool(passes.is_copy_on_write(weight))


def version(weight: Tensor) -> int:
    """Autograd's count of writes. It alone tells of one through a pointer that was kept."""
    return 0 if weight.is_inference() else version_of(weight)


def generation(weight: Tensor) -> int:
    """A number that stays the same only while the memory of ``weight`` does. Hold ``LOCK``."""
    global _latest
    if is_left_out(weight):
        return 0
    memory = _memories.get(weight.untyped_storage())
    if memory is not None and (is_marked(weight) or _is_as_copied(weight, memory)):
        return memory.generation
    if not mark(weight) and _take_from_file(weight):
        mark(weight)
    memory = _memories.setdefault(weight.untyped_storage(), _Memory())
    memory.generation = _latest = _latest + 1
    memory.copy = None if is_marked(weight) else _bytes(weight).clone()
    return memory.generation


def mark(weight: Tensor) -> bool:
    """Put the mark on, without counting a write. False if the memory cannot take it."""
    try:
        passes.lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return True


def unmarked(weight: Tensor) -> Tensor:
    """``weight`` for a kernel that only reads it, but would take the mark off. It owns nothing."""
    storage, address = weight.untyped_storage(), dynamo.data_address(weight)
    memory = _memories[storage]
    twin = memory.twin
    if twin is None or (twin.data_ptr(), twin.nbytes()) != (address, storage.nbytes()):
        twin = memory.twin = passes.storage_at(address, weight.device, storage.nbytes())
    return _on(twin, weight)


def _on(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def _bytes(weight: Tensor) -> Tensor:
    return weight.new_empty(0, dtype=torch.uint8).set_(weight.untyped_storage())


def _is_as_copied(weight: Tensor, memory: _Memory) -> bool:
    return memory.copy is not None and torch.equal(memory.copy, _bytes(weight))


def _take_from_file(weight: Tensor) -> bool:
    """Read a weight that is mapped from a checkpoint into torch's memory, if none could tell."""
    storage = weight.untyped_storage()
    is_alone = passes.storage_users(identity_of(storage)) <= 2  # the weight, and ``storage``
    if not is_alone or not _is_private_file(dynamo.data_address(weight)):
        return False
    with torch.inference_mode(weight.is_inference()):
        weight.data = _on(storage.clone(), weight)
    return True


def _is_private_file(address: int) -> bool:
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        start, _, rest = line.partition(b"-")
        end, access, _, _, inode = rest.split(maxsplit=5)[:5]
        if int(start, 16) <= address < int(end, 16):
            return access.endswith(b"p") and inode != b"0"
    return False
