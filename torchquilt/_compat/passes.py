"""What passes need to run and read a torch-level graph."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "CustomOpDef": "torch._library.custom_ops:CustomOpDef",
        "DisableAutocast": "torch._C:_DisableAutocast",
        "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
        "enter_inference_mode": "torch.autograd.grad_mode:_enter_inference_mode",
        "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
        "exit_inference_mode": "torch.autograd.grad_mode:_exit_inference_mode",
        "has_kernel": "torch._C:_dispatch_has_kernel",
        "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
        "is_copy_on_write": "torch._C:_is_cow_tensor",
        "is_functorch_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
        "lazy_clone": "torch:_lazy_clone",
        "set_grad_enabled": "torch._C:_set_grad_enabled",
        "storage_at": "torch._C:_construct_storage_from_data_pointer",
        "storage_users": "torch._C:_storage_Use_Count",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
