"""Storages, addresses, sizes and CUDA's capture machinery."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "DisableAutocast": "torch._C:_DisableAutocast",
        "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
        "SIZE_FUNCTIONS": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
        "DispatchKey": "torch._C:DispatchKey",
        "begin_allocate_to_pool": "torch._C:_cuda_beginAllocateCurrentThreadToPool",
        "clear_cublas_workspaces": "torch._C:_cuda_clearCublasWorkspaces",
        "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
        "end_allocate_to_pool": "torch._C:_cuda_endAllocateToPool",
        "foreach_copy_": "torch:_foreach_copy_",
        "free_and_remove_deleter": "torch._C:_free_And_Remove_DeleterFn",
        "has_standard_deleter": "torch._C:_has_Standard_Deleter",
        "is_cudagraph_unsafe": "torch._inductor.utils:is_cudagraph_unsafe_fx_node",
        "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
        "keys_after": "torch._C:_dispatch_keyset_full_after",
        "neg_view": "torch:_neg_view",
        "release_pool": "torch._C:_cuda_releasePool",
        "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
        "storage_from_pointer": "torch._C:_construct_storage_from_data_pointer",
        "storage_use_count": "torch._C:_storage_Use_Count",
        "tree_flatten": "torch.utils._pytree:tree_flatten",
        "tree_leaves": "torch.utils._pytree:tree_leaves",
        "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    },
)

#: The names that a CPU build of torch lacks.
CUDA_ONLY = (
    *("begin_allocate_to_pool", "end_allocate_to_pool", "release_pool", "current_raw_stream"),
    *("clear_cublas_workspaces", "free_and_remove_deleter", "has_standard_deleter"),
)


def __getattr__(name: str) -> Any:
    return _find(name)
