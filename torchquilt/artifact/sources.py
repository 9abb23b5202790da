"""The functions that were traced, and whether they are still the same."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchquilt.artifact.script import MAIN, is_stand_in, module_named
from torchquilt.front.dispatch import OUTERMOST
from torchquilt.front.tracer import Tracer
from torchquilt.regions.canonical import code_digest, digest

_MAX_WRAPPERS = 32


class TracedSource(NamedTuple):
    """One function that a trace went through."""

    module: str
    name: str
    file: str
    line: int
    #: A hash of what its code does. Comments and line numbers do not count.
    checksum: str
    #: A hash of what its name leads to, decorators included; None if no name leads to it.
    binding: str | None

    def __str__(self) -> str:
        return f"{self.module}.{self.name} ({self.file}:{self.line})"


class Provenance(NamedTuple):
    """What a model's file said of it. A loaded model's scope keeps one, under this class."""

    #: Stands for the ``__main__`` that the model came from.
    script: types.ModuleType
    sources: Sequence[TracedSource] = ()
    unstored_guards: Sequence[str] = ()
    #: The model's state, as far as the traces read it.
    state: Any = None


def provenance_of(tracer: Tracer) -> Provenance:
    """Where ``tracer``'s model came from: a file, or this process."""
    return tracer.backend.scope.state.get(Provenance) or Provenance(sys.modules[MAIN])


def traced_sources(tracer: Tracer) -> list[TracedSource]:
    """The functions that were traced, here or before the model was saved."""
    script, loaded, *_ = provenance_of(tracer)
    frames = (frame for versions in tracer.frames.values() for frame in versions)
    fresh = _described((code for frame in frames for code in frame.traced_code), script)
    return list(dict.fromkeys([*loaded, *fresh]))


def _described(codes: Iterable[types.CodeType], script: types.ModuleType) -> list[TracedSource]:
    loaded = ((name, getattr(module, "__dict__", {})) for name, module in list(sys.modules.items()))
    homes = {s.get("__file__"): name for name, s in loaded if s.get("__name__") == name}
    found = set()
    for code in {each for each in codes if each.co_varnames != OUTERMOST.co_varnames}:
        name, checksum = homes.get(code.co_filename, MAIN), code_digest(code)
        module = module_named(name, script)
        # Tracing patches some of torch's own functions, though never a layer's forward.
        settled = name.partition(".")[0] == "torch" and code.co_name != "forward"
        binding = None if settled else _binding(module, code.co_qualname, checksum)
        place = code.co_qualname, code.co_filename, code.co_firstlineno
        found.add(TracedSource(MAIN if module is script else name, *place, checksum, binding))
    return sorted(found, key=lambda source: source[:5])


def first_change(sources: Iterable[TracedSource], script: types.ModuleType) -> str | None:
    """Say which of ``sources`` is no longer what was traced. Imports their modules."""
    for source in sources:
        # Our own functions move between releases, and what an earlier one traced stays valid.
        is_ours = source.module.partition(".")[0] == "torchquilt"
        # What stands in for the saving script holds the file's own code, and only part of it.
        is_stored = source.module == MAIN and is_stand_in(script)
        if source.binding is not None and not is_ours and not is_stored:
            try:
                module = module_named(source.module, script)
            except ImportError as error:
                return f"the source of {source} cannot be imported ({error})"
            if _binding(module, source.name, source.checksum) != source.binding:
                return f"the source of {source} has changed since it was traced"
    return None


def _binding(module: Any, name: str, checksum: str) -> str | None:
    value = module
    for part in name.partition(".<locals>")[0].split("."):
        value = inspect.getattr_static(value, part, None)
    codes = [function.__code__ for function in _functions(value)]
    inside = (each for code in codes for each in _within(code) if each.co_qualname == name)
    if any(code_digest(code) == checksum for code in inside):
        return digest(checksum + code_digest(codes[0]))
    return None


def _functions(value: Any) -> Iterator[types.FunctionType]:
    """``value`` if it is a function, and the functions that it wraps, outermost first."""
    queue = [value]
    inner: list[Any]
    for each in queue:
        if isinstance(each, types.FunctionType):
            yield each
            cells = (cell for cell in each.__closure__ or () if cell != types.CellType())
            inner = [c.cell_contents for c in cells if inspect.isfunction(c.cell_contents)]
        elif isinstance(each, property):
            inner = [each.fget, each.fset]
        else:
            inner = [getattr(each, name, None) for name in ("__func__", "func")]
        inner.append(getattr(each, "__wrapped__", None))
        fresh = [f for f in inner if f is not None and all(f is not seen for seen in queue)]
        queue += fresh[: _MAX_WRAPPERS - len(queue)]


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)
