"""A torchquilt plugin that fuses the gate of a SwiGLU MLP."""

from quilt_swiglu.passes import FuseSwiGLU, SplitGatedMLPs

import torchquilt as tq


@tq.hookimpl
def register_transforms():
    return {"FuseSwiGLU": FuseSwiGLU, "SplitGatedMLPs": SplitGatedMLPs}
