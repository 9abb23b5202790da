"""Where a node came from: the user's source line and the modules around it."""

import fnmatch
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.fx import Node

from torchquilt.regions.canonical import dotted_name

_FRAME = re.compile(r'File "(.+?)", line (\d+), in \S+(?:\n +(?!File ")(\S.*))?')
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (os.path.join(_PACKAGE, "front", ""), os.path.join(_PACKAGE, "compiled.py"), "<quilt")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
#: A module's class, the name of that class, or a path.
ModuleChoice = type | str


class SourceLine(NamedTuple):
    """One line of the user's code. Prints as ``model.py:41``."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class ModuleCall(NamedTuple):
    """One call of a module: its path as in ``named_modules()``, its class, and which call."""

    path: str
    type: type | str
    call: int = 0

    @property
    def type_name(self) -> str:
        """The class's bare name. A loaded graph knows its classes by dotted name alone."""
        return self.type.rpartition(".")[2] if isinstance(self.type, str) else self.type.__name__

    def is_one_of(self, modules: Iterable[ModuleChoice]) -> bool:
        """Whether a class, a class's name or a path such as ``"layers.*.mlp"`` fits this call."""
        return any(map(self._is, modules))

    def _is(self, module: ModuleChoice) -> bool:
        if isinstance(module, type):
            if isinstance(self.type, str):
                return self.type == dotted_name(module)
            return issubclass(self.type, module)
        # A star stays within one level, and a path may leave out its first levels.
        wanted, path = module.split("."), self.path.split(".")
        tail = path[-len(wanted) :]
        if module.partition(".")[0].isdigit():
            tail = path  # or "0" would be the first of every list
        return module == self.type_name or (
            len(tail) == len(wanted) and all(map(fnmatch.fnmatchcase, tail, wanted))
        )


def users_line(frames: Iterable[SourceLine]) -> SourceLine | None:
    """The innermost frame that is neither torch's nor ours; failing that, torch's innermost."""
    frames = [frame for frame in frames if not frame.file.startswith(_OURS)]
    users = [frame for frame in frames if not frame.file.startswith(_TORCH)]
    return (users or frames)[-1] if frames else None


@lru_cache(maxsize=4096)
def _parse(trace: str) -> SourceLine | None:
    return users_line(
        SourceLine(file, int(line), code) for file, line, code in _FRAME.findall(trace)
    )


def source_of(node: Node) -> SourceLine | None:
    """The line of the user's code that made ``node``, if the tracer recorded one."""
    return _parse(node.meta.get("stack_trace") or "")


def modules_of(node: Node) -> tuple[ModuleCall, ...]:
    """The module calls around ``node``, outermost first. A gradient has its forward's."""
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack") or {}
    return tuple(
        ModuleCall(path, kind, int(key.partition("@")[2] or 0))
        for key, (path, kind) in stack.items()
    )
