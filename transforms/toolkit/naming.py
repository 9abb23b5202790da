"""Names that find ops, classes and functions again, and the code that builds a value."""

import functools
import inspect
import operator
import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from torchquilt._compat import core, passes
from torchquilt._compat.fields import function_of, overload_of

#: Where users find what torch defines in private modules, in the order that they would look.
_HOMES = {
    "torch:": torch,
    "torch.nn.functional:": torch.nn.functional,
    "torch.nn:": torch.nn,
    "torch:Tensor.": torch.Tensor,
    "torch.linalg:": torch.linalg,
    "torch.special:": torch.special,
    "torch.fft:": torch.fft,
    "operator:": operator,
}


def name_of(value: Any) -> str | None:
    """``"module:attribute"``, if ``named`` gives ``value`` back for it in another process."""
    if isinstance(value, core.OpOverload | core.OpOverloadPacket):
        return f"torch:ops.{value}"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value).replace(".", ":")
    if isinstance(value, passes.CustomOpDef):
        # By its Python name if it has one: importing that is what registers the op.
        return _own_name(value, function_of(value)) or name_of(overload_of(value))
    bare = getattr(value, "__name__", "")
    for prefix, home in _HOMES.items():
        for attribute in (bare, bare.partition("_")[2]):
            if attribute and inspect.getattr_static(home, attribute, None) is value:
                return prefix + attribute
    return _own_name(value, value)


def _own_name(value: Any, defined: Any) -> str | None:
    module, path = getattr(defined, "__module__", ""), getattr(defined, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    # A decorator may have taken the function's name.
    for suffix, candidate in (("", found), (".__wrapped__", getattr(found, "__wrapped__", None))):
        if candidate is value and value is not None:
            return f"{module}:{path}{suffix}"
    return None


def named(name: str) -> Any:
    """What ``name_of`` named. Raises ``ImportError`` or ``AttributeError`` if it is gone."""
    return resolve_name(name)


def code_of(value: Any) -> str:
    """``value`` as a user would write it."""
    if hasattr(type(value), "as_code"):
        return str(value.as_code())
    if type(value) is list:
        return f"[{', '.join(map(code_of, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(code_of, value))}{',' * (len(value) == 1)})"
    if type(value) is dict:
        return f"{{{', '.join(f'{code_of(k)}: {code_of(v)}' for k, v in value.items())}}}"
    if isinstance(value, functools.partial):
        return call_code("partial", (value.func, *value.args), value.keywords)
    if callable(value) and not isinstance(value, torch.nn.Module):
        name = name_of(value) or ""
        if name.startswith(("torch:", "torch.", "operator:")):
            return name.replace(":", ".")
        return name.partition(":")[2] or getattr(value, "__name__", None) or repr(value)
    return repr(value)


def call_code(function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """The code of one call."""
    given = [*map(code_of, args), *(f"{key}={code_of(value)}" for key, value in kwargs.items())]
    return f"{function}({', '.join(given)})"
