"""Composable graph transforms for PyTorch: cut, compile once, capture and replay.

Start with ``compile``. The names in ``api.py`` are loaded when the first of them is used, so that
a library which imports torchquilt and may never call it pays nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from torchquilt import _moved
from torchquilt.version import __version__ as __version__

_moved.install()

if TYPE_CHECKING:
    from torchquilt import testing as testing
    from torchquilt.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("torchquilt.testing")
        # The import system asks for a submodule here before it looks for the file.
        if name == "__all__" or not (name.startswith("_") or _is_submodule(name)):
            api = import_module("torchquilt.api")
            globals().update({each: getattr(api, each) for each in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'torchquilt' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "testing"]

    def _is_submodule(name: str) -> bool:
        from importlib.util import find_spec

        return name.isidentifier() and find_spec(f"torchquilt.{name}") is not None
