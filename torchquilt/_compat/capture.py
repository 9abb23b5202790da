"""Storages, addresses, sizes and CUDA's capture machinery."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch import _neg_view as neg_view
    from torch._C import DispatchKey as DispatchKey
    from torch._C import _cuda_beginAllocateCurrentThreadToPool as begin_allocate_to_pool
    from torch._C import _cuda_clearCublasWorkspaces as clear_cublas_workspaces
    from torch._C import _cuda_endAllocateToPool as end_allocate_to_pool
    from torch._C import _cuda_getCurrentRawStream as current_raw_stream
    from torch._C import _cuda_releasePool as release_pool
    from torch._C import _DisableAutocast as DisableAutocast
    from torch._C import _dispatch_keyset_full_after as keys_after
    from torch._C import _free_And_Remove_DeleterFn as free_and_remove_deleter
    from torch._C import _has_Standard_Deleter as has_standard_deleter
    from torch._C import _storage_Use_Count as storage_use_count
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node as is_cudagraph_unsafe
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP as SIZE_FUNCTIONS
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_unflatten as tree_unflatten
    from torch.utils._sympy.printers import PythonPrinter as PythonPrinter

_find = lazy_names(
    globals(),
    {
        "foreach_copy_": "torch:_foreach_copy_",
        "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
        "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
        "storage_from_pointer": "torch._C:_construct_storage_from_data_pointer",
    },
)

#: The names that a CPU build of torch lacks.
CUDA_ONLY = (
    *("begin_allocate_to_pool", "end_allocate_to_pool", "release_pool", "current_raw_stream"),
    *("clear_cublas_workspaces", "free_and_remove_deleter", "has_standard_deleter"),
)


def __getattr__(name: str) -> Any:
    return _find(name)
