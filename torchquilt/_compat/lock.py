"""The one lock under which torch's process-wide state is changed."""

import functools
import os
import threading
from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(globals(), {"dynamos_lock": "torch._dynamo.convert_frame:compile_lock"})

#: How long a fork waits for another thread's compile, in seconds.
FORK_PATIENCE = 60.0
_forking = threading.local()


def __getattr__(name: str) -> Any:
    return _find(name)


@functools.cache
def compile_lock() -> Any:
    """Hold this, as ``with compile_lock():``, to trace, to compile or to patch torch.

    It is Dynamo's own re-entrant lock, so it keeps ``torch.compile`` out too.
    """
    return _find("dynamos_lock")


def is_compiling_here() -> bool:
    """Whether this thread holds the compile lock."""
    return bool(compile_lock()._is_owned())


def _before_fork() -> None:
    """A child that is forked during another thread's compile would keep torch patched for good."""
    in_use = compile_lock.cache_info().currsize
    _forking.held = bool(in_use) and compile_lock().acquire(timeout=FORK_PATIENCE)


def _in_parent() -> None:
    if _forking.held:
        compile_lock().release()


def _in_child() -> None:
    if _forking.held:
        compile_lock().release()
    elif compile_lock.cache_info().currsize:
        compile_lock()._at_fork_reinit()  # its owner does not exist here


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
