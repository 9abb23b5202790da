"""torch's private names, resolved on first use so that importing torchquilt stays quick.

A module here lists its names as imports under ``TYPE_CHECKING``, so that they have torch's own
types, and these lines are read when a name is first used. A table of ``"module:attribute"`` holds
those for which torch has no usable type. Write ``core.OpOverload`` at the place of use;
``from core import OpOverload`` would resolve it at import.
"""

import ast
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

from torchquilt.errors import QuiltError, QuiltWarning

TESTED_TORCH = ("2.11", "2.13", "2.14")


@cache
def warn_if_untested() -> None:
    """Say, once in a process, that this torch is not one that the tests have run on."""
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_TORCH:
        warnings.warn(
            f"torchquilt is tested with torch {', '.join(TESTED_TORCH)}, not {torch.__version__}. "
            "Check your model once with CUDAGraphRunner(check=True).",
            QuiltWarning,
            stacklevel=4,
        )


def lazy_names(
    namespace: dict[str, Any], untyped: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """Make a module's ``__getattr__``, for its imports under ``TYPE_CHECKING`` and ``untyped``."""

    @cache
    def table() -> dict[str, str]:
        return {**_typed_names(namespace), **(untyped or {})}

    def find(name: str) -> Any:
        if name == "NAMES":
            return tuple(table())
        if name.startswith("__") or name not in table():
            raise AttributeError(name)
        try:
            namespace[name] = resolve_name(table()[name])
        except (ImportError, AttributeError) as error:
            raise QuiltError(
                f"torchquilt needs the private name {table()[name].replace(':', '.')}, which has "
                f"moved in torch {torch.__version__}. Upgrade torchquilt, or install one of the "
                f"torch releases that it is tested with: {', '.join(TESTED_TORCH)}."
            ) from error
        return namespace[name]

    return find


def _typed_names(namespace: dict[str, Any]) -> dict[str, str]:
    source = namespace["__loader__"].get_source(namespace["__name__"]) if namespace else ""
    blocks = (node.body for node in ast.parse(source).body if isinstance(node, ast.If))
    return {
        alias.asname or alias.name: f"{line.module}.{alias.name}"
        for block in blocks
        for line in block
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }
