"""Run a compiled model without changing it: frozen as it is, or through a copy in its place."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchquilt.artifact.state import state_kept
from torchquilt.compiled import Compiled, compile
from torchquilt.errors import QuiltError
from torchquilt.regions.history import History
from torchquilt.regions.scope import Scope
from torchquilt.runners import frozen as runner
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Transform

_MOST_WARM_UPS = 12


def compiled_in(function: Any, tool: str) -> Compiled:
    """The compiled model that ``function`` is, is a method of, or has for its ``forward``."""
    owner = function.__self__ if inspect.ismethod(function) else function
    for candidate in (owner, getattr(owner, "__dict__", {}).get("forward")):
        if isinstance(candidate, Compiled):
            return candidate
    raise QuiltError(
        f"{tool} takes what tq.compile or tq.load returned, or a method of it, and then the "
        f"arguments of one call: {tool}(fast, x). It got a {type(function).__name__}."
    )


@contextlib.contextmanager
def frozen(fast: Compiled, *, replays: bool = True) -> Iterator[list[str]]:
    """Inside, ``fast`` traces, captures and counts nothing. Yields what it would have worked on.

    Code that it has not traced runs as Python, and a region that it has not captured runs plain.
    """
    tracer, scope, missed = fast._dispatcher.tracer, fast._scope, list[str]()
    holders = [fast._dispatcher, tracer, scope, scope.history, scope.stats]
    noted = [region.data for region in scope.regions()]  # TimeRegions counts calls there
    with contextlib.ExitStack() as stack:
        stack.enter_context(runner.attributes_kept(holders))
        stack.enter_context(state_kept(None, noted, parameters=False))
        if captures := scope.state.get(ModelCaptures):
            stack.enter_context(runner.frozen(captures, missed, replays=replays))
        vars(scope.history).update(vars(History()))
        vars(scope)["fall_back"] = lambda *_: None
        scope.traces = list(scope.traces)
        tracer.frames, tracer.skipped = dict(tracer.frames), dict(tracer.skipped)
        tracer.on_miss, tracer.sealed = lambda call: missed.append(call.code.co_name), True
        yield missed


def would_overwrite(fast: Compiled) -> bool:
    """Whether a replay would overwrite results that the user may still hold."""
    captures = fast._scope.state.get(ModelCaptures)
    return bool(captures and runner.returns_views(captures))


def awaits_backward(scope: Scope) -> bool:
    """Whether a backward, or a copy, would compile a graph that has not been needed yet."""
    forwards = (name.removesuffix(".fwd") for name in scope.programs if name.endswith(".fwd"))
    return any(f"{name}.bwd" not in scope.programs for name in forwards)


def compiled_again(fast: Compiled, passes: Iterable[Transform], **options: Any) -> Compiled:
    """The same model under copies of ``passes``, with nothing traced yet."""
    options = {**fast._dispatcher.tracer.options, "dump_dir": "", **options}
    again: Compiled = compile(fast.original, copies_of(passes), **options)
    return again


def copies_of(passes: Iterable[Transform]) -> Pipeline:
    """Copies, so that the user's runner does not list a stand-in's captures as its own."""
    return Pipeline([copy.copy(each) for each in passes])


def copy_of(fast: Compiled) -> Compiled:
    """A copy on the same weights. It starts with the graphs of ``fast`` where it can."""
    if not fast._scope.programs or awaits_backward(fast._scope):
        return compiled_again(fast, fast.pipeline)
    shared = [fast.original, fast._quilt_forward]
    memo = {id(fast.pipeline): copies_of(fast.pipeline), **{id(each): each for each in shared}}
    return copy.deepcopy(fast, memo)


def uncompiled(fast: Compiled) -> Compiled:
    """A stand-in that traces nothing, and so runs eagerly."""
    eager = compiled_again(fast, ())
    eager._dispatcher.tracer.sealed = True
    return eager


@contextlib.contextmanager
def in_place_of(fast: Compiled, stand_in: Compiled) -> Iterator[None]:
    """Send the calls of ``fast`` to ``stand_in``, through whatever method or wrapper they come."""
    own = fast._dispatcher
    object.__setattr__(fast, "_quilt_dispatcher", stand_in._dispatcher)
    try:
        yield
    finally:
        object.__setattr__(fast, "_quilt_dispatcher", own)


def warm_up(fast: Compiled, call: Callable[[], object]) -> None:
    """Call until two calls in a row have traced and captured nothing."""
    counts: list[tuple[int, int]] = []
    while len(counts) < 3 or (counts[-1] != counts[-3] and len(counts) < _MOST_WARM_UPS):
        call()
        counts.append((fast.stats.traces, fast.stats.captures))
