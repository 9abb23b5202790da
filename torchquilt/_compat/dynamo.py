"""Dynamo: its frame hook, its tracer, and its description of guards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torchquilt._compat import lazy_names
from torchquilt._compat.lock import compile_lock

_find = lazy_names(
    globals(),
    {
        "CompileContext": "torch._guards:CompileContext",
        "ConvertFrameReturn": "torch._dynamo.types:ConvertFrameReturn",
        "DDPOptimizer": "torch._dynamo.backends.distributed:DDPOptimizer",
        "DeletedGuardManagerWrapper": "torch._dynamo.guards:DeletedGuardManagerWrapper",
        "FIRST_BUCKET_BYTES": "torch.distributed:_DEFAULT_FIRST_BUCKET_BYTES",
        "GlobalStateGuard": "torch._C._dynamo.guards:GlobalStateGuard",
        "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
        "GuardManagerWrapper": "torch._dynamo.guards:GuardManagerWrapper",
        "GuardedCode": "torch._dynamo.types:GuardedCode",
        "GuardsSet": "torch._guards:GuardsSet",
        "OutputGraph": "torch._dynamo.output_graph:OutputGraph",
        "SYMPY_INTERP": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
        "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
        "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
        "TorchPatcher": "torch._dynamo.eval_frame:TorchPatcher",
        "builder": "torch._dynamo.variables.builder",
        "closure_vars": "torch._dynamo.guards:_get_closure_vars",
        "compile_context": "torch._guards:compile_context",
        "config": "torch._dynamo.config",
        "convert_frame": "torch._dynamo.convert_frame",
        "data_address": "torch._C:_data_address",
        "dict_version": "torch._C._dynamo.guards:dict_version",
        "disable_torch_function": "torch._C:DisableTorchFunction",
        "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
        "exc": "torch._dynamo.exc",
        "function_modes": "torch.overrides:_get_current_function_mode_stack",
        "functorch_depth": "torch._C._functorch:get_dynamic_layer_stack_depth",
        "graph_inputs": "torch._dynamo.graph_bytecode_inputs",
        "install_guard": "torch._dynamo.guards:install_guard",
        "is_jit_tracing": "torch._C:_is_tracing",
        "lazy_graph_modules": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
        "match_on_id": "torch._dynamo.guards:match_on_id_for_tensor",
        "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
        "mode_stack_state": "torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr",  # noqa: E501
        "pgo": "torch._dynamo.pgo",
        "record_module_call": "torch._dynamo.variables.nn_module:record_nn_module_stack",
        "set_eval_frame": "torch._C._dynamo.eval_frame:set_eval_frame",
        "side_effects": "torch._dynamo.side_effects",
        "skip_code": "torch._dynamo.eval_frame:skip_code",
        "source": "torch._dynamo.source",
        "symbolic_convert": "torch._dynamo.symbolic_convert",
        "trace_rules": "torch._dynamo.trace_rules",
        "tracing": "torch._guards:tracing",
        "TracingContext": "torch._guards:TracingContext",
        "utils": "torch._dynamo.utils",
        "variables": "torch._dynamo.variables",
        "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
        "wrap_guarded_code": "torch._dynamo.types:wrap_guarded_code",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set one of torch's attributes for the length of a block, which holds the compile lock.

    If ``value`` wraps the present attribute, take the lock before reading that.
    """
    with compile_lock():
        before, was_own = getattr(owner, name), name in vars(owner)
        before = vars(owner)[name] if was_own else before
        try:
            setattr(owner, name, value)
            yield
        finally:
            if was_own or name not in vars(owner):
                setattr(owner, name, before)
            else:
                delattr(owner, name)


def forget_slots_of_classes() -> None:
    """Since torch 2.13, Dynamo remembers for good which special methods each class has."""
    protocol = getattr(_find("variables"), "object_protocol", None)
    if remembered := getattr(protocol, "_get_cached_slots", None):
        remembered.cache_clear()


def guard_manager(holds: Callable[[dict[str, Any]], bool]) -> Any:
    """Wrap a test of a frame's locals so that Dynamo's cache of code can hold it."""
    manager = _find("GuardManagerWrapper")()
    manager.root.add_lambda_guard(holds, ["the frame belongs to a torchquilt model"], None)
    manager.finalize()
    manager.closure_vars, manager.global_scope = {}, {"G": {}}
    return manager


def forget(manager: Any) -> None:
    """Take the entry of a ``guard_manager`` out of Dynamo's cache of code."""
    if manager.extra_state is not None and manager.cache_entry is not None:
        deleted = _find("DeletedGuardManagerWrapper")("its torchquilt model was dropped")
        manager.extra_state.invalidate(manager.cache_entry, deleted)
