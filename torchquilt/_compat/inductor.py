"""Inductor's stages, its C++ toolchain, and what its generated code calls."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
        "CodeCacheFuture": "torch._inductor.codecache:CodeCacheFuture",
        "CppBuilder": "torch._inductor.cpp_builder:CppBuilder",
        "CppCompileError": "torch._inductor.exc:CppCompileError",
        "CppOptions": "torch._inductor.cpp_builder:CppTorchDeviceOptions",
        "DebugContext": "torch._inductor.debug:DebugContext",
        "DisableAutocast": "torch._C:_DisableAutocast",
        "ExternKernel": "torch._inductor.ir:ExternKernel",
        "GraphLowering": "torch._inductor.graph:GraphLowering",
        "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
        "TracingContext": "torch._guards:TracingContext",
        "V": "torch._inductor.virtualized:V",
        "autograd_config": "torch._functorch.config",
        "compile_fx": "torch._inductor.compile_fx:compile_fx",
        "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
        "config": "torch._inductor.config",
        "constrain_to_fx_strides": "torch._inductor.lowering:constrain_to_fx_strides",
        "cpp_codegen": "torch._inductor.codegen.cpp",
        "custom_backend_passes": "torch._inductor.codegen.common:custom_backend_passes",
        "decompositions": "torch._inductor.decomposition:select_decomp_table",
        "default_cache_dir": "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
        "extern_kernels": "torch._inductor.select_algorithm:extern_kernels",
        "fake_tensor_prop": "torch._inductor.compile_fx:fake_tensor_prop",
        "fallback_handler": "torch._inductor.lowering:fallback_handler",
        "joint_passes": "torch._inductor.compile_fx:_recursive_joint_graph_passes",
        "lazy_graph_modules": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
        "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
        "pick_vec_isa": "torch._inductor.cpu_vec_isa:pick_vec_isa",
        "post_grad_passes": "torch._inductor.compile_fx:_recursive_post_grad_passes",
        "precompile_header": "torch._inductor.codecache:_precompile_header",
        "record_strides": "torch._inductor.compile_fx:_recursive_record_original_output_strides",
        "start_workers": "torch._inductor.async_compile:maybe_warm_pool",
        "tracing": "torch._guards:tracing",
        "triton_cache_dir": "torch._inductor.runtime.cache_dir_utils:triton_cache_dir",
        "triton_folder_name": "torch._inductor.runtime.runtime_utils:triton_hash_to_path_key",
        "triton_kernel": "torch._inductor.codecache:_load_triton_kernel_from_source",
        "view_to_reshape": "torch._inductor.fx_passes.post_grad:view_to_reshape",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
