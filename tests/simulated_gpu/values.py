"""Turn real values on and off. torch calls ``start`` as it is imported."""

import contextlib
import os

import torch

from tests.simulated_gpu import library

_patches = contextlib.ExitStack()


def start():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    turn(os.environ["SIMULATED_GPU"] == "values")


def turn(on):
    """Returns whether values were on."""
    flag = library.has_values()
    before, flag.value = flag.value, on
    if on and not before:
        from tests.simulated_gpu import operators, triton_kernels

        _patches.enter_context(operators.computed())
        _patches.enter_context(triton_kernels.interpreted())
    if not on:
        _patches.close()
    return before
