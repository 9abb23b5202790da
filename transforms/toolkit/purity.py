"""Whether a torch-level node does nothing but compute its value."""

import torch
from torch.fx import Node

from torchquilt.regions.effects import is_op, is_ordered, written_by
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.spelling import is_torch_op, node_name, overloads, spelling_of

#: They write to running statistics, though neither name nor schema says so.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "native_batch_norm", "setitem", "backward")


def is_pure(node: Node) -> bool:
    """Whether ``node`` is known to write nothing, draw nothing and change no mode."""
    if node.op in ("placeholder", "get_attr"):
        return True
    if is_op(node.target):
        return not written_by(node) and not is_ordered(node)
    if not node_name(node) or value_of(node) is None:
        return False
    if node.op == "call_function" and not is_torch_op(node.target):
        return False
    name, arguments, _ = spelling_of(node)
    if name == "batch_norm" and arguments.get("train") is False:
        return True
    if name.startswith("_") or name.endswith("_") or name in _QUIET_WRITERS:
        return False
    if arguments.get("out") is not None or arguments.get("max_norm") is not None:
        return False
    if arguments.get("train") is False or arguments.get("dropout_p") == 0:
        return True
    ops = overloads(name, node.target)
    if not ops:
        return node.op == "call_method" or node.target.__module__ in ("_operator", "builtins")
    random = torch.Tag.nondeterministic_seeded
    return all(op.namespace == "aten" and random not in op.tags for op in ops)
