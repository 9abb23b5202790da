"""Choose between kernels by timing them on this processor, once for each kind of work."""

import contextlib
import hashlib
import logging
import math
import platform
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from torchquilt._compat import core, cpu
from torchquilt._native.cache import cache_folder, store
from torchquilt.runners.cpu.kernel import listener
from torchquilt.runners.cpu.library import library

#: The name of torch's own kernel among the rivals.
TORCH = "torch"
#: Each rival's way to do the same piece of work.
Trials = Mapping[str, Callable[[], object]]

#: A rival must be this many times faster than those before it, so that noise seldom decides.
_MARGIN = 1.1
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 12
_chosen: dict[Hashable, str] = {}

log = logging.getLogger(__name__)


def fastest(kind: Hashable, rivals: Sequence[str], trials: Callable[[], Trials]) -> str:
    """The best of ``rivals`` for a ``kind`` of work. In one process the answer never changes.

    ``rivals`` are in order of preference. The ``repr`` of ``kind`` names it in the disk cache.
    """
    if len(rivals) == 1:
        return rivals[0]
    key = (kind, *rivals)
    # Two threads may both measure, and both get the first answer.
    return _chosen.get(key) or _chosen.setdefault(key, _choose(key, rivals, trials))


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Run work of our own on the CPU, unseen by a recorder and by the caller's modes."""
    token = listener.set(None)
    try:
        with core.disable_current_modes(), cpu.DisableTorchFunction(), cpu.DisableAutocast():
            yield
    finally:
        listener.reset(token)


def _choose(key: Hashable, rivals: Sequence[str], trials: Callable[[], Trials]) -> str:
    if torch.are_deterministic_algorithms_enabled():
        return rivals[0]
    setting = repr((key, torch.get_num_threads(), _machine()))
    path = cache_folder() / "cpu" / "choices" / hashlib.sha256(setting.encode()).hexdigest()[:20]
    with contextlib.suppress(OSError):
        if (kept := path.read_text(errors="replace")) in rivals:
            return kept
    with aside():
        seconds, steady = _race(trials())
    best = min(seconds.values())
    winner = next(name for name in rivals if seconds[name] <= _MARGIN * best)
    log.debug("chose %s for %s, by these seconds: %s", winner, key, seconds)
    if steady:  # what a busy machine decided is not kept
        store(path, winner.encode())
    return winner


def _race(trials: Trials) -> tuple[dict[str, float], bool]:
    """Each rival's best time, and whether all that came near the best repeated theirs."""
    times = {name: [math.inf] for name in trials}
    running, steady = list(trials), False
    for done in range(1, _MOST_ROUNDS + 1):
        for name in running:
            start = time.perf_counter()
            trials[name]()
            times[name] = sorted([*times[name], time.perf_counter() - start])
        best = min(each[0] for each in times.values())
        if done > 2:
            running = [name for name in running if times[name][0] <= 3 * best]
        steady = all(times[name][1] <= _MARGIN * times[name][0] for name in running)
        if steady and done >= _FEWEST_ROUNDS:
            break
    return {name: each[0] for name, each in times.items()}, steady


@cache
def _machine() -> object:
    """What the times depend on. Several machines may share one cache."""
    model: object = platform.machine()
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        model = re.findall(r"(?m)^(?:vendor_id|cpu family|model|CPU part|flags|Features).*", first)
    return model, torch.__version__, (library.export() or [None])[0]
