"""AOTAutograd."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "DisableAutocast": "torch._C:_DisableAutocast",
        "FunctionVariable": "torch._dynamo.variables.misc:AutogradFunctionVariable",
        "PlainAOTInput": "torch._functorch._aot_autograd.descriptors:PlainAOTInput",
        "PlainAOTOutput": "torch._functorch._aot_autograd.descriptors:PlainAOTOutput",
        "SubclassGetAttrAOTInput": (
            "torch._functorch._aot_autograd.descriptors:SubclassGetAttrAOTInput"
        ),
        "SubclassWrapper": (
            "torch._functorch._aot_autograd.runtime_wrappers:AOTDispatchSubclassWrapper"
        ),
        "aot_module_simplified": "torch._functorch.aot_autograd:aot_module_simplified",
        "TracingContext": "torch._guards:TracingContext",
        "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
        "config": "torch._functorch.config",
        "cse": "torch._functorch.compile_utils:fx_graph_cse",
        "forward_ad": "torch.autograd.forward_ad",
        "func_transforms": "torch._C._functorch:get_interpreter_stack",
        "func_unwrapped": "torch._C._functorch:get_unwrapped",
        "function_apply": "torch._functorch.autograd_function:autograd_function_apply",
        "graph_compile": "torch._functorch._aot_autograd.graph_compile",
        "inductor_config": "torch._inductor.config",
        "is_func_wrapper": "torch._C._functorch:is_functorch_wrapped_tensor",
        "is_zero_tensor": "torch:Tensor._is_zerotensor",
        "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
        "partitioners": "torch._functorch.partitioners",
        "tracing": "torch._guards:tracing",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)


def in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return bool(_find("forward_ad")._current_level >= 0)
