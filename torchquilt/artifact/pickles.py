"""Pickle the user's objects: tensors by key, and code by value where no name leads to it.

Our own helpers and types appear in these pickles only as persistent ids, which the format fixes.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import copyreg
import dataclasses
import dis
import enum
import functools
import io
import marshal
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils import parametrize

from torchquilt._compat import core, passes
from torchquilt.artifact.script import MAIN, is_script, module_named, module_of, path_in
from torchquilt.artifact.weights import Tensors, is_plain, present
from torchquilt.errors import ArtifactError
from torchquilt.guards.members import HEAP_TYPE
from torchquilt.transforms.toolkit.derived.absent import left_out
from torchquilt.transforms.toolkit.naming import name_of, named

#: What pickling an arbitrary object raises.
UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError)
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_READS = ("LOAD_GLOBAL", "LOAD_NAME")
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__dict__")
_CLASS_BOOKKEEPING = ("__dict__", "__weakref__", "_abc_impl", "__annotations__", "__orig_bases__")
#: Objects that are compared by identity, and that pickle would copy.
_SINGLETONS = {
    "random": random.seed.__self__,  # type: ignore[attr-defined]
    "builtins": vars(builtins),
    "generator": torch.default_generator,
    **{
        f"dataclasses.{name}": getattr(dataclasses, name)
        for name in (
            "MISSING",
            "_FIELD",
            "_FIELD_CLASSVAR",
            "_FIELD_INITVAR",
            "_HAS_DEFAULT_FACTORY",
        )
    },
}
_SINGLETON_NAMES = {id(value): name for name, value in _SINGLETONS.items()}


@dataclasses.dataclass(frozen=True)
class _Call:
    """Stands in a pickle for the method of ``Unpickler`` with this name."""

    name: str

    def __call__(self) -> None:
        """Only so that pickle takes it for a function."""


class Pickler(pickle.Pickler):
    """``script`` stands for ``__main__``, whose definitions are stored by name or ``by_value``.

    ``shared`` maps an object to JSON values that stand for it, or to None to pickle it.
    """

    def __init__(
        self,
        tensors: Tensors,
        script: types.ModuleType,
        shared: Callable[[Any], Any] | None = None,
        *,
        by_value: bool = False,
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=4)
        self._tensors, self._script, self._shared = tensors, script, shared
        self._by_value = by_value
        #: The classes and functions that were taken from the top level of ``__main__``.
        self.script_names: set[str] = set()
        #: The globals of ``__main__`` that its functions read.
        self.script_globals: set[str] = set()
        #: Whether any function with the globals of ``__main__`` was stored whole.
        self.holds_script_code = False
        self._scopes: dict[int, dict[str, Any]] = {}

    def dumps(self, value: Any) -> bytes:
        """The pickle of ``value``."""
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Call:
            return "call", value.name
        if id(value) in _SINGLETON_NAMES:
            return "singleton", _SINGLETON_NAMES[id(value)]
        if type(value) is dict and (module := module_of(value)) is not None:
            return "globals", module
        if self._shared is not None and (key := self._shared(value)) is not None:
            return "shared", key
        return None

    def reducer_override(self, value: Any) -> Any:
        if is_plain(value):
            kind = isinstance(value, torch.nn.Parameter), value.requires_grad
            if name := self._tensors.left_out.get(id(value)):
                layout = tuple(value.shape), value.stride(), value.dtype, str(value.device)
                return _stateful("left_out", (name, *layout, *kind), vars(value), "attributes")
            return _stateful("tensor", (self._tensors.key(value), *kind), vars(value), "attributes")
        match value:
            case types.ModuleType():
                return _Call("module"), (value.__name__,)
            case types.CodeType():
                bare = marshal.dumps(value.replace(co_consts=()))
                return _Call("code"), (_PYTHON, bare, value.co_consts)
            case types.CellType():
                held = [value.cell_contents] if value != types.CellType() else []
                return _stateful("cell", (), held, "fill_cell")
            case types.MappingProxyType():
                return _Call("proxy"), (dict(value),)
            case types.MethodType() if not _is_found_by_name(value):
                return _Call("method"), (value.__func__, value.__self__)
            case staticmethod() | classmethod():
                return type(value), (value.__func__,)
            case property() if type(value) is property:
                return property, (value.fget, value.fset, value.fdel)
            case functools.cached_property():
                return type(value), (value.func,), {"attrname": value.attrname}
            case types.FunctionType() | type():
                return self._definition(value)
            case torch.nn.Module() if parametrize.is_parametrized(value):
                # torch refuses these because their class has no name. We store such classes.
                return copyreg.__newobj__, (type(value),), dict(vars(value))  # type: ignore[attr-defined]
            case core.FakeTensor():
                return _Call("nothing"), ()
        if isinstance(value, core.OpOverload | core.OpOverloadPacket | passes.CustomOpDef):
            return _Call("named"), (name_of(value),)
        return NotImplemented

    def _definition(self, value: Any) -> Any:
        path = path_in(self._script, value) if is_script(value.__module__) else None
        if not is_script(value.__module__) and (name := name_of(value)):
            return (_Call("named"), (name,)) if name.endswith(".__wrapped__") else NotImplemented
        if path:
            self.script_names.add(path)
            if not self._by_value:
                return _Call("in_script"), (path,)
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if not value.__flags__ & HEAP_TYPE:
            return NotImplemented
        if isinstance(value, enum.EnumMeta):
            return _enum(value, path)
        if hasattr(value, "_fields") and value.__bases__ == (tuple,):
            return _Call("namedtuple"), (path, value.__name__, value._fields, value._field_defaults)
        slots = vars(value).get("__slots__", ())
        members = {
            key: member
            for key, member in vars(value).items()
            if key not in _CLASS_BOOKKEEPING and key not in slots
        }
        first = {key: members.pop(key) for key in ("__module__", "__slots__") if key in members}
        first["__qualname__"] = value.__qualname__
        outline = path, type(value), value.__name__, value.__bases__, first
        return _stateful("skeleton", outline, members, "fill_class")

    def _function(self, function: types.FunctionType, path: str | None) -> Any:
        scope, read = function.__globals__, {}
        home = module_of(scope)
        if home in (None, MAIN):
            if self._by_value or home is None:
                read = {
                    name: scope[name] for name in global_names(function.__code__) if name in scope
                }
            if home == MAIN:
                self.script_globals.update(read)
                self.holds_script_code = True
            else:
                scope = self._scopes.setdefault(id(scope), {"__name__": scope.get("__name__")})
        fields = {field: getattr(function, field) for field in _FUNCTION_FIELDS}
        outline = path, function.__code__, scope, function.__name__, function.__closure__
        return _stateful("function", outline, (fields, read), "fill_function")


class Unpickler(pickle.Unpickler):
    """``script`` is this process's ``__main__``, or an empty module to fill from the pickle."""

    def __init__(
        self,
        data: bytes,
        tensors: Mapping[str, torch.Tensor],
        script: types.ModuleType,
        shared: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._script, self._shared = tensors, script, shared
        self._existing: set[int] = set()

    def persistent_load(self, key: Any) -> Any:
        match key:
            case ["call", name]:
                return getattr(self, f"_call_{name}")
            case ["singleton", name]:
                return _SINGLETONS[name]
            case ["globals", name]:
                return vars(self._call_module(name))
            case ["shared", name] if self._shared is not None:
                return self._shared(name)
        raise pickle.UnpicklingError(f"unknown reference {key!r}")

    def _call_tensor(self, key: str, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
        tensor = self._tensors[key]
        if is_parameter and not isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)

    def _call_left_out(
        self, name: str, shape: Any, strides: Any, dtype: torch.dtype, device: str, *kind: bool
    ) -> torch.Tensor:
        why = (
            f"{name} was left out of the saved model by derived_only=True, so it cannot be read or "
            "written. Make the calls that were compiled before saving, or save without that option."
        )
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        is_parameter, requires_grad = kind
        like = torch.nn.Parameter(like, requires_grad) if is_parameter else like
        return left_out(like.requires_grad_(requires_grad), present(device), why)

    def _call_attributes(self, owner: Any, attributes: dict[str, Any]) -> None:
        vars(owner).update(attributes)

    def _call_module(self, name: str) -> types.ModuleType:
        return module_named(name, self._script)

    def _call_code(self, python: str, bare: bytes, constants: tuple[Any, ...]) -> Any:
        if python != _PYTHON:
            raise ArtifactError(
                f"It holds a lambda, a local class or a script's code, which was saved on Python "
                f"{python} and cannot run on Python {_PYTHON}."
            )
        return marshal.loads(bare).replace(co_consts=constants)

    def _call_cell(self) -> types.CellType:
        return types.CellType()

    def _call_fill_cell(self, cell: types.CellType, held: list[Any]) -> None:
        cell.cell_contents = held[0]

    def _call_method(self, function: Any, owner: Any) -> types.MethodType:
        return types.MethodType(function, owner)

    def _call_proxy(self, members: dict[Any, Any]) -> Any:
        return types.MappingProxyType(members)

    def _call_nothing(self) -> None:
        return None

    def _call_named(self, name: str) -> Any:
        home, _, path = name.partition(":")
        return self._call_in_script(path) if is_script(home) else named(name)

    def _call_in_script(self, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), self._script)

    def _defined(self, path: str | None, define: Callable[[], Any]) -> Any:
        """What the script calls ``path``, if it has that. Otherwise it gets ``define()``."""
        if path and self._script is sys.modules[MAIN]:
            with contextlib.suppress(AttributeError):
                self._existing.add(id(found := self._call_in_script(path)))
                return found
        made = define()
        if path and "." not in path:
            setattr(self._script, path, made)
        return made

    def _call_function(self, path: Any, code: Any, scope: Any, name: str, closure: Any) -> Any:
        scope.setdefault("__builtins__", vars(builtins))
        return self._defined(path, lambda: types.FunctionType(code, scope, name, None, closure))

    def _call_fill_function(self, function: Any, state: tuple[dict[str, Any], ...]) -> None:
        if id(function) not in self._existing:
            for field, value in state[0].items():
                setattr(function, field, value)
            if function.__globals__ is not vars(sys.modules[MAIN]):
                function.__globals__.update(state[1])

    def _call_skeleton(self, path: Any, kind: type, name: str, bases: Any, first: Any) -> Any:
        def define() -> type:
            return types.new_class(name, bases, {"metaclass": kind}, lambda own: own.update(first))

        return self._defined(path, define)

    def _call_fill_class(self, cls: type, members: dict[str, Any]) -> None:
        if id(cls) not in self._existing:
            for name, member in members.items():
                setattr(cls, name, member)

    def _call_namedtuple(self, path: Any, name: str, fields: Any, defaults: Any) -> Any:
        make: Any = collections.namedtuple
        return self._defined(
            path, lambda: make(name, fields, defaults=defaults.values(), module=MAIN)
        )

    def _call_enum(self, path: Any, base: Any, name: str, members: Any, where: Any) -> Any:
        return self._defined(path, lambda: base(name, members, **where))


def _stateful(make: str, args: tuple[Any, ...], state: Any, fill: str) -> tuple[Any, ...]:
    """Made first and filled later, so that the state may lead back to the object."""
    return _Call(make), args, state or None, None, None, _Call(fill)


def _is_found_by_name(method: types.MethodType) -> bool:
    """``pickle`` stores a method as its owner and its name, whatever that name leads to."""
    name, owner = getattr(method, "__name__", ""), method.__self__
    is_attached = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
    return not is_attached and getattr(owner, name, None) == method


def _enum(cls: Any, path: str | None) -> tuple[Any, ...]:
    members = {name: member.value for name, member in cls.__members__.items()}
    where = {"module": cls.__module__, "qualname": cls.__qualname__}
    return _Call("enum"), (path, cls.__bases__[-1], cls.__name__, members, where)


def global_names(code: types.CodeType) -> Iterator[str]:
    """The globals that ``code`` reads, and that the code inside it does."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in _READS)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)
