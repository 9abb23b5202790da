"""Record without launching the kernels, where nothing needs their results to be right.

A recording keeps no value of its own run. Only the sizes and places of the results count.
"""

import functools
from typing import Any

import torch

from torchquilt.runners.cpu.trace import Buffer, Step, View

_PLAIN_TAGS = {torch.Tag.core, torch.Tag.pointwise}
#: What else layers are made of, by the start of its name.
_PLAIN_NAMES = (
    *("_foreach_", "_native_batch_norm", "_scaled_dot_product_", "_weight_int", "baddbmm"),
    *("_log_softmax_backward", "_softmax_backward", "native_batch_norm", "nll_loss"),
    *("_unsafe_view", "copy_", "empty", "fill_", "new_", "ones_like", "rand", "zero"),
)


class NeedsValues(Exception):
    """A step must not run on made-up values, so the recording has to start again."""


class Unlaunched:
    """Which buffers lack their values, because a kernel was left out."""

    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._wrong: set[Buffer] = set()
        self._zeroed: set[Buffer] = set()
        #: Whether any kernel was.
        self.has_skipped = False

    def skips(self, step: Step) -> bool:
        """Whether a kernel's launch is left out."""
        if self._is_allowed:
            self.has_skipped = True
            self._wrong.update(view.buffer for view in step.written)
        return self._is_allowed

    def before_foreign_code(self) -> None:
        """That may keep or show what it sees, and must not run twice for one recording."""
        if self.has_skipped:
            raise NeedsValues
        self._is_allowed = False

    def before_operator(self, op: Any, views: list[View], tensors: list[torch.Tensor]) -> None:
        """A plain one gets zeros for what is missing. An index is never made up."""
        for view, tensor in zip(views, tensors, strict=True):
            if view.buffer in self._wrong:
                is_index = not (view.dtype.is_floating_point or view.dtype is torch.bool)
                if is_index or not _takes_any_values(op):
                    raise NeedsValues
                if view.buffer.storage is None and view.buffer not in self._zeroed:
                    self._zeroed.add(view.buffer)
                    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()

    def after_operator(self, step: Step) -> None:
        """What it made of missing values is wrong too."""
        if any(view.buffer in self._wrong for view in step.views()):
            self._wrong.update(view.buffer for view in (*step.made, *step.written))
            self._zeroed.update(view.buffer for view in step.made)


@functools.cache
def _takes_any_values(op: Any) -> bool:
    """Samplers and solvers loop until their values settle, and may hang or crash on a NaN."""
    packet = op.overloadpacket
    if op.namespace != "aten" or packet.__name__.startswith(_PLAIN_NAMES):
        return True
    return any(_PLAIN_TAGS.intersection(getattr(packet, name).tags) for name in packet.overloads())
