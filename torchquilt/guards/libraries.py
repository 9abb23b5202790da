"""The state that a model's library keeps in the process, which guards read."""

import sys
from typing import Any

import torch

from torchquilt.guards.guard import Guard

#: transformers notes here, for each class of model that is built, which outputs it can record.
_HOME, _REGISTRY = "transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"


def is_incidental(guard: Guard) -> bool:
    """Whether ``guard`` is about which other models the process has built.

    The registry is only looked into by key, and the guards on the model's own entries stay.
    """
    path = guard.path
    if len(path) > 1 and _REGISTRY in path[-1]:
        return guard.kind in ("length", "keys", "keys in any order")
    return len(path) > 2 and _REGISTRY in path[-2] and path[-1].startswith("list(dict.keys(")


def register(model: Any) -> None:
    """Do for an unpickled model what its constructor did to the process."""
    registry: Any = getattr(sys.modules.get(_HOME), _REGISTRY, None)
    if registry is None or not isinstance(model, torch.nn.Module):
        return
    for module in model.modules():
        if hasattr(type(module), "_can_record_outputs") and str(type(module)) not in registry:
            key = str(type(module)) if type(registry) is dict else module
            registry[key] = module._can_record_outputs
