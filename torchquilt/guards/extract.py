"""Turn the guards that Dynamo collected while tracing into ours."""

import builtins
import collections
import contextlib
import copy
import enum
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import template_of
from torchquilt.guards.check import Ambient, Guards
from torchquilt.guards.guard import Guard, Identity, TensorKind, contains, keys_of, tensor_facts
from torchquilt.guards.libraries import is_incidental
from torchquilt.guards.paths import LOCALS, Path, Values

#: Dynamo's kinds that ``Ambient`` covers, or that the front never traces under.
_AMBIENT = {
    *("GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "DEFAULT_DEVICE"),
    *("TORCH_FUNCTION_STATE", "FSDP_TRAINING_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS"),
    *("DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
}
_BY_IDENTITY = {"ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"}
_BY_VALUE = {"EQUALS_MATCH", "CONSTANT_MATCH", "BOOL_MATCH", "NONE_MATCH"}
_ONE_PER_PATH = {"type", "is", "equals", "tensor", "length", "keys", "members"}
_ORDER = "tuple(map(list(dict.keys({0})).index, {0}))"
_PLAIN_KEYS = (str, int, float, bytes, types.NoneType, tuple, torch.dtype, torch.device)


class Foreign(Exception):
    """Only Dynamo can check this guard."""


def CACHED_RESULT(builder: Any, guard: Any, arguments: str) -> None:
    """A kind of guard of our own, on what a cached function returns for ``arguments``."""


def NO_SUCH_GLOBAL(builder: Any, guard: Any, name: str) -> None:
    """Another, on the global that would hide the builtin ``name``."""


def NO_SUCH_ATTRIBUTE(builder: Any, guard: Any, name: str) -> None:
    """Another, on an attribute whose lookup failed."""


def TENSOR_HISTORY(builder: Any, guard: Any, name: str) -> None:
    """Another, on whether a tensor is a leaf, or a view."""


def THIS_FUNCTION(builder: Any, guard: Any) -> None:
    """Another, on which function stands somewhere other than in a class."""


class Extraction:
    """The guards of one finished trace. ``output`` is Dynamo's ``OutputGraph``."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._paths: dict[Any, Path] = {}
        self.objects: dict[str, Any] = {}
        self.roots = {"G": output.global_scope, "objects": self.objects}
        self.values = Values({**self.roots, LOCALS: output.local_scope})

    def path(self, source: Any) -> Path:
        """The path for one of Dynamo's sources."""
        if source not in self._paths:
            self._paths[source] = self._path(source)
        return self._paths[source]

    def translate(self, among: Iterable[Any] | None = None) -> tuple[list[Guard], list[Any]]:
        """Our guards, and those of Dynamo's that have no counterpart: of all, or ``among`` some."""
        ours: list[Guard] = []
        foreign: list[Any] = []
        for guard in self._output.guards if among is None else among:
            kind = guard.create_fn_name()
            if kind not in _AMBIENT and kind != "SHAPE_ENV":
                try:
                    ours += list(self._translate(guard, kind))
                except Foreign:
                    foreign.append(guard)
                except AttributeError:
                    # For ``super()`` in a polyfill, Dynamo names a cell that does not exist.
                    if kind != "CLASS_MATCH" or not guard.name.endswith(".cell_contents"):
                        raise
        ours = [guard for guard in ours if not is_incidental(guard)]
        return ours + self._forwards(ours), foreign

    def _forwards(self, guards: list[Guard]) -> list[Guard]:
        """A guard on each module class's ``forward``, which torch 2.11 assumes never changes."""
        classes = {g.expected.value: g.path for g in in_order(guards)[::-1] if g.kind == "type"}
        return [
            Guard((*path, "type({0})", "{0}.forward", "{0}.__code__"), "is", Identity(code))
            for cls, path in classes.items()
            if issubclass(cls, torch.nn.Module) and (code := getattr(cls.forward, "__code__", None))
        ]

    def guards(self, traced: Any, code: types.CodeType, settings: dict[str, Any]) -> Guards:
        """All of the frame's guards. ``traced`` is the ``DynamoOutput`` for ``code``."""
        ours, foreign = self.translate()
        guards = Guards(in_order(ours), Ambient(settings), roots=self.roots)
        sizes = [guard for guard in self._output.guards if guard.create_fn_name() == "SHAPE_ENV"]
        shape_env = self._output.shape_env
        if foreign or shape_env.var_to_range:
            context = self._output.tracing_context.guards_context
            context.dynamo_guards = dynamo.GuardsSet()
            context.dynamo_guards.inner.update([*sizes, *foreign])
            context.aotautograd_guards.clear()  # the front checks aliasing on every call
            # With no foreign guard, only the text of the conditions on sizes is wanted.
            with contextlib.nullcontext() if foreign else dynamo.conditions_unbuilt():
                manager = traced.build_guards(code).guard_manager
            guards.sizes = [text for guard in sizes for text in guard.code_list or ()]
            guards.foreign = [f"{g.name or 'the call'} ({g.create_fn_name()})" for g in foreign]
            guards.foreign_check = manager.check if foreign else None
        return guards

    def _path(self, source: Any) -> Path:
        kinds = dynamo.source
        if isinstance(source, kinds.LocalSource):
            return LOCALS, template_of(source).replace("L", "{0}", 1)
        if isinstance(source, kinds.GlobalSource):
            return self._global(source.global_name)
        if isinstance(source, kinds.GlobalWeakRefSource):
            return *self._global(source.global_name), "{0}()"
        if isinstance(source, kinds.ImportSource):
            return (source.name,)
        if isinstance(source, kinds.TorchFunctionModeStackSource):
            return LOCALS, source.name  # like a local, it is looked up on every call
        if not isinstance(source, kinds.ChainedSource):
            raise Foreign
        base, step = self.path(source.base), template_of(source)
        if isinstance(key := getattr(source, "index", None), kinds.Source):
            if not isinstance(key, kinds.ConstDictKeySource) or self.path(key.base) != base:
                raise Foreign
            name = self.values[self.path(key)]
            # By name where possible, which is quicker to check and clearer in a message.
            step = f"list(dict.values({{0}}))[{key.index}]"
            if type(name) is str and "{" not in name and "}" not in name:
                step = f"{{0}}[{name!r}]"
        elif isinstance(source, kinds.TypeDictSource):
            step = "class_dict({0})"
        elif isinstance(source, kinds.DefaultsSource):
            return *base, f"{{0}}.{source.field}", f"{{0}}[{source.idx_key!r}]"
        if isinstance(source, (kinds.DictGetItemSource, kinds.DictSubclassGetItemSource)):
            # Dynamo has traced through any ``__getitem__`` of a subclass, down to the stored value.
            overridden = type(self.values[base]).__getitem__ is not dict.__getitem__
            if overridden and isinstance(self.values[base], dict) and step.startswith("{0}["):
                step = f"dict.__getitem__({{0}}, {step[4:-1]})"
        return base if step == "{0}" else (*base, step)

    def _global(self, name: str) -> Path:
        """Dynamo puts names of its own among a frame's globals. Go to what they stand for."""
        value = self._output.global_scope.get(name)
        if name in self._output.import_sources:
            return (f"module({self._output.import_sources[name]!r})",)
        if name not in self._output.installed_globals:
            return "G", f"{{0}}[{name!r}]"
        if value is vars(builtins):
            return ("vars(module('builtins'))",)
        self.objects[name] = value
        return (f"objects[{name!r}]",)

    def _translate(self, guard: Any, kind: str) -> Iterator[Guard]:
        source: Any = guard.originating_source
        given = guard.create_fn.keywords if isinstance(guard.create_fn, functools.partial) else {}
        if kind == "HASATTR" and "attr" not in given:  # torch 2.11 guards the attribute itself
            source = source.base if isinstance(source, dynamo.source.NNModuleSource) else source
            source, given = source.base, {"attr": getattr(source, "member", "__code__")}
        path = self.path(source)
        if kind == "NO_SUCH_GLOBAL":
            is_module = isinstance(self.values[home := path[:-1]], types.ModuleType)
            yield Guard((*home, "{0}.__dict__") if is_module else home, "lacks", given["name"])
            return
        if kind == "THIS_FUNCTION":
            holder = self.values[path[:-1]] if len(path) > 1 else None
            if not isinstance(holder, type | types.MappingProxyType):
                yield from self._function(path, self.values[path])
            return
        value = self.values[path]
        if kind == "CLOSURE_MATCH" and type(value) is types.FunctionType:
            yield Guard((*path, "{0}.__code__"), "is", Identity(value.__code__))
        elif kind in _BY_IDENTITY or kind == "CLOSURE_MATCH":
            yield Guard(path, "is", Identity(value))
        elif kind in _BY_VALUE:
            if isinstance(value, types.CodeType | type | enum.Enum):
                yield Guard(path, "is", Identity(value))
            else:
                kept = copy.deepcopy(value) if type(value) in (list, set) else value
                yield Guard(path, "equals", kept)
        elif kind == "CACHED_RESULT":
            arguments = given["arguments"].replace("{", "{{").replace("}", "}}")
            path = (*path, f"{{0}}({arguments})")
            yield Guard(path, "equals", self.values[path])
        elif kind == "TYPE_MATCH":
            yield Guard(path, "type", Identity(type(value)))
        elif kind in ("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"):
            # Dynamo ignores hooks that are added later. We do not.
            yield Guard(path, "type", Identity(type(value)))
            yield Guard(path, "length", len(value))
            if type(value) is collections.OrderedDict and len(value) > 1:
                # Hooks are found by when they were added, and one that is prepended runs first.
                yield Guard(order := (*path, _ORDER), "equals", self.values[order])
        elif kind in ("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"):
            yield self._keys(path, value)
        elif kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"):
            yield Guard(
                path, "contains" if contains(value, given["key"]) else "lacks", given["key"]
            )
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            yield Guard((*path, "{0}.__dict__"), "lacks", given["attr"])
        elif kind == "NO_SUCH_ATTRIBUTE":
            # What a property reads is guarded where it is traced.
            if not isinstance(getattr(type(value), name := given["name"], None), property):
                yield Guard(
                    path, "has attribute" if hasattr(value, name) else "lacks attribute", name
                )
        elif kind == "TENSOR_HISTORY":
            answer = self.values[path := (*path, f"{{0}}.{given['name']}")]
            is_plain = answer is None or type(answer) is bool
            yield Guard(path, "equals", answer) if is_plain else Guard(path, "not None", None)
        elif kind == "HASATTR":
            present = hasattr(value, given["attr"])
            yield Guard(path, "has attribute" if present else "lacks attribute", given["attr"])
        elif kind in ("NOT_NONE_MATCH", "WEAKREF_ALIVE"):
            yield Guard(path, "not None", None)
        elif kind == "DUPLICATE_INPUT":
            if self.values[other := self.path(given["source_b"])] is value:
                yield Guard(path, "same", other)
        elif kind == "TENSOR_MATCH" and not value.is_nested:
            yield from self._tensor(guard, path, value)
        else:
            raise Foreign

    def _function(self, path: Path, value: Any) -> Iterator[Guard]:
        """Two closures are one function if they have the same code and hold the same things."""
        if type(value) is not types.FunctionType:
            yield Guard(path, "is", Identity(value))
            return
        held = [
            ("{0}.__code__",),
            *(("{0}.__defaults__", f"{{0}}[{i}]") for i in range(len(value.__defaults__ or ()))),
            *(("{0}.__kwdefaults__", f"{{0}}[{name!r}]") for name in value.__kwdefaults__ or ()),
            *(
                ("{0}.__closure__", f"{{0}}[{i}]", "{0}.cell_contents")
                for i, cell in enumerate(value.__closure__ or ())
                if cell != types.CellType()
            ),
        ]
        for steps in held:
            each = self.values[where := (*path, *steps)]
            if type(each) in (bool, int, float, str, types.NoneType):
                yield Guard(where, "equals", each)
            else:
                yield Guard(where, "is", Identity(each))

    def _keys(self, path: Path, value: Any) -> Guard:
        """Always in order: Dynamo forgets that the order of a ``**mapping`` can be seen."""
        keys = keys_of(value)
        return Guard(
            path, "keys", [k if type(k) in (*_PLAIN_KEYS, bool) else Identity(k) for k in keys]
        )

    def _tensor(self, guard: Any, path: Path, value: torch.Tensor) -> Iterator[Guard]:
        if dynamo.match_on_id(guard):
            yield Guard(path, "is", Identity(value))
        kind = TensorKind(*tensor_facts(value))
        traced = self._output.input_source_to_sizes_strides.get(guard.originating_source)
        shape, strides = (traced["size"], traced["stride"]) if traced else kind[6:]
        strides = _fixed(strides) if kind.strides else ()
        yield Guard(path, "type", Identity(type(value)))
        yield Guard(path, "tensor", kind._replace(shape=_fixed(shape), strides=strides))


def _fixed(sizes: Iterable[Any]) -> tuple[int | None, ...]:
    return tuple(
        size if type(size) is int else int(size.node.expr) if size.node.expr.is_number else None
        for size in sizes
    )


def in_order(guards: Iterable[Guard]) -> list[Guard]:
    """Each guard once, shorter paths first, and a value's type before anything else about it."""
    unique = {(g.path, g.kind, None if g.kind in _ONE_PER_PATH else g.expected): g for g in guards}
    return sorted(unique.values(), key=lambda g: (len(g.path), g.kind != "type"))
