"""Find nodes by the op that they call or the module that they ran in."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core, passes
from torchquilt._compat.fields import can_decompose
from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.source import ModuleCall, ModuleChoice, modules_of
from torchquilt.transforms.toolkit import selections
from torchquilt.transforms.toolkit.spelling import check_ops, node_name, op_name


def find_nodes(
    where: Program | Region, *ops: Any, module: ModuleChoice | Sequence[ModuleChoice] = ()
) -> list[Node]:
    """The nodes that call one of ``ops``, however spelled, inside a ``module``; in order.

    A module is a class, a class's name, or a path such as ``"layers.*.mlp"``. Leave out either
    to choose by the other alone. After autograd, an op that torch has lowered to others, such as
    ``F.linear``, finds the nodes that it became. A pass whose choice of ``module`` finds nothing
    in any program gives a warning.
    """
    modules = [module] if isinstance(module, type | str) else list(module)
    if ops:
        check_ops("find_nodes", ops)
    if modules:
        check_modules("find_nodes", modules)
    chosen = OpChoice(ops)
    nodes = where.nodes if isinstance(where, Region) else where.graph_module.graph.nodes
    calling = [
        node
        for node in nodes
        if node_name(node) and (not ops or chosen.calls(node) or chosen.lowered_call(node))
    ]
    found = [node for node in calling if not modules or module_call(node, modules)]
    if modules and isinstance(where, Program):
        what = " or ".join(map(op_name, ops)) or "op"
        names = [getattr(each, "__name__", str(each)) for each in modules]
        miss = None if found else functools.partial(_miss, what, names, calling)
        selections.note(where, f"{what} in {' or '.join(map(repr, names))}", miss)
    return found


def _miss(what: str, names: Sequence[str], calling: Sequence[Node]) -> tuple[float, str]:
    calls = dict.fromkeys(call for node in calling for call in modules_of(node))
    likeness, name = selections.nearest_module(names, calls)
    if not name:
        return likeness, f"No submodule has any {what}."
    return likeness, f"The nearest module{f' with {what}' * (what != 'op')} is {name!r}."


class OpChoice:
    """A set of ops to look for."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self._overloads = {op for op in ops if isinstance(op, core.OpOverload)}
        self._names = {op_name(op) for op in ops if op not in self._overloads}
        self._any_names = set(map(op_name, ops))
        self._lowered = {op_name(op) for op in ops if _is_lowered(op)}

    def calls(self, node: Node) -> bool:
        """Whether ``node`` itself calls one of the ops."""
        if not isinstance(node.target, core.OpOverload):
            return node_name(node) in self._any_names
        return node.target in self._overloads or node_name(node) in self._names

    def lowered_call(self, node: Node) -> str | None:
        """The name of the torch-level call of one of the ops that an ATen node is a part of."""
        stack = node.meta.get("source_fn_stack")
        if not stack or "example_value" in node.meta or "fwd_nn_module_stack" in node.meta:
            return None
        name, op = stack[-1]
        return str(name) if op_name(op) in self._lowered else None


def _is_lowered(op: Any) -> bool:
    """Whether ``op`` may be gone from an ATen graph, as all but ATen's own kernels may."""
    if isinstance(op, core.OpOverloadPacket):
        overloads = (getattr(op, name) for name in op.overloads() if "name" not in name)
        return any(_is_lowered(each) for each in overloads if passes.has_kernel(each.name()))
    return not isinstance(op, core.OpOverload) or bool(can_decompose(op))


def check_modules(owner: str, modules: Sequence[Any]) -> None:
    """Refuse what cannot name a module."""
    for module in modules or [None]:
        if not isinstance(module, str) and not (
            isinstance(module, type) and issubclass(module, torch.nn.Module)
        ):
            got = f"an instance of {type(module).__name__}" if modules else "none"
            raise QuiltError(
                f"{owner} takes module classes, their names, or paths such as 'layers.*.mlp', "
                f"and got {got}."
            )


def module_call(node: Node, modules: Sequence[ModuleChoice]) -> ModuleCall | None:
    """The innermost call of one of ``modules`` that ``node`` ran in."""
    calls = reversed(modules_of(node))
    return next((call for call in calls if call.is_one_of(modules)), None)
