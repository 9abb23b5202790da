"""Skip work in Inductor's code generation that cannot change what it generates."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchquilt._compat import dynamo, inductor
from torchquilt.runners.collector import collector_paused


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    """Both are undone on leaving, and neither changes a result for another thread meanwhile.

    A full garbage collection walks every object of torch and the model's library, and lowering
    sets off several. And Inductor asks ``sympy.simplify`` for the stride of each index, though
    in a linear index that is just a coefficient.
    """
    general = inductor.cpp_codegen.stride_at_vec_range

    def stride(index: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        found = linear_stride(index, variable)
        return general(index, variable, *args, **kwargs) if found is None else found

    with collector_paused(), dynamo.replaced(inductor.cpp_codegen, "stride_at_vec_range", stride):
        yield


def linear_stride(index: Any, variable: Any) -> Any:
    """By how much ``index`` grows with ``variable``; None unless it is plainly linear in that."""
    import sympy  # type: ignore[import-untyped]

    if not isinstance(index, sympy.Expr):  # a comparison
        return None
    parts = (term.as_independent(variable, as_Add=False) for term in sympy.Add.make_args(index))
    varying = [(factor, rest) for factor, rest in parts if rest.has(variable)]
    if any(rest != variable for _, rest in varying):
        return None
    return sympy.Add(*(factor for factor, _ in varying))
