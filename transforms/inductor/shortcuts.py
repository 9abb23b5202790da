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
        terms = index.as_coefficients_dict()
        if all(term.is_Symbol or term == 1 for term in terms):
            return index.coeff(variable)
        return general(index, variable, *args, **kwargs)

    with collector_paused(), dynamo.replaced(inductor.cpp_codegen, "stride_at_vec_range", stride):
        yield
