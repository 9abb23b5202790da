"""Note where a trace depends on which object is which, so that ``guards/identity.py`` guards it."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterator
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from torchquilt._compat import dynamo
from torchquilt.front.tracing.python_state import Objection
from torchquilt.guards.extract import THIS_FUNCTION

_WRAP = "_wrap"


@contextlib.contextmanager
def identity_noted(types: set[type], object_to: Objection) -> Iterator[None]:
    """Add to ``types`` those of the containers that are written to or compared with ``is``.

    For the length of one trace, under the compile lock.
    """
    convert, effects = dynamo.symbolic_convert, dynamo.side_effects.SideEffects
    translator, handlers = convert.InstructionTranslatorBase, convert.compare_op_handlers
    builder = dynamo.builder.VariableBuilder
    write, call = effects.mutation, translator.call_function
    guard_alias, build = dynamo.builder.make_dupe_guard, getattr(builder, _WRAP)

    def compared(tx: Any, left: Any, right: Any) -> None:
        if None in (left.source, right.source) or left.source == right.source:
            return
        if (cls := _type_of(left)) is _type_of(right):
            types.add(cls)
            # Dynamo makes a variable for each way to a tuple, and takes them for two tuples.
            if issubclass(cls, tuple):
                object_to(tx, "it asks whether two tuples are one object")

    def mutation(owner: Any, variable: Any) -> None:
        if variable.source is not None:
            types.add(_type_of(variable))
        write(owner, variable)

    def compare(name: str, tx: Any, sides: Any, kwargs: Any) -> Any:
        compared(tx, *sides)
        return handlers[name](tx, sides, kwargs)

    def call_function(tx: Any, function: Any, args: Any, kwargs: Any) -> None:
        builtin = vars(function.realize()).get("fn")
        if (builtin is operator.is_ or builtin is operator.is_not) and len(args) == 2:
            compared(tx, *args)
        call(tx, function, args, kwargs)

    def make_dupe_guard(source: Any, earlier: Any) -> Any:
        guard = guard_alias(source, earlier)
        if guard is None and earlier is not None and earlier != source:
            # Dynamo compares no global with a local.
            return functools.partial(dynamo.GuardBuilder.DUPLICATE_INPUT, source_b=earlier)
        return guard

    def wrap(owner: Any, value: Any) -> Any:
        variable = build(owner, value)
        if _is_underguarded(value, variable):
            dynamo.install_guard(owner.source.make_guard(THIS_FUNCTION))
        return variable

    noting = {name: functools.partial(compare, name) for name in ("is", "is not")}
    with (
        dynamo.replaced(effects, "mutation", mutation),
        dynamo.replaced(convert, "compare_op_handlers", handlers | noting),
        dynamo.replaced(translator, "call_function", call_function),
        dynamo.replaced(dynamo.builder, "make_dupe_guard", make_dupe_guard),
        dynamo.replaced(builder, _WRAP, wrap),
    ):
        yield


def _is_underguarded(value: Any, variable: Any) -> bool:
    """Dynamo does not guard ``checkpoint``, or a C method such as ``Tensor.relu``.

    Of a closure that it does not trace into, such as ``F.max_pool1d``, it guards only the code.
    """
    if type(value) is FunctionType:
        kinds = dynamo.variables
        if issubclass(type(variable), kinds.TorchHigherOrderOperatorVariable):
            return True
        is_opaque = type(variable) is kinds.TorchInGraphFunctionVariable
        return is_opaque and bool(value.__code__.co_flags & inspect.CO_NESTED)
    return type(value) in (MethodDescriptorType, WrapperDescriptorType)


def _type_of(variable: Any) -> type:
    """``object`` stands for whatever Dynamo knows no type of."""
    try:
        cls: type = variable.python_type()
    except NotImplementedError:
        return object
    return cls
