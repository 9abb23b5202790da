"""Skip work in Inductor's code generation that cannot change what it generates."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from torchquilt._compat import inductor


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    """Both are undone on leaving, and neither changes a result for another thread meanwhile.

    A full garbage collection walks every object of torch and the model's library, and lowering
    sets off several. And Inductor asks ``sympy.simplify`` for the stride of each index, though
    in a linear index that is just a coefficient.
    """
    general, collecting = inductor.cpp_codegen.stride_at_vec_range, gc.isenabled()

    def stride(index: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        terms = index.as_coefficients_dict()
        if all(term.is_Symbol or term == 1 for term in terms):
            return index.coeff(variable)
        return general(index, variable, *args, **kwargs)

    gc.disable()
    inductor.cpp_codegen.stride_at_vec_range = stride
    try:
        yield
    finally:
        inductor.cpp_codegen.stride_at_vec_range = general
        if collecting:
            gc.enable()
