"""Keep Dynamo from freezing Python's state: caches, generators of random numbers, absent keys.

What can be guarded is guarded. At the rest the graph breaks, and Python runs that step.
"""

import collections
import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from torchquilt._compat import dynamo
from torchquilt.front.tracing.absences import absences_guarded
from torchquilt.guards.extract import CACHED_RESULT

#: Told, in a trace, why the present line should run as Python. It may break the graph.
Objection = Callable[[Any, str], None]

_LITERALS = (type(None), bool, int, str, bytes, torch.dtype, torch.device)


def break_graph(tx: Any, reason: str) -> NoReturn:
    """End the graph before the instruction that ``tx`` is at."""
    dynamo.exc.unimplemented(gb_type=reason, context="", explanation="Python runs it.", hints=[])
    raise AssertionError("Dynamo has not broken the graph")


@contextlib.contextmanager
def python_state_followed(object_to: Objection) -> Iterator[None]:
    """For the length of one trace, under the compile lock."""
    kinds = dynamo.variables
    cached, objects = kinds.functions.WrapperUserFunctionVariable, kinds.user_defined
    loggers = kinds.misc.LoggingLoggerVariable
    effects = dynamo.side_effects.SideEffects
    dynamo.forget_slots_of_classes()
    with (
        dynamo.config.patch(use_numpy_random_stream=True),
        dynamo.replaced(kinds.misc.RandomVariable, "call_method", _draw),
        dynamo.replaced(
            cached, "call_function", _honouring_caches(cached.call_function, object_to)
        ),
        dynamo.replaced(loggers, "call_method", _logging_once(loggers.call_method)),
        dynamo.replaced(effects, "track_mutable", _keeping_maxlen(effects.track_mutable)),
        dynamo.replaced(objects, "call_random_fn", _taken_back(objects.call_random_fn)),
        absences_guarded(),
    ):
        yield


def _draw(variable: Any, tx: Any, name: str, *_: Any) -> NoReturn:
    """Dynamo would give every call the draws of the traced one."""
    break_graph(tx, f"random.{name}() uses a generator of Python's")


def _logging_once(log: Callable[..., Any]) -> Callable[..., Any]:
    """A cached method such as transformers' ``warning_once`` does nothing after the traced call."""

    def call(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(variable.value, name, None)
        is_once = name.endswith("_once") and hasattr(method, "cache_info")
        if not is_once or kwargs or not all(map(_is_literal, args)):
            return log(variable, tx, name, args, kwargs)
        getattr(variable.value, name)(*(each.as_python_constant() for each in args))
        return dynamo.variables.ConstantVariable.create(None)

    return call


def _taken_back(note_draw: Callable[..., Any]) -> Callable[..., Any]:
    """Each call repeats a ``random.randint``. Dynamo also draws once itself, for an example."""

    def note(*args: Any) -> Any:
        state = random.getstate()
        try:
            return note_draw(*args)
        finally:
            random.setstate(state)

    return note


def _keeping_maxlen(track: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo takes every deque that it finds for one with no bound."""

    def tracked(effects: Any, value: Any, variable: Any, *rest: Any, **named: Any) -> Any:
        if type(value) is collections.deque and variable.source is not None:
            variable.maxlen = dynamo.variables.ConstantVariable.create(value.maxlen)
            bound = dynamo.source.AttrSource(variable.source, "maxlen")
            dynamo.install_guard(bound.make_guard(dynamo.GuardBuilder.CONSTANT_MATCH))
        return track(effects, value, variable, *rest, **named)

    return tracked


def _honouring_caches(trace_through: Callable[..., Any], object_to: Objection) -> Any:
    """Dynamo goes straight to the function behind a ``functools.lru_cache``."""

    def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        cache = variable.wrapper_obj
        home = getattr(cache, "__module__", None) or ""
        if not hasattr(cache, "cache_info") or home.partition(".")[0] == "torch":
            return trace_through(variable, tx, args, kwargs)
        before = _effects(tx.output)
        given = [*variable.self_args(), *args]
        result = variable.var_getattr(tx, "__wrapped__").call_function(tx, given, kwargs)
        literal = all(map(_is_literal, [*given, *kwargs.values()]))
        if literal and variable.source is not None and _effects(tx.output) == before:
            if _is_literal(result):
                return _cached_constant(variable, given, kwargs, tx)
            if _is_definition(result):
                return result
        object_to(tx, f"{getattr(cache, '__name__', 'a function')}() keeps its results in a cache")
        return result

    return call


def _cached_constant(variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
    """What the cache holds, which may be older than what the function would compute now."""
    args = [each.as_python_constant() for each in args]
    kwargs = {name: each.as_python_constant() for name, each in kwargs.items()}
    value = variable.wrapper_obj(*args, **kwargs)
    if not _has_literal(value):
        break_graph(tx, "a cache holds an object that its function no longer makes")
    text = ", ".join([*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())])
    guard = variable.source.make_guard(functools.partial(CACHED_RESULT, arguments=text))
    dynamo.install_guard(guard)
    return dynamo.variables.ConstantVariable.create(value)


def _effects(output: Any) -> tuple[int, ...]:
    """Counts that grow when traced code computes, draws or changes an object."""
    effects = output.side_effects
    existing = (each for each in effects.id_to_variable.values() if each.source is not None)
    changed = sum(map(effects.is_modified, existing))
    return len(output.graph.nodes), len(output.random_calls), changed


def _is_literal(variable: Any) -> bool:
    return bool(variable.is_python_constant()) and _has_literal(variable.as_python_constant())


def _has_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_has_literal, value))
    return type(value) in _LITERALS or (type(value) is float and math.isfinite(value))


def _is_definition(variable: Any) -> bool:
    """Whether ``variable`` is a function, a class or a module that was there before the call."""
    kinds = dynamo.variables
    return variable.source is not None and isinstance(
        variable,
        kinds.UserFunctionVariable
        | kinds.TorchInGraphFunctionVariable
        | kinds.UserDefinedClassVariable
        | kinds.PythonModuleVariable,
    )
