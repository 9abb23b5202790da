"""The user's names for a traced graph's inputs and modules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchquilt.regions.port import NAME, ORIGIN, Origin

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\[(['\"])(.*?)\1\]")
_ROOT = re.compile(r"\b[LG]\[(['\"])(.*?)\1\]")
_GETATTR = re.compile(r"getattr\(([^(),]*), '([^']*)'\)")


class Names:
    """Rewrites Dynamo's expressions, such as ``L['self']._modules['fc']``, as a user would."""

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        #: The start of an expression, and what to call it; "" for the model itself.
        self._prefixes = sorted(prefixes.items(), key=lambda item: -len(item[0]))

    def __call__(self, expression: str) -> str:
        for prefix, name in self._prefixes:
            expression = expression.replace(prefix, name)
        expression = _ROOT.sub(r"\2", _MEMBER.sub(r".\2", expression))
        while (simpler := _GETATTR.sub(r"\1.\2", expression)) != expression:
            expression = simpler
        return re.sub(r"(^|\()\.", r"\1", expression)

    def label(self, graph_module: GraphModule, inputs: Sequence[Any]) -> None:
        """Name the placeholders, say where each comes from, and tidy the module paths."""
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        for node, value in zip(placeholders, inputs, strict=True):
            source = getattr(node.meta.get("grapharg"), "source", None)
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
    is_buffer = isinstance(value, torch.Tensor) and "._buffers[" in expression
    return Origin.BUFFER if is_buffer else Origin.ARGUMENT
