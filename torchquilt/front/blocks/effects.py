"""The effects of a block that each of its calls can repeat. Any other one is refused.

They are: making fresh tensors, drawing random numbers, checking a value, making objects that do
not outlive the call, and changing a mode or a constant attribute and then putting it back.
"""

from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule

from torchquilt._compat import core, dynamo
from torchquilt._compat.fields import identity_of, version_of
from torchquilt.front.blocks.arguments import is_static_tensor
from torchquilt.front.blocks.op import Layout
from torchquilt.front.blocks.refusal import Refused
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


def check_python_effects(output: Any, writes: Writes, uses: Uses) -> None:
    """Refuse what Dynamo would do in bytecode around the graph. Call it before Dynamo ends."""
    effects = output.side_effects
    asked = {name for variable, name in uses.asked if variable is not None and is_tensor(variable)}
    if effects.tensor_hooks or output.backward_state or not asked.isdisjoint(_ON_AUTOGRAD):
        raise Refused("it puts a hook on a gradient")
    if any(map(is_tensor, effects.store_attr_mutations)) or {"requires_grad_", "detach_"} & asked:
        raise Refused("it sets an attribute of a tensor")
    if writes.changed or output.random_calls or dynamo.graph_inputs.has_user_objects():
        raise Refused("it changes Python state, such as an attribute, a list or a stream")
    if output.root_tx.debug_locals:
        raise Refused("it prints or logs")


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
        raise Refused("it changes an argument or a buffer in place")
    _check_calls(graph_module)
    return list(map(Layout.of, values))


def _check_calls(graph_module: GraphModule) -> None:
    """A call that gives no value is there for its effect."""
    calls: Counter[str] = Counter()
    grad_mode = torch.is_grad_enabled()
    for node in graph_module.graph.nodes:
        value = node.meta.get("example_value")
        if node.op.startswith("call") and not any(
            each is not None for each in core.pytree.tree_leaves(value)
        ):
            name = str(getattr(node.target, "__name__", node.target))
            calls[name] += 1
            grad_mode = node.args[0] if name == "_set_grad_enabled" else grad_mode
    if grad_mode != torch.is_grad_enabled():
        raise Refused("it leaves grad mode changed")
    paired = {name for pair in _PAIRS.items() if calls[pair[0]] == calls[pair[1]] for name in pair}
    for name in sorted(calls.keys() - {*_SCOPED, *paired, "_set_grad_enabled"}):
        if not name.startswith(_HARMLESS):
            raise Refused(f"it calls {name} for its effect")
