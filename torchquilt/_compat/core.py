"""Operators, fake tensors and pytrees."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

_find = lazy_names(
    globals(),
    {
        "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
        "detect_fake_mode": "torch._guards:detect_fake_mode",
        "is_alias_of": "torch._C:_is_alias_of",
        "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
