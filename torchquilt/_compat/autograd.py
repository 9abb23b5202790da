"""AOTAutograd."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C import _DisableAutocast as DisableAutocast
    from torch._C._functorch import get_interpreter_stack as func_transforms
    from torch._C._functorch import get_unwrapped as func_unwrapped
    from torch._C._functorch import is_functorch_wrapped_tensor as is_func_wrapper
    from torch._C._functorch import is_legacy_batchedtensor as is_batched
    from torch._dynamo.backends.common import aot_autograd as aot_autograd
    from torch._dynamo.variables.misc import AutogradFunctionVariable as FunctionVariable
    from torch._functorch import config as config
    from torch._functorch import partitioners as partitioners
    from torch._functorch._aot_autograd import graph_compile as graph_compile
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput as PlainAOTInput
    from torch._functorch._aot_autograd.descriptors import PlainAOTOutput as PlainAOTOutput
    from torch._functorch._aot_autograd.descriptors import (
        SubclassGetAttrAOTInput as SubclassGetAttrAOTInput,
    )
    from torch._functorch.aot_autograd import aot_module_simplified as aot_module_simplified
    from torch._functorch.autograd_function import autograd_function_apply as function_apply
    from torch._functorch.compile_utils import fx_graph_cse as cse
    from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut
    from torch._guards import tracing as tracing
    from torch._inductor import config as inductor_config
    from torch.fx.experimental.proxy_tensor import extract_val as extract_val

_find = lazy_names(
    globals(),
    {
        "SubclassWrapper": (
            "torch._functorch._aot_autograd.runtime_wrappers:AOTDispatchSubclassWrapper"
        ),
        "TracingContext": "torch._guards:TracingContext",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)


@contextlib.contextmanager
def linalg_checks_kept() -> Iterator[None]:
    """In torch 2.11 the check of a failed factorisation is dropped as dead code."""
    from torch._higher_order_ops import effects

    check = "aten::_linalg_check_errors"
    with contextlib.ExitStack() as undo:
        if effects._get_effect(check) is None:
            undo.callback(effects._register_effectful_op(check, effects.EffectType.ORDERED).destroy)
        yield


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Leave ``torch.vmap``, and the older one of ``is_grads_batched``. Both change random ops."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    older = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(older):
        yield
