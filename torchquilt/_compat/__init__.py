"""torch's private names, resolved on first use so that importing torchquilt stays quick.

Each module here is a table from our name to ``"module:attribute"``. Write ``core.OpOverload``
at the place of use; ``from core import OpOverload`` would resolve it at import.
"""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from torchquilt.errors import QuiltError

TESTED_TORCH = ("2.11", "2.13", "2.14")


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
