"""Storages, addresses, sizes and CUDA's capture machinery."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "DisableAutocast": "torch._C:_DisableAutocast",
        "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
        "SIZE_FUNCTIONS": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
        "clear_cublas_workspaces": "torch._C:_cuda_clearCublasWorkspaces",
        "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
        "foreach_copy_": "torch:_foreach_copy_",
        "is_cudagraph_unsafe": "torch._inductor.utils:is_cudagraph_unsafe_fx_node",
        "neg_view": "torch:_neg_view",
        "storage_use_count": "torch._C:_storage_Use_Count",
    },
)

#: The names that a CPU build of torch lacks.
CUDA_ONLY = ("clear_cublas_workspaces", "current_raw_stream")


def __getattr__(name: str) -> Any:
    return _find(name)
