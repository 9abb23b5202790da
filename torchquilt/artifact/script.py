"""The ``__main__`` of the process that saved, which the process that loads may not have."""

import importlib
import sys
import types
import uuid
from typing import Any

MAIN = "__main__"
_STAND_IN = "__saved_main_"


def stand_in() -> types.ModuleType:
    """An empty module for the saved script's definitions."""
    return types.ModuleType(f"{_STAND_IN}{uuid.uuid4().hex[:8]}")


def is_stand_in(script: types.ModuleType) -> bool:
    """Whether ``script`` was filled from a file."""
    return script.__name__.startswith(_STAND_IN)


def is_script(name: str | None) -> bool:
    """Whether ``name`` is that of a script's module, in this process or another."""
    return name in (MAIN, "__mp_main__") or str(name).startswith(_STAND_IN)


def module_named(name: str, script: types.ModuleType) -> types.ModuleType:
    """Import ``name``, with ``script`` in place of ``__main__``."""
    return script if is_script(name) else importlib.import_module(name)


def module_of(scope: dict[Any, Any]) -> str | None:
    """The name of the module whose globals are ``scope``."""
    name = scope.get("__name__")
    if not isinstance(name, str) or "__builtins__" not in scope:
        return None
    if is_script(name):
        return MAIN
    return name if getattr(sys.modules.get(name), "__dict__", None) is scope else None


def path_in(script: types.ModuleType, definition: Any) -> str | None:
    """The dotted path that leads from ``script`` to a class or function, if one does."""
    found: Any = script
    path: str = definition.__qualname__
    for part in path.split("."):
        found = getattr(found, part, None)
    if getattr(found, "__wrapped__", None) is definition:
        return f"{path}.__wrapped__"
    return path if found is definition else None
