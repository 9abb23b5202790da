"""Keep ``requires_grad_()`` on a computed tensor in the graph, where nobody can read its ``.grad``.

transformers does that to the embeddings of a frozen model that it checkpoints. Dynamo would break
the graph there, and so at each of the calls around it.
"""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import autograd, core, dynamo
from torchquilt.front.blocks.op import Site

_WATCHERS = frozenset({"grad", "backward", "register_hook", "retain_grad"})


class SeenLeaf(Exception):
    """The graph would not do for such a leaf all that eager does."""


class NewLeaves:
    """The tensors that one frame computes without a history, and then asks gradients for."""

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._is_allowed = True
        self._output: Any = None
        self._nodes: list[Node] = []

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """For the length of one trace, under the compile lock."""
        kind = dynamo.variables.TensorVariable
        dynamos = kind.method_requires_grad_

        def requires_grad_(variable: Any, tx: Any, requires_grad: Any = True) -> Any:
            is_on = requires_grad is True or requires_grad.as_python_constant() is True
            if not (is_on and self._takes(variable, tx.output)):
                return dynamos(variable, tx, requires_grad)
            if tx.output is not self._output:
                self._output, self._nodes = tx.output, []
            proxy = variable.as_proxy()
            made = tx.output.create_proxy("call_method", "requires_grad_", (proxy,), {})
            made.node.meta["example_value"] = _value(proxy.node).requires_grad_()
            variable.requires_grad = True
            self._nodes.append(proxy.node)
            return variable

        self._output, self._nodes = None, []
        with dynamo.replaced(kind, "method_requires_grad_", requires_grad_):
            yield

    def check(self, graph_module: GraphModule, inputs: Sequence[Any], has_step: bool) -> None:
        """Raise ``SeenLeaf`` unless the graph may leave the new leaves' gradients out."""
        if self._output is not dynamo.current_output():
            return
        graph = graph_module.graph
        results = _tensors(graph.output_node().all_input_nodes)
        given = _tensors(graph.find_nodes(op="placeholder"))
        leaves = _tensors(self._nodes)
        has_backward = any(getattr(each, "requires_grad", False) for each in inputs)
        if (
            has_step
            or self._output.side_effects.tensor_hooks
            or self._output.backward_state
            or any(core.is_alias_of(leaf, each) for leaf in leaves for each in (*results, *given))
            or (not has_backward and any(each.requires_grad for each in (*results, *given)))
            or any(map(_may_watch, _nodes_in(graph_module)))
        ):
            raise SeenLeaf

    def retreat(self) -> bool:
        """After a failed trace: leave such calls to Dynamo. False if it had none."""
        self._is_allowed &= not self._nodes
        return bool(self._nodes)

    def _takes(self, variable: Any, output: Any) -> bool:
        value = _value(variable.as_proxy().node)
        return bool(
            self._is_allowed
            and output.root_tx.f_code is self._code
            and output.is_root_tracer()
            and not variable.source
            and value.is_floating_point()
            and not (value.requires_grad or value.is_inference())
            and not dynamo.functorch_depth()
            # A function that goes on to take a gradient would only be traced twice.
            and _WATCHERS.isdisjoint(output.current_tx.f_code.co_names)
        )


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _tensors(nodes: Sequence[Node]) -> list[torch.Tensor]:
    values = core.pytree.tree_leaves(list(map(_value, nodes)))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _nodes_in(graph_module: GraphModule) -> Iterator[Node]:
    for owner in graph_module.modules():
        for node in owner.graph.nodes if isinstance(owner, GraphModule) else ():
            if isinstance(node.target, Site):
                yield from _nodes_in(node.target.block.graph_module)
            else:
                yield node


def _may_watch(node: Node) -> bool:
    """Whether it takes a gradient, or its backward may do more than compute one."""
    if node.op != "call_function":
        return node.op == "call_method" and node.target in _WATCHERS
    home = getattr(node.target, "__module__", None) or "torch"
    if home.startswith("torch._ops."):
        return home != "torch._ops.aten"
    if node.target is autograd.function_apply or getattr(node.target, "__name__", "") in _WATCHERS:
        return True
    return home.partition(".")[0] not in ("torch", "_operator", "builtins", "math")
