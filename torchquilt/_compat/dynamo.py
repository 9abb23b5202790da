"""Dynamo: its frame hook, its tracer, and its description of guards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchquilt._compat import lazy_names
from torchquilt._compat.lock import compile_lock

if TYPE_CHECKING:
    from torch._C import DisableTorchFunction as disable_torch_function
    from torch._C import _is_tracing as is_jit_tracing
    from torch._C import _len_torch_dispatch_stack as dispatch_modes
    from torch._C._dynamo.guards import TensorGuards as TensorGuards
    from torch._C._functorch import get_dynamic_layer_stack_depth as functorch_depth
    from torch._dynamo import config as config
    from torch._dynamo import convert_frame as convert_frame
    from torch._dynamo import exc as exc
    from torch._dynamo import graph_bytecode_inputs as graph_inputs
    from torch._dynamo import guards as guards
    from torch._dynamo import maybe_mark_dynamic as maybe_mark_dynamic
    from torch._dynamo import pgo as pgo
    from torch._dynamo import side_effects as side_effects
    from torch._dynamo import source as source
    from torch._dynamo import symbolic_convert as symbolic_convert
    from torch._dynamo import trace_rules as trace_rules
    from torch._dynamo import utils as utils
    from torch._dynamo import variables as variables
    from torch._dynamo.backends.distributed import DDPOptimizer as DDPOptimizer
    from torch._dynamo.eval_frame import TorchPatcher as TorchPatcher
    from torch._dynamo.eval_frame import skip_code as skip_code
    from torch._dynamo.guards import DeletedGuardManagerWrapper as DeletedGuardManagerWrapper
    from torch._dynamo.guards import GuardBuilder as GuardBuilder
    from torch._dynamo.guards import GuardManagerWrapper as GuardManagerWrapper
    from torch._dynamo.guards import _get_closure_vars as closure_vars
    from torch._dynamo.guards import install_guard as install_guard
    from torch._dynamo.guards import match_on_id_for_tensor as match_on_id
    from torch._dynamo.output_graph import OutputGraph as OutputGraph
    from torch._dynamo.output_graph import SubgraphTracer as SubgraphTracer
    from torch._dynamo.symbolic_convert import TensorifyState as TensorifyState
    from torch._dynamo.types import ConvertFrameReturn as ConvertFrameReturn
    from torch._dynamo.types import GuardedCode as GuardedCode
    from torch._dynamo.types import wrap_guarded_code as wrap_guarded_code
    from torch._dynamo.variables import builder as builder
    from torch._dynamo.variables.nn_module import record_nn_module_stack as record_module_call
    from torch._dynamo.variables.torch_function import (
        torch_function_mode_stack_state_mgr as mode_stack_state,
    )
    from torch._guards import CompileContext as CompileContext
    from torch._guards import GuardsSet as GuardsSet
    from torch._guards import TracingContext as TracingContext
    from torch._guards import compile_context as compile_context
    from torch._guards import tracing as tracing
    from torch.distributed import _DEFAULT_FIRST_BUCKET_BYTES as FIRST_BUCKET_BYTES
    from torch.fx._lazy_graph_module import _use_lazy_graph_module as lazy_graph_modules
    from torch.fx.experimental import _config as shape_config
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP as SYMPY_INTERP
    from torch.fx.experimental.symbolic_shapes import DimDynamic as DimDynamic
    from torch.overrides import _get_current_function_mode_stack as function_modes

_find = lazy_names(
    globals(),
    {
        "GlobalStateGuard": "torch._C._dynamo.guards:GlobalStateGuard",
        "data_address": "torch._C:_data_address",
        "decompositions": "torch._decomp.decompositions",
        "dict_version": "torch._C._dynamo.guards:dict_version",
        "set_eval_frame": "torch._C._dynamo.eval_frame:set_eval_frame",
        "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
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


@contextlib.contextmanager
def sizes_from_one() -> Iterator[None]:
    """In the block's traces a dynamic size may be 1, and equal ones share a guarded symbol."""
    builder, kinds = _find("builder"), _find("DimDynamic")

    def shared(*args: Any, **kwargs: Any) -> Any:
        context = decide(*args, **kwargs)
        sizes = context.dynamic_sizes
        sizes[:] = [kinds.DUCK if size is kinds.DYNAMIC else size for size in sizes]
        return context

    with (
        compile_lock(),
        _find("shape_config").patch(backed_size_oblivious=True),
        # To rebuild a view from this cache, torch guards on each of its sizes not being 1.
        _find("config").patch(fake_tensor_cache_enabled=False),
    ):
        decide = builder._automatic_dynamic
        with replaced(builder, "_automatic_dynamic", shared):
            yield


def current_output() -> Any:
    """The ``OutputGraph`` of the frame that is being traced."""
    return _find("symbolic_convert").InstructionTranslator.current_tx().output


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


def conditions_unbuilt() -> contextlib.AbstractContextManager[None]:
    """Meanwhile Dynamo lists its conditions on sizes, but makes no function that checks them."""
    build = _find("guards").build_guard_function
    return replaced(_find("guards"), "build_guard_function", lambda _, *rest: build([], *rest))


def forget(manager: Any) -> None:
    """Take the entry of a ``guard_manager`` out of Dynamo's cache of code."""
    if manager.extra_state is not None and manager.cache_entry is not None:
        deleted = _find("DeletedGuardManagerWrapper")("its torchquilt model was dropped")
        manager.extra_state.invalidate(manager.cache_entry, deleted)


def compile_session() -> contextlib.AbstractContextManager[None]:
    """Inside it, ``torch.compiler.is_compiling()`` is true. torch 2.11 needs none for that."""
    return getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)()
