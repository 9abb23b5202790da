"""Values for Triton kernels: each is compiled and launched as usual, then interpreted.

Triton's interpreter is made quicker here (larger blocks, reductions on whole arrays) and is given
what it lacks (libdevice, rounding to bfloat16).
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import threading
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language import core  # noqa: F401  (see _changes)
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.simulated_gpu import jobs, library

#: The interpreter changes ``triton.language`` while it runs.
_lock = threading.Lock()
#: Inductor leaves out a kernel's mask only if its size is a multiple of this, or is 1.
_LARGEST_XBLOCK = 4096
_BLOCK_ELEMENTS = 1 << 16


@contextlib.contextmanager
def interpreted():
    """Follow each launch, of Inductor's kernels and of users', with a job."""
    with (
        mock.patch.object(CachingAutotuner, "run", _with_job(CachingAutotuner.run, _inductors)),
        mock.patch.object(JITFunction, "run", _with_job(JITFunction.run, _users)),
    ):
        yield


def _with_job(launch, describe):
    @torch.compiler.disable
    def run(kernel, *args, **kwargs):
        if not library.load().simulator_enter_op(False):
            return launch(kernel, *args, **kwargs)
        try:
            result = launch(kernel, *args, **kwargs)
        finally:
            library.load().simulator_leave_op()
        if not kwargs.get("warmup"):
            function, grid, named = describe(kernel, args, kwargs)
            named = {name: _as_argument(function, name, value) for name, value in named.items()}
            stream = kwargs.get("stream", torch.cuda.current_stream().cuda_stream)
            jobs.enqueue(functools.partial(_interpret, function.fn, grid, named), stream)
        return result

    return run


def _users(kernel, args, kwargs):
    named = dict(zip(kernel.arg_names, args, strict=False))
    named |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    return kernel, kwargs["grid"](named) if callable(kwargs["grid"]) else kwargs["grid"], named


def _inductors(kernel, args, kwargs):
    function = kernel.fn if kernel.fn.fn else kernel._reload_kernel().fn
    config = copy.deepcopy(kernel.launchers[0].config)
    names = [name for name in function.arg_names if name not in config.kwargs]
    named = dict(zip(names, args, strict=False))
    if kernel.inductor_meta.get("grid_type") == "Grid1D" and "XBLOCK" in config.kwargs:
        row = config.kwargs.get("R0_BLOCK") or triton.next_power_of_2(named.get("r0_numel", 1))
        size = named["xnumel"]
        fitting = triton.next_power_of_2(size) if size % _LARGEST_XBLOCK else size & -size
        rows = min(fitting, _BLOCK_ELEMENTS // row)
        config.kwargs["XBLOCK"] = max(rows, 1)
    blocks = {name: size for name, size in config.kwargs.items() if name in function.arg_names}
    return function, kernel._interpret_args_grid(args, config)[1], named | blocks


def _as_argument(function, name, value):
    """A tensor becomes its address."""
    is_constant = function.params[function.arg_names.index(name)].is_constexpr
    return value if is_constant else interpreter._implicit_cvt(value)


def _interpret(function, grid, arguments):
    grid, builder = (*grid, 1, 1)[:3], interpreter.interpreter_builder
    with _lock, np.errstate(all="ignore"):
        scope = interpreter._LangPatchScope()
        try:
            for owner, name, value in _changes():
                scope.set_attr(owner, name, value)
            builder.set_grid_dim(*grid)
            for index in np.ndindex(*grid):
                builder.set_grid_idx(*index)
                _rewritten(function)(**arguments)
        finally:
            scope.restore()


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


@functools.cache
def _changes():
    """What is set while a kernel is interpreted. Triton would work its part out at each launch."""
    # Triton patches those of `tl` and `core` that are among the function's globals.
    scope = interpreter._patch_lang(_interpret)
    tritons = [
        (owner, name, inspect.getattr_static(owner, name)) for owner, name, _ in scope._changes
    ]
    scope.restore()
    builder = interpreter.interpreter_builder
    functions = [name for name, value in vars(libdevice).items() if inspect.isfunction(value)]
    return [
        *tritons,
        *((libdevice, name, functools.partial(_libdevice, name)) for name in functions),
        (JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (builder, "cast_impl", functools.partial(_cast, builder.cast_impl)),
        (interpreter.ReduceOps, "generic_reduce", _reduce),
    ]


def _tensor(array, dtype):
    shape = list(array.shape)
    handle = interpreter.TensorHandle(np.atleast_1d(array), dtype)
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)


_TORCH_FUNCTIONS = {
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "div_rn": torch.div,
    "erfcx": torch.special.erfcx,
    "fma": lambda x, y, z: x * y + z,
    "llrint": lambda x: x.round().long(),
    "mul_rn": torch.mul,
    "nearbyint": torch.round,
}


def _libdevice(name, *args):
    tensors = [x for x in args if isinstance(x, tl.tensor)]
    given = (
        torch.tensor(x.handle.data, device="cpu") if isinstance(x, tl.tensor) else x for x in args
    )
    result = (_TORCH_FUNCTIONS.get(name) or getattr(torch, name))(*given).numpy()
    dtype = {"bool": tl.int1, "int64": tl.int64}.get(result.dtype.name, tensors[0].dtype)
    return _tensor(result if any(x.shape for x in tensors) else result.reshape(()), dtype)


def _cast(tritons_cast, source, target):
    """NumPy has no bfloat16, so the interpreter holds its bits, and cuts off where a GPU rounds."""
    if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
        return tritons_cast(source, target)
    value = torch.tensor(source.data, device="cpu")
    if source.dtype.scalar == tl.bfloat16:
        widened = value.view(torch.bfloat16).float().numpy()
        return _cast(tritons_cast, interpreter.TensorHandle(widened, tl.float32), target)
    return interpreter.TensorHandle(value.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _reduce(reduction, inputs):
    """Combine neighbours until one is left. Triton's own way combines one element at a time."""
    inputs, axis = reduction.unravel(inputs, reduction.axis)
    dtypes, arrays = [x.dtype for x in inputs], [x.handle.data for x in inputs]
    while (length := arrays[0].shape[axis]) > 1:
        halves = [
            _tensor(array.take(range(first, length, 2), axis), dtype)
            for first in (0, 1)
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]
        combined = reduction.combine_fn(*halves)
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple) else [combined])]
    if not reduction.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    return [_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
