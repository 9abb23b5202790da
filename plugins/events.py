"""Pass a compiled model's events on to the plugins' hooks."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import Node

from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.plugins import discovery
from torchquilt.plugins.discovery import PluginInfo
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Fallback, Observer


def answers(hook: str, **given: Any) -> Iterator[tuple[PluginInfo, Any]]:
    """Call each plugin's ``hook``. One that raises is warned of, and answers with its error.

    Plugins are called one by one, so that an answer or a failure has a name on it.
    """
    for info, each in discovery.PLUGINS.implementations(hook):
        try:
            answer = each.function(*(given[name] for name in each.argnames))
        except Exception as error:  # an installed plugin must not break a model that works
            message = f"The plugin {info} failed in {hook}: {type(error).__name__}: {error}"
            warnings.warn(message, QuiltWarning, stacklevel=2)
            answer = error
        yield info, answer


def offers(hook: str) -> Iterator[tuple[PluginInfo, str, Any]]:
    """Each entry of the mappings that ``hook`` returns, with the plugin that offers it."""
    for info, answer in answers(hook):
        if isinstance(answer, Mapping):
            yield from ((info, str(name), value) for name, value in answer.items())
        elif answer is not None and not isinstance(answer, Exception):
            message = f"{hook} of the plugin {info} must return a mapping, not {answer!r}."
            warnings.warn(message, QuiltWarning, stacklevel=2)


def dynamic_sizes(arguments: Mapping[str, Any]) -> tuple[list[tuple[Tensor, int]], list[str]]:
    """What the plugins expect to change after this call: dimensions, and attributes by name."""
    dims: list[tuple[Tensor, int]] = []
    names: dict[str, None] = {}
    for info, answer in answers("dynamic_sizes", arguments=arguments):
        if answer is None or isinstance(answer, Exception):
            continue
        for entry in answer if isinstance(answer, list | tuple) else [None]:
            match entry:
                case (Tensor() as tensor, int(dim)):
                    dims.append((tensor, dim))
                case str(name) if name.isidentifier():
                    names[name] = None
                case _:
                    wanted = "a list of (tensor, dim) pairs and names of attributes"
                    message = f"dynamic_sizes of the plugin {info} must return {wanted}."
                    warnings.warn(message, QuiltWarning, stacklevel=2)
    return dims, list(names)


class HookObserver(Observer):
    """Calls the plugins that are registered when the event happens."""

    def before_transform(self, transform: Any, program: Program) -> None:
        list(answers("before_transform", transform=transform, program=program))

    def after_transform(self, transform: Any, program: Program) -> None:
        list(answers("after_transform", transform=transform, program=program))

    def on_capture(self, capture: Any) -> None:
        list(answers("on_capture", capture=capture))

    def on_fallback(self, fallback: Fallback) -> None:
        list(answers("on_fallback", fallback=fallback))

    def capture_veto(self, node: Node) -> str | None:
        vetoes = [
            f"{answer if isinstance(answer, str) else 'vetoed'} (plugin {info.name})"
            for info, answer in answers("capture_veto", node=node)
            if answer
        ]
        return "; ".join(sorted(vetoes)) or None

    def graph_drivers(self) -> Mapping[str, Callable[[], Any]]:
        claims: dict[str, dict[str, Any]] = {}
        for info, device, driver in offers("register_graph_drivers"):
            # Installing a plugin is not enough to take over a device that has a driver.
            if not (info.package and device in ("cpu", "cuda")):
                claims.setdefault(device, {})[str(info)] = driver
        return {
            device: next(iter(by.values())) if len(by) == 1 else partial(_clash, device, sorted(by))
            for device, by in claims.items()
        }


def _clash(device: str, plugins: list[str]) -> NoReturn:
    raise QuiltError(
        f"The plugins {' and '.join(plugins)} each register a driver for {device!r}. Uninstall "
        "one, or remove it with tq.unregister_plugin."
    )
