"""Inductor's stages, its C++ toolchain, and what its generated code calls."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C import _DisableAutocast as DisableAutocast
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext as TracingContext
    from torch._guards import tracing as tracing
    from torch._inductor import config as config
    from torch._inductor.async_compile import AsyncCompile as AsyncCompile
    from torch._inductor.async_compile import maybe_warm_pool as start_workers
    from torch._inductor.codecache import CodeCacheFuture as CodeCacheFuture
    from torch._inductor.codecache import _load_triton_kernel_from_source as triton_kernel
    from torch._inductor.codecache import _precompile_header as precompile_header
    from torch._inductor.codegen import cpp as cpp_codegen
    from torch._inductor.codegen.common import custom_backend_passes as custom_backend_passes
    from torch._inductor.compile_fx import _recursive_joint_graph_passes as joint_passes
    from torch._inductor.compile_fx import _recursive_post_grad_passes as post_grad_passes
    from torch._inductor.compile_fx import (
        _recursive_record_original_output_strides as record_strides,
    )
    from torch._inductor.compile_fx import compile_fx_inner as compile_fx_inner
    from torch._inductor.compile_fx import fake_tensor_prop as fake_tensor_prop
    from torch._inductor.cpp_builder import CppBuilder as CppBuilder
    from torch._inductor.cpp_builder import CppTorchDeviceOptions as CppOptions
    from torch._inductor.debug import DebugContext as DebugContext
    from torch._inductor.decomposition import select_decomp_table as decompositions
    from torch._inductor.exc import CppCompileError as CppCompileError
    from torch._inductor.fx_passes.post_grad import view_to_reshape as view_to_reshape
    from torch._inductor.graph import GraphLowering as GraphLowering
    from torch._inductor.ir import ExternKernel as ExternKernel
    from torch._inductor.lowering import constrain_to_fx_strides as constrain_to_fx_strides
    from torch._inductor.lowering import fallback_handler as fallback_handler
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir as default_cache_dir
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir as triton_cache_dir
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key as triton_folder_name
    from torch._inductor.select_algorithm import extern_kernels as extern_kernels
    from torch._inductor.virtualized import V as V
    from torch.fx._lazy_graph_module import _use_lazy_graph_module as lazy_graph_modules
    from torch.fx.experimental.proxy_tensor import make_fx as make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv

_find = lazy_names(
    globals(),
    {
        "compile_fx": "torch._inductor.compile_fx:compile_fx",
        "pick_vec_isa": "torch._inductor.cpu_vec_isa:pick_vec_isa",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
