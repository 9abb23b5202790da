"""Skip work in torch's tracers that cannot change the trace."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo, sizes
from torchquilt._compat.fields import has_symbolic_sizes


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    """Enter it under the compile lock. None changes a result for another thread meanwhile."""
    suggest = sizes.fake_tensor.suggest_memory_format
    tracer = dynamo.SubgraphTracer
    add = tracer.create_node

    def create_node(owner: Any, op: str, *args: Any, **options: Any) -> Any:
        """Dynamo would format the stack at which it first met each weight."""
        node = add(owner, op, *args, **options)
        if op == "placeholder":
            node.meta.setdefault("stack_trace", "")
        return node

    def memory_format(tensor: torch.Tensor) -> Any:
        """The cache of fake ops asks this of dynamic tensors too, and drops the answer."""
        return None if has_symbolic_sizes(tensor) else suggest(tensor)

    with (
        sizes.arithmetic_remembered(),
        dynamo.replaced(sizes.fake_tensor, "suggest_memory_format", memory_format),
        # Dynamo tokenises each source file that it enters, for log lines that are not printed.
        dynamo.replaced(dynamo.symbolic_convert, "get_funcname", lambda file, line: None),
        dynamo.replaced(tracer, "create_node", create_node),
        _effects_unworded(),
    ):
        yield


def _effects_unworded() -> contextlib.AbstractContextManager[None]:
    """Dynamo formats a stack for each object that the trace changes, such as a layer's cache."""
    effects = dynamo.side_effects
    if effects.side_effects_log.isEnabledFor(logging.DEBUG):
        return contextlib.nullcontext()
    return dynamo.replaced(effects.SideEffects, "_format_side_effect_message", lambda *_: "")
