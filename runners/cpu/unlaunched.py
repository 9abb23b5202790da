"""Record without launching the kernels, where nothing needs their results to be right.

A recording keeps no value of its own run. Only the sizes and places of the results count.
"""

import torch

from torchquilt.runners.cpu.trace import Buffer, Step, View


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

    def before_operator(self, views: list[View], tensors: list[torch.Tensor]) -> None:
        """One of torch's gets zeros for what is missing. An index is never made up."""
        for view, tensor in zip(views, tensors, strict=True):
            if view.buffer in self._wrong:
                if not (view.dtype.is_floating_point or view.dtype is torch.bool):
                    raise NeedsValues
                if view.buffer.storage is None and view.buffer not in self._zeroed:
                    self._zeroed.add(view.buffer)
                    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).zero_()

    def after_operator(self, step: Step) -> None:
        """What it made of missing values is wrong too."""
        if any(view.buffer in self._wrong for view in step.views()):
            self._wrong.update(view.buffer for view in (*step.made, *step.written))
            self._zeroed.update(view.buffer for view in step.made)
