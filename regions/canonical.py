"""Text that stands for a value, the same in every process: what fingerprints and keys hash."""

import dataclasses
import enum
import functools
import hashlib
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import core

_PLAIN = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.SymInt, torch.SymFloat, torch.SymBool),
)
_MAX_DEPTH = 24
_PROCESS = uuid.uuid4().hex


def digest(text: str | bytes) -> str:
    """A 128-bit hash, in hexadecimal."""
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:32]


def dotted_name(value: Any) -> str:
    """The module and qualified name of a class or function."""
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value)}"


def code_digest(code: types.CodeType) -> str:
    """A hash of what ``code`` does. Its file, its lines and its comments do not count."""
    constants = [
        code_digest(value) if isinstance(value, types.CodeType) else canonical(value)
        for value in code.co_consts
    ]
    return digest(repr((code.co_code, constants, code.co_names, code.co_varnames)))


def canonical(value: Any, within: tuple[int, ...] = ()) -> str:
    """Equal for values that behave alike, by content and code and never by identity.

    A value that cannot be looked into gets text that matches nothing in another process.
    """
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, core.OpOverload | core.OpOverloadPacket | core.HigherOrderOperator):
        return str(value)
    if id(value) in within:
        return f"<cycle {within.index(id(value))}>"
    if len(within) > _MAX_DEPTH:
        return _opaque(value)
    inner = functools.partial(canonical, within=(*within, id(value)))
    match value:
        case torch.Tensor():
            return _tensor(value)
        case GraphModule():
            return digest("\n".join(node_lines(value, list(value.graph.nodes), [])))
        case tuple() | list():
            return f"[{', '.join(map(inner, value))}]"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(inner, value)))}}}"
        case dict():
            return f"{{{', '.join(f'{inner(k)}: {inner(v)}' for k, v in value.items())}}}"
        case slice():
            return f"slice{inner((value.start, value.stop, value.step))}"
        case types.ModuleType():
            return value.__name__
        case types.MethodType():
            return inner((value.__func__, value.__self__))
        case functools.partial():
            return inner((value.func, value.args, value.keywords))
        case types.FunctionType():
            return f"{dotted_name(value)}#{digest(inner(_function_parts(value)))}"
        case type():
            return f"{dotted_name(value)}#{_class_digest(value)}"
        case types.BuiltinFunctionType() | types.MethodDescriptorType():
            return dotted_name(value)
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
        return inner((type(value), fields))
    if getattr(value, "__dict__", None) is not None:
        return inner((type(value), vars(value)))
    return _opaque(value)


def node_lines(
    owner: torch.nn.Module, nodes: list[Node], inputs: list[Node], sized: Callable[[str], str] = str
) -> list[str]:
    """One line per input and node, with every name replaced by a position.

    ``sized`` rewrites each piece of text that may name a dynamic size, and no other.
    """

    def argument(value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _Position(sized(str(value)))
        return number[value] if isinstance(value, Node) else value

    number = {node: _Position(f"%{i}") for i, node in enumerate([*inputs, *nodes])}
    lines = [f"{number[node]} = input {sized(value_text(node.meta.get('val')))}" for node in inputs]
    for node in nodes:
        if node.op in ("get_attr", "call_module"):
            target = canonical(functools.reduce(getattr, str(node.target).split("."), owner))
        elif node.op == "placeholder":
            target = sized(value_text(node.meta.get("val")))
        else:
            target = canonical(node.target)
        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), argument)
        given = [*map(canonical, args), *(f"{k}={canonical(v)}" for k, v in sorted(kwargs.items()))]
        lines.append(f"{number[node]} = {target}({', '.join(given)})")
    return lines


def value_text(value: Any) -> str:
    """The dtype, shape, strides and device of a traced value."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(value_text, value))}]"
    if not isinstance(value, torch.Tensor):
        return str(value)
    strides: Any = value.layout
    if value.layout is torch.strided:
        # The stride of a dimension of size one is never used.
        pairs = zip(value.shape, value.stride(), strict=True)
        strides = [0 if type(size) is int and size == 1 else step for size, step in pairs]
    flags = " conj" * value.is_conj() + " neg" * value.is_neg()
    return f"{value.dtype}{list(value.shape)} strides {strides} on {value.device}{flags}"


class _Position(str):
    def __repr__(self) -> str:
        return str(self)


def _opaque(value: Any) -> str:
    return f"<{dotted_name(type(value))} {id(value):x} in {_PROCESS}>"


def _tensor(tensor: torch.Tensor) -> str:
    if isinstance(tensor, core.FakeTensor) or tensor.is_meta or tensor.layout is not torch.strided:
        return _opaque(tensor)
    with core.disable_current_modes():
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten().clone()
        data = flat.view(torch.uint8).numpy().tobytes()
    return f"{value_text(tensor)} #{digest(data)}"


def _function_parts(function: types.FunctionType) -> list[Any]:
    """The code, and the constants and helpers of its own module that the code names."""
    code = function.__code__
    if (function.__module__ or "").partition(".")[0] == "torch":
        return [code_digest(code)]
    named = {
        name: value
        for name in code.co_names
        if isinstance(value := function.__globals__.get(name), (*_PLAIN, tuple, frozenset))
        or (isinstance(value, types.FunctionType) and value.__module__ == function.__module__)
    }
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [code_digest(code), function.__defaults__, function.__kwdefaults__, cells, named]


def _class_digest(cls: type) -> str:
    members = [
        (
            name,
            code_digest(member.__code__)
            if isinstance(member, types.FunctionType)
            else repr(member),
        )
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in ("builtins", "torch")
        for name, member in vars(base).items()
        if isinstance(member, (types.FunctionType, *_PLAIN)) and name not in _BOOKKEEPING
    ]
    return digest(repr(members))


_BOOKKEEPING = ("__doc__", "__firstlineno__")
