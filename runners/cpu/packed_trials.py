"""Whether packing a layer's weight pays on this processor."""

from functools import partial

import torch
from torch import Tensor

from torchquilt.runners.cpu import choice, packed
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.operators import Operators

_RIVALS = ("packed", "unpacked")


def packing_pays(layer: str) -> bool:
    """For ``"conv2d"`` or ``"linear"``. The rival is the best kernel for the weight as it lies."""
    if not packed.has_kernel():
        return False
    library.prepare()
    packed.library.prepare()
    trials = _convolutions if layer == "conv2d" else _products
    return choice.fastest(("packing", layer), _RIVALS, trials) == "packed"


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


def _convolutions() -> choice.Trials:
    """The two windows of a ResNet's block."""
    image, convolve = _ones(min(torch.get_num_threads(), 16), 14, 14, 128), Operators().convolution
    ours, plain = [], []
    for filters, side in (128, 3), (512, 1):
        weight, winograd = _ones(filters, side, side, 128).permute(0, 3, 1, 2), side == 3
        steps = [1, 1, side // 2, side // 2, 1, 1]
        given = image, packed.pack(weight, winograd), None, None, steps, False, winograd
        ours.append(partial(packed.packed_conv2d, *given))
        planes = image.permute(0, 3, 1, 2), weight, None
        plain.append(partial(convolve, *planes, steps[:2], steps[2:4], steps[4:], False, (0, 0), 1))
    return {"packed": lambda: [f() for f in ours], "unpacked": lambda: [f() for f in plain]}


def _products() -> choice.Trials:
    outputs = 768 * max(1, min(torch.get_num_threads(), 16) // 2)
    x, weight, out = _ones(128, 768), _ones(outputs, 768), _ones(128, outputs)
    return {
        "packed": partial(packed.packed_linear, x, packed.pack_rows(weight), None),
        "unpacked": partial(Operators().mm, x, weight.T, out=out),
    }
