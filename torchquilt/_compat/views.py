"""What dumps, the CUDA plan and profiling need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torchquilt._compat import lazy_names

if TYPE_CHECKING:
    from torch._C._autograd import _disable_profiler_legacy as stop_legacy_profiler
    from torch._C._autograd import _enable_profiler_legacy as start_legacy_profiler
    from torch._C._autograd import _profiler_enabled as is_profiling
    from torch._C._profiler import ProfilerConfig, ProfilerState
    from torch._C._profiler import _ExperimentalConfig as ExperimentalConfig
    from torch._C._profiler import _RecordFunctionFast as ProfilerRange
    from torch._library.custom_ops import _maybe_get_opdef as find_custom_op
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutput
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShape
    from torch._subclasses.fake_tensor import fake_tensor_tls as fake_settings
    from torch.cuda import _sleep as cuda_sleep

_find = lazy_names(globals())


def __getattr__(name: str) -> Any:
    return _find(name)


@contextmanager
def allocations(*, on_gpu: bool) -> Iterator[list[int]]:
    """Gives a list that afterwards has the bytes of each allocation, and minus those of each free.

    The newer profiler would do too, but it prints to the terminal and loads CUPTI.
    """
    shapes = stacks = flops = modules = False
    state, more = _find("ProfilerState").CPU, _find("ExperimentalConfig")()
    config = _find("ProfilerConfig")(state, shapes, True, stacks, flops, modules, more)
    changes: list[int] = []
    _find("start_legacy_profiler")(config)
    try:
        yield changes
    finally:
        threads = _find("stop_legacy_profiler")()
    events = [each for thread in threads for each in thread if each.kind() == "memory_alloc"]
    for event in sorted(events, key=events[0].cpu_elapsed_us) if events else ():
        changes.append(event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage())
