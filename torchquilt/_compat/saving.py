"""What it takes to store a lowered graph, and to build it again."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C import _DisableAutocast as DisableAutocast
    from torch._C import _is_any_autocast_enabled as any_autocast
    from torch._functorch._aot_autograd import graph_compile as graph_compile
    from torch._library.custom_ops import OPDEFS as CUSTOM_OPS
    from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
    from torch.fx.experimental.sym_node import SymNode as SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
    from torch.utils._sympy import functions as size_functions
    from torch.utils._sympy.numbers import int_oo as int_oo
    from torch.utils._sympy.value_ranges import ValueRanges as ValueRanges

_find = lazy_names(
    globals(),
    {
        "EffectTokensWrapper": (
            "torch._functorch._aot_autograd.runtime_wrappers:EffectTokensWrapper"
        ),
        "sympy": "sympy",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
