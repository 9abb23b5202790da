"""The effects of a block that each of its calls can repeat. Any other one is refused.

They are: making fresh tensors, drawing random numbers, checking a value, making objects that do
not outlive the call, and changing a mode or a constant attribute and then putting it back.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import core, dynamo
from torchquilt._compat.fields import identity_of, version_of
from torchquilt.front.blocks.arguments import is_argument, is_static_tensor
from torchquilt.front.blocks.op import Layout
from torchquilt.front.blocks.refusal import NeedsItsCaller, Refused
from torchquilt.front.blocks.uses import Uses, is_tensor
from torchquilt.front.blocks.writes import Writes
from torchquilt.regions.program import results_of

#: Calls that give no value, and change nothing but a tensor. Tensors are checked by their versions.
_HARMLESS = ("setitem", "getitem", "_assert", "_check", "_foreach_", "sym_constrain", "_log_api")
#: Calls that enter a mode, and those that leave it again.
_PAIRS = {
    "_enter_autocast": "_exit_autocast",
    "_enter_inference_mode": "_exit_inference_mode",
    "autocast_increment_nesting": "autocast_decrement_nesting",
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
}
#: Calls that set a mode, which Dynamo writes only for a ``with`` block.
_SCOPED = ("_sdpa_kernel", "_backend_from_string", "lazy_load_decompositions")
_ON_AUTOGRAD = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward")
PUT_ASIDE = "it puts a hook on a gradient, prints, or draws from Python's generator"


def effects_so_far(output: Any) -> tuple[int, ...]:
    """How many hooks on gradients, draws of Python's and prints Dynamo has put aside."""
    hooks = output.side_effects.tensor_hooks, output.backward_state
    return tuple(map(len, (*hooks, output.random_calls, output.root_tx.debug_locals)))


def check_tensor_effects(uses: Uses) -> None:
    """Refuse a change to how autograd treats a tensor."""
    asked = {name for variable, name in uses.asked if variable is not None and is_tensor(variable)}
    if not asked.isdisjoint(_ON_AUTOGRAD):
        raise Refused("it puts a hook on a gradient")
    if {"requires_grad_", "detach_"} & asked:
        raise Refused("it sets an attribute of a tensor")


def check_python_effects(output: Any, writes: Writes, uses: Uses) -> None:
    """Refuse what Dynamo would do in bytecode around the graph. Call it before Dynamo ends."""
    check_tensor_effects(uses)
    if any(effects_so_far(output)):
        raise Refused(PUT_ASIDE)
    if any(map(is_tensor, output.side_effects.store_attr_mutations)):
        raise Refused("it sets an attribute of a tensor")
    if writes.changed or dynamo.graph_inputs.has_user_objects():
        are_given = all(is_argument(variable) for variable in writes.changed.values())
        refusal = NeedsItsCaller if are_given else Refused
        raise refusal("it changes Python state, such as an attribute, a list or a stream")


def checked_outputs(graph_module: GraphModule) -> list[Layout]:
    """The layouts of the graph's results, if to make those is all that the graph does."""
    graph = graph_module.graph
    given = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    values = [node.meta["example_value"] for node in results_of(graph)]
    if not all(is_static_tensor(value) for value in values):
        raise Refused("the size of a result depends on data")
    memory = [identity_of(value.untyped_storage()) for value in values]
    if len({*memory} - {identity_of(value.untyped_storage()) for value in given}) < len(values):
        raise Refused("it returns a view of an input, or of another result")
    if any(version_of(value) for value in given):
        refusal = Refused if torch.is_grad_enabled() else NeedsItsCaller
        raise refusal("it changes an argument or a buffer in place")
    check_calls(graph.nodes, torch.is_grad_enabled())
    return list(map(Layout.of, values))


def check_calls(nodes: Iterable[Node], grad: bool) -> bool:
    """Refuse an unknown call that is there for its effect. Return whether any changes a mode."""
    calls: Counter[str] = Counter()
    grad_mode: Any = grad
    for node in nodes:
        value = node.meta.get("example_value")
        if node.op.startswith("call") and not any(
            each is not None for each in core.pytree.tree_leaves(value)
        ):
            name = str(getattr(node.target, "__name__", node.target))
            calls[name] += 1
            grad_mode = node.args[0] if name == "_set_grad_enabled" else grad_mode
    if grad_mode != grad:
        raise Refused("it leaves grad mode changed")
    paired = {name for pair in _PAIRS.items() if calls[pair[0]] == calls[pair[1]] for name in pair}
    for name in sorted(calls.keys() - {*_SCOPED, *paired, "_set_grad_enabled"}):
        if not name.startswith(_HARMLESS):
            raise Refused(f"it calls {name} for its effect")
    return not all(name.startswith(_HARMLESS) for name in calls)
