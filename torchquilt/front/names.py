"""The user's names for a traced graph's inputs and modules."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchquilt._compat.fields import dynamo_source_of
from torchquilt.guards.paths import MODEL
from torchquilt.guards.spelling import signature_of
from torchquilt.regions.port import NAME, ORIGIN, Origin

_SIMPLIFICATIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\.(?:_modules|_parameters|_buffers|__dict__)\[(['\"])(.*?)\1\]", r".\2"),
        (r"\.(?:_modules|_parameters|_buffers)\.", "."),
        (r"dict\.__getitem__\(([^(),]*), ([^(),]*)\)", r"\1[\2]"),
        (r"G\['__import_\w+'\]\.|module\('__main__'\)\.", ""),
        (r"module\('([\w.]+)'\)", r"\1"),
        (r"\b(?:L\['kwargs'\]|L|G)\[(['\"])(.*?)\1\]", r"\2"),
        (r"(?:getattr|object\.__getattribute__)\(([^(),]*), '([^']*)'\)", r"\1.\2"),
        (r"(^|\(| )\.(?=[^.])", r"\1"),
    )
]


def parameter_names(model: Any, *, keywords: bool = False) -> list[str]:
    """The names of the arguments that ``model`` takes by position, and perhaps by keyword."""
    if (signature := signature_of(model)) is None:
        return []
    return [
        p.name
        for p in signature.parameters.values()
        if p.kind <= p.POSITIONAL_OR_KEYWORD or (keywords and p.kind is p.KEYWORD_ONLY)
    ]


class Names:
    """Rewrites Dynamo's expressions, such as ``L['self']._modules['fc']``, as a user would."""

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        #: The start of an expression, and what to call it; "" for the model itself.
        self._prefixes = sorted(prefixes.items(), key=lambda item: -len(item[0]))

    @classmethod
    def of_call(cls, model: Any, local: Mapping[str, Any]) -> Names:
        """The names in one frame of ``model``: the outermost, or one after a graph break."""
        model = local[MODEL] if inspect.ismethod(local.get(MODEL)) else model
        is_module = isinstance(model, torch.nn.Module)
        if MODEL not in local:
            paths = (
                {id(module): path for path, module in model.named_modules()} if is_module else {}
            )
            return cls({f"L[{k!r}]": paths[id(v)] for k, v in local.items() if id(v) in paths})
        root = f"L[{MODEL!r}]"
        prefixes = {f"L['args'][{i}]": name for i, name in enumerate(parameter_names(model))}
        prefixes[root] = "" if is_module else getattr(model, "__name__", "function")
        prefixes[f"{root}.__self__"] = ""
        for i, name in enumerate(model.__code__.co_freevars if inspect.isfunction(model) else ()):
            prefixes[f"{root}.__closure__[{i}].cell_contents"] = name
        return cls(prefixes)

    def __call__(self, expression: str) -> str:
        for prefix, name in self._prefixes:
            expression = expression.replace(prefix, name)
        for pattern, replacement in _SIMPLIFICATIONS:
            while (simpler := pattern.sub(replacement, expression)) != expression:
                expression = simpler
        return expression

    def label(self, graph_module: GraphModule, inputs: Sequence[Any]) -> None:
        """Name the placeholders, say where each comes from, and tidy the module paths."""
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        for node, value in zip(placeholders, inputs, strict=True):
            source = dynamo_source_of(node)
            expression = source.name if source else node.name
            node.meta[NAME] = self(expression)
            node.meta[ORIGIN] = _origin(expression, value)
        paths: dict[str, str] = {}
        for node in graph_module.graph.nodes:
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {
                    key: (paths.get(path) or paths.setdefault(path, self(path)), kind)
                    for key, (path, kind) in stack.items()
                }


def _origin(expression: str, value: Any) -> Origin:
    if isinstance(value, torch.nn.Parameter):
        return Origin.PARAMETER
    is_buffer = isinstance(value, torch.Tensor) and "_buffers" in expression
    return Origin.BUFFER if is_buffer else Origin.ARGUMENT
