"""torch's optimizers, and what Dynamo does about them and about gradients."""

import functools
import os
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from torchquilt._compat import lazy_names
from torchquilt._compat.engine import versions as versions

_find = lazy_names(globals(), {"Variable": "torch._dynamo.variables.optimizer:OptimizerVariable"})

#: The attributes of a leaf that hold its hooks.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: How the names begin under which a trace finds an optimizer's weights among its globals.
GLOBAL_NAME = "__optimizer"
_FOLDER = os.path.join(os.path.dirname(torch.optim.__file__), "")


def __getattr__(name: str) -> Any:
    return _find(name)


def is_optimizers_code(code: CodeType) -> bool:
    """Whether ``code`` is that of one of torch's optimizers or schedulers."""
    return code.co_filename.startswith(_FOLDER) and not code.co_filename.endswith("swa_utils.py")


@functools.cache
def step_code() -> CodeType:
    """The code that torch puts around the ``step`` of every optimizer."""
    return torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def has_own_step(optimizer: Any) -> bool:
    """Whether ``optimizer.step`` is torch's, or a scheduler's wrapper of that."""
    step = type(optimizer).step
    wrapper = vars(optimizer).get("step")
    if wrapper is not None and not (
        is_optimizers_code(getattr(wrapper, "__code__", has_own_step.__code__))
        and getattr(wrapper, "__wrapped__", None) is step
    ):
        return False
    return step.__code__ is step_code() and is_optimizers_code(step.__wrapped__.__code__)


def has_step_hooks(optimizer: Any) -> bool:
    """Whether anything is to be called around ``optimizer.step()``."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def note_step(optimizer: Any) -> None:
    """Tell a scheduler, as its wrapper would, that the optimizer has stepped."""
    if "step" in vars(optimizer):
        optimizer._opt_called = True


def first_count(weight: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Adam's count of steps for ``weight``, before the first."""
    wide = torch.get_default_dtype() is torch.float64 and not group["fused"]
    device = weight.device if group["capturable"] or group["fused"] else "cpu"
    return torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)


def add_one(counts: Sequence[Tensor]) -> None:
    """In place. On the CPU, a number would be made into a tensor for each."""
    if counts[0].is_cpu:
        torch._foreach_add_(list(counts), torch.ones((), device="cpu"), alpha=1.0)
    else:
        torch._foreach_add_(list(counts), 1)


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether ``leaf`` has a hook, or the node that adds to its ``.grad`` has one in Python."""
    if any(getattr(leaf, name) for name in GRADIENT_HOOKS):
        return True
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    for register in node.register_hook, node.register_prehook:
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


def has_checkpoint(graph: Graph) -> bool:
    """Whether Dynamo's ``graph`` has a part under activation checkpointing."""
    return any("activation_checkpoint" in getattr(n.target, "__name__", "") for n in graph.nodes)


def take_graph_from(output: Any) -> None:
    """Leave Dynamo a copy to write its bytecode from, so that the graph may gain inputs."""
    graph, output.graph = output.graph, Graph()
    output.graph.output(output.graph.graph_copy(graph, {}))
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)  # It holds the traced call's tensor.


def new_input(graph: Graph, name: str, value: Tensor) -> Node:
    """One more placeholder of Dynamo's ``graph``, for a value that no bytecode fetches."""
    node: Any = graph.placeholder(name)
    node.target, node._dynamo_source, node.meta["example_value"] = node.name, None, value
    return node  # type: ignore[no-any-return]


def name_by_other_sources(graph: Graph, output: Any) -> None:
    """Call a weight that was first reached through its optimizer by its place in the model."""
    others = {}
    for guard in output.guards:
        first = getattr(guard.create_fn, "keywords", {}).get("source_b")
        if first is not None and GLOBAL_NAME not in guard.name:
            others[first.name] = guard.originating_source
    node: Any
    for node in graph.find_nodes(op="placeholder"):
        if node._dynamo_source is not None and GLOBAL_NAME in node._dynamo_source.name:
            node._dynamo_source = others.get(node._dynamo_source.name, node._dynamo_source)
