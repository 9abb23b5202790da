"""A torchquilt plugin that fuses the gate of a SwiGLU MLP."""

import torchquilt as tq
from quilt_swiglu.passes import FuseSwiGLU, SplitGatedMLPs


@tq.hookimpl
def register_transforms():
    return {"FuseSwiGLU": FuseSwiGLU, "SplitGatedMLPs": SplitGatedMLPs}
