"""torch's private names, resolved on first use so that importing torchquilt stays quick.

Each module here is a table from our name to ``"module:attribute"``. Write ``core.OpOverload``
at the place of use; ``from core import OpOverload`` would resolve it at import.
"""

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
    namespace: dict[str, Any], table: Mapping[str, str | tuple[str, ...]]
) -> Callable[[str], Any]:
    """Make a module's ``__getattr__``. A tuple lists the places where a name has lived."""

    def find(name: str) -> Any:
        if name not in table:
            raise AttributeError(name)
        entry = table[name]
        places = (entry,) if isinstance(entry, str) else entry
        for place in places:
            try:
                namespace[name] = resolve_name(place)
            except (ImportError, AttributeError):
                continue
            return namespace[name]
        raise QuiltError(
            f"torchquilt needs the private name {places[0].replace(':', '.')}, which has moved in "
            f"torch {torch.__version__}. Upgrade torchquilt, or install one of the torch "
            f"releases that it is tested with: {', '.join(TESTED_TORCH)}."
        )

    namespace["NAMES"] = tuple(table)
    return find
