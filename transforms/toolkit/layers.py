"""Which layers and weights the passes on weights may touch. Only the public toolkit is used."""

from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.derive import is_weight
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure

_RESHAPES = (
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_"),
)


def find_plain(program: Program, *ops: Any, module: Any = ()) -> list[Node]:
    """``find_nodes``, without the calls whose traced values do not tell the whole truth.

    A value may have been reshaped in place since, or carry a batch or a tangent of ``torch.func``.
    """
    found = find_nodes(program, *ops, module=module)
    if find_nodes(program, "_make_dual"):
        return []
    reshaped = {id(value_of(node)) for node in find_nodes(program, *_RESHAPES)}

    def is_plain(value: Any) -> bool:
        return not isinstance(value, torch.Tensor) or not (id(value) in reshaped or _wraps(value))

    return [n for n in found if all(is_plain(value_of(each)) for each in (n, *n.all_input_nodes))]


def is_fixed(node: Any) -> bool:
    """Whether ``node`` is a weight that the graph neither writes to nor takes a view of."""

    def only_reads(user: Node) -> bool:
        result = value_of(user)
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or _wraps(result):
            return False
        return result.untyped_storage() is not value_of(node).untyped_storage() and is_pure(user)

    return is_weight(node) and all(map(only_reads, node.users))


def _wraps(value: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(value) is not value
