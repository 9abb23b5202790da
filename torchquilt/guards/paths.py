"""Paths: how to get from a call's locals, or from a module, to a value that was read."""

import gc
import importlib
import operator
import re
from ast import literal_eval
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

from torchquilt._compat import dynamo

#: An expression for the root, then a template per step: ``("L", "{0}['x']", "{0}.grad")``.
#: ``L`` is the frame's locals and ``G`` its globals.
Path = tuple[str, ...]

LOCALS = "L"
Locals = dict[str, Any]
#: The local that holds the model or function itself, in the outermost frame.
MODEL = "quilt_model"
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)|(?:getattr|object\.__getattribute__)\(\{0\}, '([^']*)'\)")
_ITEM = re.compile(r"\{0\}\[(-?\d+|'[^'{}\\]*')\]")


def local_path(name: str) -> Path:
    """The path of one of the frame's locals."""
    return LOCALS, f"{{0}}[{name!r}]"


def class_dict(cls: type) -> dict[str, Any]:
    """The dictionary behind ``cls.__dict__``, which is a fresh proxy on every access."""
    members: dict[str, Any] = gc.get_referents(cls.__dict__)[0]
    return members


@cache
def vocabulary() -> dict[str, Any]:
    """The names that paths and size conditions may use."""
    ours = {"module": importlib.import_module, "class_dict": class_dict}
    return {**dynamo.SYMPY_INTERP, **dynamo.closure_vars(), **ours}


@lru_cache(maxsize=8192)
def attribute_of(step: str) -> str | None:
    """The attribute that ``step`` reads, if that is all that it does."""
    found = _ATTRIBUTE.fullmatch(step)
    return found[1] or found[2] if found else None


@lru_cache(maxsize=8192)
def is_item(step: str) -> bool:
    """Whether ``step`` is a subscript by a plain number or string."""
    return _ITEM.fullmatch(step) is not None


@lru_cache(maxsize=8192)
def getter(step: str) -> Callable[[Any], Any]:
    """A function that takes ``step``."""
    if is_item(step):
        return operator.itemgetter(literal_eval(step[4:-1]))
    if step == "type({0})":
        return type
    if (name := attribute_of(step)) and step.startswith("{0}"):
        return operator.attrgetter(name)
    take: Callable[[Any], Any] = eval(f"lambda value: {step.format('value')}", vocabulary())
    return take


def expression(path: Path) -> str:
    """``path`` as Python source."""
    text = path[0]
    for step in path[1:]:
        text = step.format(text)
    return text


class Values(dict[Path, Any]):
    """The value at each path in one call, each found once."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        super().__init__()
        self._roots = roots

    def __missing__(self, path: Path) -> Any:
        if len(path) == 1:
            self[path] = eval(path[0], vocabulary(), self._roots)
        else:
            self[path] = getter(path[-1])(self[path[:-1]])
        return self[path]

    def forget_roots(self) -> None:
        """Let go of the call's locals. Only the paths found so far can be read afterwards."""
        self._roots = {}
