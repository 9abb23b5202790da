"""What it takes to store a lowered graph, and to build it again."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "CUSTOM_OPS": "torch._library.custom_ops:OPDEFS",
        "DisableAutocast": "torch._C:_DisableAutocast",
        "EffectTokensWrapper": (
            "torch._functorch._aot_autograd.runtime_wrappers:EffectTokensWrapper"
        ),
        "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
        "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
        "SymNode": "torch.fx.experimental.sym_node:SymNode",
        "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
        "any_autocast": "torch._C:_is_any_autocast_enabled",
        "graph_compile": "torch._functorch._aot_autograd.graph_compile",
        "int_oo": "torch.utils._sympy.numbers:int_oo",
        "size_functions": "torch.utils._sympy.functions",
        "sympy": "sympy",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
