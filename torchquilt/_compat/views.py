"""What dumps, the CUDA plan and profiling need."""

from typing import Any

from torchquilt._compat import lazy_names

_find = lazy_names(
    globals(),
    {
        "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
        "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
        "ProfilerRange": "torch._C._profiler:_RecordFunctionFast",
        "cuda_sleep": "torch.cuda:_sleep",
        "is_profiling": "torch._C._autograd:_profiler_enabled",
        "fake_settings": "torch._subclasses.fake_tensor:fake_tensor_tls",
        "find_custom_op": "torch._library.custom_ops:_maybe_get_opdef",
    },
)


def __getattr__(name: str) -> Any:
    return _find(name)
