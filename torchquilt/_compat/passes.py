"""What passes need to run and read a torch-level graph."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch import _lazy_clone as lazy_clone
    from torch._C import _DisableAutocast as DisableAutocast
    from torch._C import _dispatch_has_kernel as has_kernel
    from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
    from torch._C import _set_grad_enabled as set_grad_enabled
    from torch._C import _storage_Use_Count as storage_users
    from torch._library.custom_ops import CustomOpDef as CustomOpDef
    from torch.amp.autocast_mode import _enter_autocast as enter_autocast
    from torch.amp.autocast_mode import _exit_autocast as exit_autocast
    from torch.autograd.grad_mode import _enter_inference_mode as enter_inference_mode
    from torch.autograd.grad_mode import _exit_inference_mode as exit_inference_mode

_find = lazy_names(
    globals(),
    {
        "has_storage": "torch._C:_has_storage",
        "is_copy_on_write": "torch._C:_is_cow_tensor",
        "is_functorch_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
        "storage_at": "torch._C:_construct_storage_from_data_pointer",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
