"""The seam between the runner's policy and a device."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchquilt.errors import QuiltError

#: Held while recording. CUDA allows one capture at a time in a process.
RECORDING = threading.RLock()
os.register_at_fork(after_in_child=RECORDING._at_fork_reinit)  # type: ignore[attr-defined]


class DeviceUnusable(QuiltError):
    """A failed recording has left the device in a state in which a fallback could be wrong."""


class Uncapturable(Exception):
    """This work cannot be captured. The message is the reason, the same on every call."""


class Recording(ABC):
    """A callable's work on fixed buffers.

    Addresses and scalars are frozen, Python does not run again, no version counter moves, and
    each replay overwrites ``outputs``.
    """

    #: What the callable returned: tensors that each replay fills, views of inputs, and scalars.
    outputs: Sequence[Any]
    #: The memory that the recording holds, its inputs aside.
    bytes: int = 0
    #: The part of that which lies outside its pool, where the pool knows its own size.
    own_bytes: int = 0
    #: The ops in it that wait for the device, and so run uncaptured between its graphs.
    waiting_ops: Sequence[Any] = ()

    @abstractmethod
    def replay(self) -> None:
        """Do the recorded work again, on what the input buffers hold now."""

    def parts(self) -> Sequence[tuple[str, Callable[[], object]]]:
        """A replay as one call per region, by the region's name. Empty if it cannot be split."""
        return ()

    @abstractmethod
    def release(self) -> None:
        """Free the recording. Outputs that someone still holds stay readable."""


class MovableRecording(Recording):
    """One that can be pointed at other memory for less than it costs to record it again."""

    @abstractmethod
    def move(self, places: Mapping[torch.UntypedStorage, torch.UntypedStorage]) -> None:
        """From now on, use each value in place of its key, which is an input's storage."""


class GraphDriver(ABC):
    """Records and replays on one kind of device. All the policy is the runner's."""

    #: Whether a thread must itself have run a callable before it may record it.
    warms_up_per_thread = False
    #: Whether ``warm_up`` may be given a function that holds its own inputs, and no ``args``.
    takes_closures = False

    def new_pool(self, device: torch.device) -> Any:
        """Memory that recordings can share for their intermediates, if they never run at once."""
        return None

    def spare_memory(self, device: torch.device, held: int, foreseen: int) -> float:
        """The default of ``max_bytes``, for a model whose captures hold ``held`` bytes now.

        The program may come to need ``foreseen`` bytes, even if it has not yet.
        """
        return float("inf")

    def free_memory(self, device: torch.device) -> float:
        """The bytes that can still be allocated outside the pools."""
        return float("inf")

    def release_cached_memory(self, device: torch.device) -> None:  # noqa: B027
        """Give the device back what its allocator holds and nothing uses."""

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the caller is recording a graph of its own, which our work must go into."""
        return False

    def follow(self, device: torch.device, earlier: Any) -> Any:
        """Make the caller's next work wait for the queue ``earlier``; return the caller's queue.

        ``earlier`` is None or a former result. A device that has no queues does nothing.
        """
        return None

    def warm_up(
        self, function: Callable[..., Sequence[Any]], args: Sequence[Any], device: torch.device
    ) -> Sequence[Any]:
        """Run ``function`` for real, before it is recorded for such arguments."""
        return function(*args)

    @abstractmethod
    def record(
        self,
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        device: torch.device,
        pool: Any,
    ) -> Recording:
        """Record ``function(*args)``. Changes no input and no random state; replay does that.

        After any exception but ``DeviceUnusable``, the runner calls ``function`` uncaptured.
        """
