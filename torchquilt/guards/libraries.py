"""What must be known of a model's library: its state in the process, and its growing caches."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchquilt.guards.guard import Guard

#: transformers notes here, for each class of model that is built, which outputs it can record.
_HOME, _REGISTRY = "transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY"
#: The dimension along the sequence, in the arguments of its decoders.
_LENGTHS = {"input_ids": -1, "inputs_embeds": -2, "position_ids": -1, "attention_mask": -1}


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


def growing_dims(given: Mapping[str, Any]) -> Iterator[tuple[Any, int]]:
    """In a call with transformers' growing cache: the lengths, which the next call will change."""
    growing = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", ())
    for cache in (each for each in given.values() if isinstance(each, growing)):
        yield from ((given.get(name), dim) for name, dim in _LENGTHS.items())
        for layer in getattr(cache, "layers", ()):
            yield from ((getattr(layer, name, None), -2) for name in ("keys", "values"))
