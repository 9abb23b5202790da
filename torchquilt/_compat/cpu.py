"""What the CPU driver needs to watch operators and to run them unseen by autograd."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C import DisableTorchFunction as DisableTorchFunction
    from torch._C import _AutoDispatchBelowADInplaceOrView as BelowAutograd
    from torch._C import _DisableAutocast as DisableAutocast
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_find = lazy_names(
    globals(),
    {
        "empty_strided": "torch:_C._dynamo.guards._empty_strided_cpu",
        "reinterpret_tensor": "torch:_C._dynamo.guards._reinterpret_tensor",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
