"""Dropout through the native library: eager's masks and random state, in a fraction of the time."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.library import library as native
from torchquilt.runners.cpu.trace import Step

_ARGTYPES = ("void*", "const float*", "float*", "bool*", "int64_t", "double")
#: Below this many elements, torch is done before the generator's state has been fetched.
_WORTHWHILE = 1024
_STATE_BYTES = 5056


def bind(
    step: Step, arena: torch.UntypedStorage, library: Library, plain: Callable[[], object]
) -> Callable[[], object]:
    """A faster way to do a ``native_dropout`` step where there is one, and otherwise ``plain``."""
    given, p, train = step.args
    if train is False or not 0 < p < 1 or given.dtype is not torch.float32:
        return plain
    tensors = [view.tensor(arena) for view in (given, *step.results)]
    if tensors[0].numel() < _WORTHWHILE or not all(tensor.is_contiguous() for tensor in tensors):
        return plain
    kernel = _faithful_kernel(library)
    if kernel is None:
        return plain
    return partial(_drop, kernel, (*tensors, tensors[0].numel(), 1 - p), plain)


def mask(shape: Sequence[int], p: float) -> torch.Tensor:
    """The mask that ``native_dropout`` would now draw for a tensor of this shape."""
    drawn = torch.empty(shape, dtype=torch.bool, device="cpu")
    plain = partial(drawn.bernoulli_, 1 - p)
    library = native.load() if drawn.numel() >= _WORTHWHILE and 0 < p < 1 else None
    if kernel := library and _faithful_kernel(library):
        _drop(kernel, (None, None, drawn, drawn.numel(), 1 - p), plain)
    else:
        plain()
    return drawn


def _drop(kernel: Kernel, args: tuple[object, ...], plain: Callable[[], object]) -> None:
    generator = torch.default_generator
    state = generator.get_state()
    before = state.numpy().tobytes()
    kernel(state, *args)
    if generator.get_state().numpy().tobytes() == before:
        generator.set_state(state)
    else:
        plain()  # Another thread has drawn these numbers meanwhile.


@cache
def _faithful_kernel(library: Library) -> Kernel | None:
    """The kernel, if this build of torch draws as it does. Some use another generator, MKL's."""
    generator = torch.Generator().manual_seed(0)
    torch.rand(1, generator=generator, device="cpu")
    state = generator.get_state()
    if len(state) != _STATE_BYTES:
        return None
    values = torch.ones(2 * _WORTHWHILE, dtype=torch.float32, device="cpu")
    expected = torch.empty_like(values, dtype=torch.bool).bernoulli_(0.7, generator=generator)
    mask, kernel = torch.empty_like(expected), library.kernel("tq_dropout", _ARGTYPES)
    kernel(state, values, torch.empty_like(values), mask, len(values), 0.7)
    same = torch.equal(mask, expected) and torch.equal(state, generator.get_state())
    return kernel if same else None
