"""Operators, fake tensors and pytrees."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
        "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
        "HigherOrderOperator": "torch._ops:HigherOrderOperator",
        "OpOverload": "torch._ops:OpOverload",
        "OpOverloadPacket": "torch._ops:OpOverloadPacket",
        "detect_fake_mode": "torch._guards:detect_fake_mode",
        "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
        "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
        "is_alias_of": "torch._C:_is_alias_of",
        "pytree": "torch.utils._pytree",
        "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
