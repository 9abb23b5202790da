"""Compute once what no input affects: positions, masks and the tensors made from numbers."""

from collections.abc import Sequence
from typing import Any

import torch

from torchquilt.regions.effects import is_op
from torchquilt.runners.cpu import python_steps
from torchquilt.runners.cpu.trace import Buffer, Step

#: The bytes of constants that one recording may keep. Intermediates share memory; these cannot.
BUDGET = 256 * 1024


def fold_constants(steps: Sequence[Step]) -> tuple[list[Step], int]:
    """The steps that each replay must still do, and the bytes that the others' results hold."""
    written = {view.buffer for step in steps for view in step.written}
    constants: set[Buffer] = set()
    kept, spent, no_arena = [], 0, torch.UntypedStorage(0)
    for step in steps:
        made = {view.buffer for view in step.made}
        size = sum(buffer.bytes for buffer in made)
        if (
            made
            and all(view.buffer in made or view.buffer in constants for view in step.views())
            and all(buffer.storage is None and buffer not in written for buffer in made)
            and _is_pure(step.function)
            and spent + size <= BUDGET
        ):
            for buffer in made:
                buffer.storage = torch.UntypedStorage(buffer.bytes)
            python_steps.bind(step, no_arena)()
            constants |= made
            spent += size
        else:
            kept.append(step)
    return kept, spent


def _is_pure(op: Any) -> bool:
    return is_op(op) and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
