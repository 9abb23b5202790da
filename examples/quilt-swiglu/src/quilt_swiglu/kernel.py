"""The C kernel as a torch custom op, with its shapes and its gradient."""

import ctypes
from importlib.util import find_spec

import torch
from torch import Tensor

_LIBRARY = ctypes.CDLL(find_spec("quilt_swiglu._swiglu").origin)


def _launch(function, inputs, results):
    """C trusts the pointers that it gets, so everything about them is checked here."""
    shape = inputs[0].shape
    if any(x.dtype != torch.float32 or x.shape != shape for x in inputs):
        raise ValueError("swiglu takes float32 tensors of one shape")
    tensors = [x.contiguous() for x in inputs] + [
        inputs[0].new_empty(shape) for _ in range(results)
    ]
    function(ctypes.c_int64(shape.numel()), *(ctypes.c_void_p(x.data_ptr()) for x in tensors))
    return tuple(tensors[len(inputs) :])


@torch.library.custom_op("quilt_swiglu::swiglu", mutates_args=(), device_types="cpu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _launch(_LIBRARY.swiglu_forward, [gate, up], 1)[0]


@torch.library.custom_op("quilt_swiglu::swiglu_backward", mutates_args=(), device_types="cpu")
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return _launch(_LIBRARY.swiglu_backward, [grad, gate, up], 2)


swiglu.register_fake(lambda gate, up: gate.new_empty(gate.shape))
swiglu_backward.register_fake(
    lambda grad, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape))
)
swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
