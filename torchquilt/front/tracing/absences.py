"""Guard that what a trace did not find stays missing: a key, an attribute or a global."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchquilt._compat import dynamo
from torchquilt.guards.extract import NO_SUCH_ATTRIBUTE, NO_SUCH_GLOBAL

#: Their instances have no attributes of their own.
_CLOSED_TYPES = (tuple, list, dict, set, frozenset, str, int, float, bool, type(None))


@contextlib.contextmanager
def absences_guarded() -> Iterator[None]:
    """For the length of one trace, under the compile lock."""
    kinds = dynamo.variables
    holders = (
        *(kinds.UserDefinedObjectVariable, kinds.UserDefinedClassVariable),
        *(kinds.PythonModuleVariable, kinds.UserFunctionVariable, kinds.TensorVariable),
    )
    patches = [
        (kinds.ConstDictVariable, "getitem_const_raise_exception_if_absent", _guarding_keys),
        (dynamo.symbolic_convert.InstructionTranslatorBase, "load_builtin", _guarding_builtins),
        (kinds.GetAttrVariable, "__init__", _failing_at_once),
        *((holder, "var_getattr", _guarding_attributes) for holder in holders),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, around in patches:
            stack.enter_context(dynamo.replaced(owner, name, around(getattr(owner, name))))
        yield


def _guarding_attributes(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """Code that catches an ``AttributeError`` needs the attribute absent."""

    def guarded(variable: Any, tx: Any, name: str) -> Any:
        try:
            return look_up(variable, tx, name)
        except dynamo.exc.ObservedAttributeError:
            if variable.source is not None:
                kind = functools.partial(NO_SUCH_ATTRIBUTE, name=name)
                dynamo.install_guard(variable.source.make_guard(kind))
            raise

    return guarded


def _failing_at_once(put_off: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo puts off the lookup of an attribute that it does not know, to outside any ``try``."""

    def look_up(variable: Any, owner: Any, name: str, *rest: Any, **named: Any) -> None:
        with contextlib.suppress(NotImplementedError):
            if (cls := owner.python_type()) in _CLOSED_TYPES and not hasattr(cls, name):
                tx = dynamo.symbolic_convert.InstructionTranslator.current_tx()
                dynamo.exc.raise_observed_exception(AttributeError, tx.output.current_tx)
        put_off(variable, owner, name, *rest, **named)

    return look_up


def _guarding_keys(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """Code that catches a ``KeyError``, as ``os.environ.get`` does, needs the key absent."""

    def guarded(variable: Any, tx: Any, key: Any) -> Any:
        if key not in variable:
            variable.install_dict_contains_guard(tx, [key])
        return look_up(variable, tx, key)

    return guarded


def _guarding_builtins(load: Callable[..., Any]) -> Callable[..., Any]:
    """A global that is defined later, such as a notebook's own ``round``, hides the builtin."""
    guarded: set[tuple[Any, int, str]] = set()

    def load_builtin(tx: Any, instruction: Any) -> None:
        name = instruction.argval
        package = str(tx.f_globals.get("__name__")).partition(".")[0]
        is_fixed = package == "torch" or package in sys.stdlib_module_names
        if not is_fixed and (key := (tx.output.root_tx, id(tx.f_globals), name)) not in guarded:
            guarded.add(key)
            source = dynamo.source.GlobalSource(name)
            if tx.f_globals is not tx.output.global_scope:
                source = tx.get_globals_source_and_value(name)[2]
            dynamo.install_guard(source.make_guard(functools.partial(NO_SUCH_GLOBAL, name=name)))
        load(tx, instruction)

    return load_builtin
