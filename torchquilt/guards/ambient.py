"""The state around a call that traced code depends on: grad mode, autocast, default dtype."""

import json
from typing import Any

import torch

from torchquilt._compat import dynamo


def is_untraceable() -> bool:
    """Whether a dispatch mode, ``torch.func``, forward-mode AD or ``torch.jit.trace`` is active."""
    forward_level = torch.autograd.forward_ad._current_level
    watched = dynamo.dispatch_modes() or dynamo.functorch_depth() or dynamo.is_jit_tracing()
    return bool(watched or forward_level >= 0)


def _modes() -> tuple[Any, ...]:
    """What torch's own record of the global state leaves out."""
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.utils._device.CURRENT_DEVICE,
        [type(mode).__qualname__ for mode in dynamo.function_modes()],
        is_untraceable(),
    )


_MODE_NAMES = (
    "inference mode",
    "CPU autocast",
    "CUDA autocast",
    "default device",
    "modes",
    "transforms",
)


def settings() -> dict[str, Any]:
    """The state as it is now, in a form that JSON can hold."""
    ours = dict(zip(_MODE_NAMES, map(str, _modes()), strict=True))
    return {**ours, **json.loads(dynamo.GlobalStateGuard().__getstate__())}


class Ambient:
    """Holds while every setting that it names has the value that it names."""

    def __init__(self, expected: dict[str, Any]) -> None:
        self.expected = expected
        self._accepted: tuple[Any, tuple[Any, ...]] | None = None

    def holds(self) -> bool:
        """Whether the state is as expected."""
        accepted = self._accepted
        if accepted is not None and accepted[0].check() and accepted[1] == _modes():
            return True
        if self.difference() is not None:
            return False
        self._accepted = dynamo.GlobalStateGuard(), _modes()
        return True

    def difference(self) -> tuple[str, str, str] | None:
        """The first setting that differs: its name, the expected value, and the present one."""
        now = settings()
        for name, expected in self.expected.items():
            if now.get(name) != expected:
                return name.replace("_", " "), str(expected), str(now.get(name))
        return None
