"""What the CPU driver needs to watch operators and to run them unseen by autograd."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "BelowAutograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
        "DisableAutocast": "torch._C:_DisableAutocast",
        "DisableTorchFunction": "torch._C:DisableTorchFunction",
        "StorageWeakRef": "torch.multiprocessing.reductions:StorageWeakRef",
        "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
        "empty_strided": "torch:_C._dynamo.guards._empty_strided_cpu",
        "reinterpret_tensor": "torch:_C._dynamo.guards._reinterpret_tensor",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
