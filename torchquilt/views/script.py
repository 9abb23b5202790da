"""A script that runs one region alone, as ATen ops, with torch and without torchquilt."""

import io
import math
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from torchquilt._compat import core, views
from torchquilt._compat.fields import function_of
from torchquilt.regions.effects import is_op
from torchquilt.regions.port import Port
from torchquilt.regions.region import Region
from torchquilt.views.wording import printable

_HEAD = '''\
"""Runs {name} alone, as ATen ops, on made-up inputs with the traced shapes and strides."""

import time
from pathlib import Path
from pkgutil import resolve_name
from types import MethodType, SimpleNamespace

import torch
'''

_TAIL = """
def tensor(shape, strides, dtype, device):
    extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
    flat = torch.zeros(extent)  # zero is a valid index into anything
    if dtype.is_floating_point or dtype.is_complex:
        flat.uniform_(0.01, 0.1)
    return flat.to(device, dtype).as_strided(shape, strides)


def inputs():
    torch.manual_seed(0)
    return [
{inputs}
    ]


if __name__ == "__main__":
    args = inputs()
    start = time.perf_counter()
    results = region(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{name} ran in {{(time.perf_counter() - start) * 1000:.2f}} ms")
    for result in results:
        print(*((result.dtype, list(result.shape)) if torch.is_tensor(result) else (result,)))
"""


class Script:
    """The script for a region, and the tensor constants that it reads from a file beside it."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._imports: dict[str, None] = {}
        self._constants: dict[str, torch.Tensor] = {}
        self._body = list(self._define("region", region.graph_module))

    def constants(self) -> bytes | None:
        """The contents of the constants' file, or None if the region needs none."""
        if not self._constants:
            return None
        buffer = io.BytesIO()
        with core.disable_current_modes():
            torch.save(self._constants, buffer)
        return buffer.getvalue()

    def source(self, constants_file: str | None) -> str:
        """The script's text."""
        name = self._region.name
        setup = sorted(self._imports, key=lambda line: not line.startswith("import"))
        if constants_file:
            setup.append(f"constants = torch.load(Path(__file__).with_name({constants_file!r}))")
        inputs = "\n".join(
            f"        {_example(port)},  # {printable(port.name)}" for port in self._region.inputs
        )
        tail = _TAIL.format(name=name, inputs=inputs)
        return "\n".join([_HEAD.format(name=name), *setup, *self._body, tail])

    def _define(self, name: str, module: GraphModule) -> Iterator[str]:
        """Statements that bind ``name`` to a function that does what ``module`` does."""
        attributes = {}
        for index, node in enumerate(module.graph.nodes):
            if node.op == "get_attr":
                value, key = operator.attrgetter(node.target)(module), f"{name}_{index}"
                if isinstance(value, GraphModule):
                    yield from self._define(key, value)
                elif isinstance(value, torch.Tensor) and not isinstance(value, core.FakeTensor):
                    self._constants[key], key = value, f"constants[{key!r}]"
                else:
                    key = "None"
                    yield f"# Set {printable(node.target)} yourself: it is no plain tensor."
                attributes[node.target] = key
            elif is_op(node.target) and node.target.namespace not in ("aten", "prims"):
                self._imports[_registration(node.target)] = None
        code = module.graph.python_code("self")
        for alias, value in code.globals.items():
            if alias != "torch" and any(f"{alias}{end}" in code.src for end in ".(,)]; "):
                self._imports[f"{alias} = {_spelled(value)}"] = None
        yield f"\n\n{code.src.strip()}\n\n"
        owner = ", ".join(f"{target!r}: {key}" for target, key in attributes.items())
        yield f"{name} = MethodType(forward, SimpleNamespace(**{{{owner}}}))\n"


def _registration(op: Any) -> str:
    """The import that defines a custom op, where torch knows it."""
    definition = views.find_custom_op(op)
    module = getattr(definition and function_of(definition), "__module__", None) or "__main__"
    if module != "__main__" and all(map(str.isidentifier, module.split("."))):
        return f"import {module}  # defines {printable(op)}"
    return f"# Import whatever defines {printable(op)} here."


def _spelled(value: Any) -> str:
    """An expression for a global of generated code."""
    if isinstance(value, float):
        return f"float({str(value)!r})"
    if isinstance(value, types.ModuleType):
        return f"resolve_name({value.__name__!r})"
    path = f"{getattr(value, '__module__', None)}:{getattr(value, '__qualname__', None)}"
    return f"resolve_name({path!r})"


def _number(value: Any) -> Any:
    """The value that a dynamic size had when it was traced."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 2 if value.node.hint is None else value.node.hint
    return value


def _example(port: Port) -> str:
    value = port.node.meta.get("val") if port.node else None
    if not isinstance(value, torch.Tensor):
        number = _number(value)
        if isinstance(number, float) and not math.isfinite(number):
            return _spelled(number)
        return repr(number) if isinstance(number, int | float) else "None"
    shape = list(map(_number, value.shape))
    if value.layout is not torch.strided:
        zeros = f"torch.zeros({shape}, dtype={value.dtype}, device={str(value.device)!r})"
        return f"{zeros}.to_sparse(layout={value.layout})"
    strides = list(map(_number, value.stride()))
    return f"tensor({shape}, {strides}, {value.dtype}, {str(value.device)!r})"
