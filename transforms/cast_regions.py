"""The pass that runs chosen regions in a lower precision."""

import fnmatch
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.source import ModuleChoice
from torchquilt.transforms.toolkit.find import check_modules, find_nodes, module_call
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.transform import Stage

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution)


@dataclass(frozen=True, init=False, repr=False)
class CastRegions(PatternTransform):
    """Runs the matrix products and convolutions of ``chosen`` regions in ``dtype``.

    Choose by region name (``"g0.*.r1"``), or by module as for ``SplitByModule``; with no choice,
    every region. Sums, norms and the regions' ports keep their dtypes. It changes the numbers.
    """

    stage = Stage.PARTITION
    chosen: tuple[ModuleChoice, ...]
    dtype: torch.dtype

    def __init__(self, *chosen: ModuleChoice, dtype: torch.dtype | str = torch.bfloat16) -> None:
        found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if not isinstance(found, torch.dtype) or not found.is_floating_point:
            raise QuiltError(f"CastRegions takes a floating dtype, such as bfloat16, not {dtype}.")
        check_modules("CastRegions", chosen or ["*"])
        vars(self).update(chosen=chosen, dtype=found)

    def apply(self, program: Program) -> Program:
        products = [
            node
            for region in program.regions.values()
            for node in find_nodes(region, *_PRODUCTS)
            if self._is_chosen(region, node) and self._is_wider(node)
        ]
        for node in products:
            self._cast(program.graph_module.graph, node)
        cause = f"No product wider than {self.dtype} is there. Region names depend on earlier cuts."
        self.report(program, len(products), cause)
        return program

    def _is_chosen(self, region: Region, node: Node) -> bool:
        names = [each for each in self.chosen if isinstance(each, str)]
        by_name = any(fnmatch.fnmatchcase(region.name, name) for name in names)
        return by_name or not self.chosen or module_call(node, self.chosen) is not None

    def _is_wider(self, node: Node) -> bool:
        dtype = value_of(node).dtype
        return bool(dtype.is_floating_point and dtype.itemsize > self.dtype.itemsize)

    def _cast(self, graph: Graph, node: Node) -> None:
        def cast(arg: Node, dtype: torch.dtype = self.dtype) -> Node:
            return graph.call_function(_aten._to_copy.default, (arg,), {"dtype": dtype})

        op: Any = node.target
        with graph.inserting_before(node):
            args = torch.fx.map_arg(
                node.args, lambda a: cast(a) if torch.is_tensor(value_of(a)) else a
            )
            result = cast(graph.call_function(op, args, node.kwargs), value_of(node).dtype)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
