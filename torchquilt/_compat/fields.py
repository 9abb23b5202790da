"""The private attributes of torch's objects.

The readers are native callables where they can be, since replays use some on every call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.utils._device
from torch.fx import Graph, GraphModule, Node
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from torch._guards import Source
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

#: The hooks of every module, in ``torch.nn.modules.module``. Less ``_global``, those of one.
GLOBAL_HOOKS = (
    *("_global_forward_pre_hooks", "_global_forward_hooks"),
    *("_global_backward_pre_hooks", "_global_backward_hooks"),
)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: The attribute that Dynamo puts on each weight that it reads.
STATIC_MARK = "_dynamo_static_input_type"

#: How often a tensor has been written to.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
#: The address of the C++ object behind a tensor or a storage, which all its Python objects share.
identity_of: Callable[[torch.Tensor | torch.UntypedStorage], int] = attrgetter("_cdata")
#: The tensor that a view keeps alive; None for any other.
viewed_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
has_symbolic_sizes: Callable[[torch.Tensor], bool] = attrgetter("_has_symbolic_sizes_strides")
#: Whether autograd has stood a flag in for a tensor of zeros, which then has no memory.
is_zero_tensor: Callable[[torch.Tensor], bool] = methodcaller("_is_zerotensor")

schema_of: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")
can_decompose: Callable[[OpOverload], bool] = methodcaller("_can_decompose")
overload_of: Callable[[CustomOpDef], OpOverload] = attrgetter("_opoverload")

#: A node's target, args and kwargs, which stay the same objects until one is set.
call_of: Callable[[Node], tuple[Any, Any, Any]] = attrgetter("target", "_args", "_kwargs")
#: ``node.all_input_nodes``, with no copy made.
inputs_of: Callable[[Node], dict[Node, None]] = attrgetter("_input_nodes")
#: One of Dynamo's sources as an expression, with ``{0}`` for its base.
template_of: Callable[[Source], str] = attrgetter("_name_template")

#: The level of forward-mode AD; -1 while that is off.
forward_level: Callable[[], int] = partial(getattr, torch.autograd.forward_ad, "_current_level")
default_device: Callable[[], object] = partial(getattr, torch.utils._device, "CURRENT_DEVICE")


def function_of(op: Any) -> Any:
    """The function that a custom op was made from. Anything else is its own."""
    return getattr(op, "_init_fn", op)


def dynamo_source_of(placeholder: Node) -> Source | None:
    """Where Dynamo found this input."""
    return getattr(placeholder, "_dynamo_source", None)


def set_dynamo_source(placeholder: Node, source: Source | None) -> None:
    """AOTAutograd tells inputs apart by their sources."""
    placeholder._dynamo_source = source


def copy_weights_sources(module: GraphModule, to: GraphModule) -> None:
    """Carry over where Dynamo found the weights that ``module`` holds, if it says."""
    if hasattr(module, "_param_name_to_source"):
        to._param_name_to_source = module._param_name_to_source


def set_graph(module: GraphModule, graph: Graph) -> None:
    """Set ``module.graph`` without compiling it, as the public setter would."""
    module._graph = graph


def boxed(function: Function) -> Function:
    """Tell AOTAutograd that ``function`` takes its arguments as one list, which it may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def undisabled(function: Any) -> Any:
    """What ``torch.compiler.disable`` has wrapped. Anything else is its own."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def active_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running, if any."""
    active: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return active


def has_forward_hooks(module: object) -> bool:
    """Whether a hook runs before or after ``module.forward``."""
    return any(getattr(module, name, None) for name in ("_forward_pre_hooks", "_forward_hooks"))
