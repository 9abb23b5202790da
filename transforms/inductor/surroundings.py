"""Everything besides a region that decides what Inductor generates for it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchquilt._compat import inductor
from torchquilt.regions.canonical import canonical, digest

#: The settings that hold a user's code. Inductor leaves them out of its portable configuration.
_HOOKS = (
    "pre_grad_custom_pass",
    "joint_custom_pre_pass",
    "joint_custom_post_pass",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
    "_pre_fusion_custom_pass",
    "_post_fusion_custom_pass",
    "_fuse_ddp_communication_passes",
)


class Surroundings(NamedTuple):
    """A hash, and whether it means the same in another process, so that it may key the disk."""

    digest: str
    is_portable: bool


def surroundings(options: Mapping[str, Any]) -> Surroundings:
    """The surroundings now, with ``options`` laid over Inductor's settings."""
    settings = inductor.config.save_config_portable(ignore_private_configs=False)
    settings = {**settings, "fallback_random": True, **options}  # as each region is compiled
    given = {name: options.get(name, getattr(inductor.config, name, None)) for name in _HOOKS}
    given |= {name: each for name, each in inductor.custom_backend_passes.items() if each}
    hooks = [
        (name, hook, _identifier(hook))
        for name, value in given.items()
        for hook in (value if isinstance(value, list | tuple) else [value])
        if hook is not None
    ]
    parts = [
        sorted(item for item in settings.items() if item[0] not in _HOOKS),
        [(name, type(hook), id(hook) if known is None else known) for name, hook, known in hooks],
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cuda.matmul.fp32_precision,
        os.environ.get("ATEN_CPU_CAPABILITY"),
    ]
    return Surroundings(digest(canonical(parts)), all(known is not None for *_, known in hooks))


def _identifier(hook: Any) -> Any:
    """The name of one of Inductor's own passes, or a ``CustomGraphPass``'s ``uuid()``, or None."""
    if isinstance(hook, str):
        return hook
    return hook.uuid() if hasattr(hook, "uuid") else None
