"""Old names that released docs, saved files and pickles use, and where each leads today.

Nothing is imported until an old name is asked for.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

#: ``"old.module": "new.module"``, or ``"old.module:name": "new.module:name"`` for a name that did
#: not go with its module or was renamed. The old module may still exist. All are in ``torchquilt``.
MOVED = {
    "artifact.ahead": "ahead",
    "artifact.carrying": "artifact.copying",
    "artifact.carrying:rebuild_compiled": "compiled:rebuild_compiled",
    "artifact.loading:load": "loading:load",
    "front.backend:backend": "torch_compile:backend",
    "front.backend:default_backend": "torch_compile:default_backend",
    "front.compiled": "compiled",
    "front.entry": "front.dispatch",
    "transforms.entries": "transforms.toolkit.pass_list",
    "transforms.function_pass": "transforms.toolkit.function_pass",
    "transforms.inline": "transforms.toolkit.inline",
    "transforms.kernel": "transforms.toolkit.kernel",
    "transforms.matching": "transforms.toolkit.matching",
    "transforms.pickling": "transforms.toolkit.pickling",
    "transforms.pipeline": "transforms.toolkit.pipeline",
    "transforms.transform": "transforms.toolkit.transform",
    # A pass that was pickled by value names the home of each public function that it calls.
    "transforms.callables": "transforms.toolkit.callables",
    "transforms.find": "transforms.toolkit.find",
    "transforms.propagate": "transforms.toolkit.propagate",
    "transforms.regroup": "transforms.toolkit.regroup",
}

_OLD_MODULES = {f"torchquilt.{old.partition(':')[0]}" for old in MOVED}


def _look_up(module: str, name: str) -> object:
    old = module.removeprefix("torchquilt.")
    new = MOVED.get(f"{old}:{name}") or MOVED.get(old)
    if new is None or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, renamed = new.partition(":")
    return getattr(import_module(f"torchquilt.{home}"), renamed or name)


class _OldModule:
    """Loads the module that has an old name today, or an empty one, and adds what has moved."""

    def __init__(self, today: ModuleSpec | None) -> None:
        self._loader = today.loader if today else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None:
            self._loader.exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)  # such as get_source, for tracebacks


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        today = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        spec = today or ModuleSpec(name, None)
        spec.loader = _OldModule(today)  # type: ignore[assignment]
        return spec


def install() -> None:
    """Make the old names importable."""
    sys.meta_path.insert(0, _Finder())
