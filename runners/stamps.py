"""Skip a check of many objects while they are exactly as they were when it last passed.

A stamp is their state as bytes, read by native code in one call. It never refuses anything: where
it differs, or there is none, the check itself decides.
"""

import ctypes
import logging
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from torchquilt._compat.fields import identity_of
from torchquilt._native.library import Native

log = logging.getLogger(__name__)
Subject = TypeVar("Subject")


class Objects(NamedTuple):
    """Python objects, by what is stamped of them."""

    #: Their classes.
    typed: tuple[Any, ...]
    #: The contents of their ``__dict__``.
    owners: tuple[Any, ...]
    #: Their contents.
    dicts: tuple[dict[Any, Any], ...]
    #: Their lengths.
    sized: tuple[dict[Any, Any], ...]


class Stamp(Generic[Subject]):
    """The state in which a check last passed.

    A caller in a hurry may test ``stamp.read(subject) == stamp.passed`` before calling ``passes``.
    """

    def __init__(self, read: Callable[[Subject], bytes | None] | None) -> None:
        self.read = read or (lambda _: None)
        self.passed = b"never"

    def passes(self, check: Callable[[Subject], bool], subject: Subject) -> bool:
        """``check(subject)``. The check may depend on nothing but what is stamped."""
        state = self.read(subject)
        if state == self.passed:
            return True
        if not check(subject):
            return False
        # Another thread, or the check itself, may have changed it meanwhile.
        if state is not None and state == self.read(subject):
            self.passed = state
        return True


def of_tensors() -> Stamp[Sequence[torch.Tensor]]:
    """A stamp of class, address, layout, dtype, device, dispatch keys and ``requires_grad``."""
    code = library.load()
    return Stamp(code.tq_tensors if code else None)


def of_objects() -> Stamp[Objects]:
    """A stamp of ``Objects``."""
    code = library.load()
    return Stamp(code.tq_objects if code else None)


def _open(path: Path) -> ctypes.PyDLL:
    code = ctypes.PyDLL(str(path))
    for function in code.tq_tensors, code.tq_objects:
        function.argtypes, function.restype = [ctypes.py_object], ctypes.py_object
    code.tq_release_storage.argtypes = [ctypes.py_object, ctypes.c_char_p]
    code.tq_start.argtypes, code.tq_start.restype = [ctypes.py_object] * 2, ctypes.c_void_p
    probe = torch.Tensor()
    if code.tq_start(torch.Tensor, probe) != identity_of(probe):
        raise OSError("this torch lays its tensors out in another way")
    return code


def _identity() -> tuple[Any, ...]:
    return torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")


def _attempts() -> list[list[str]]:
    home = Path(torch.__file__).parent
    headers = [f"-I{home / 'include'}", f"-I{sysconfig.get_path('include')}"]
    linked = [f"-L{home / 'lib'}", "-lc10", "-lstdc++"]
    return [["-O2", "-std=c++20", "-DNDEBUG", "-w", *headers, "{}", *linked]]


def _note(compiler: str, message: str) -> None:
    log.info("%s could not build stamps.cpp, so calls are checked in Python. %s", compiler, message)


library = Native(Path(__file__).with_name("stamps.cpp"), _identity, _attempts, _open, _note)
