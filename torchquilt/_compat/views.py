"""What dumps, the CUDA plan and profiling need."""

from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C._autograd import _profiler_enabled as is_profiling
    from torch._C._profiler import _RecordFunctionFast as ProfilerRange
    from torch._library.custom_ops import _maybe_get_opdef as find_custom_op
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutput
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShape
    from torch._subclasses.fake_tensor import fake_tensor_tls as fake_settings
    from torch.cuda import _sleep as cuda_sleep

_find = lazy_names(globals())


def __getattr__(name: str) -> Any:
    return _find(name)
