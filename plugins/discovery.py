"""The plugins of this process: built in, installed, or registered by hand."""

import inspect
import os
import threading
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any, TypeVar

import pluggy

from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.plugins import hookspecs
from torchquilt.version import __version__

#: Set this variable to 1 and no entry point is loaded.
DISABLE = "TORCHQUILT_DISABLE_PLUGINS"

P = TypeVar("P")


@dataclass(frozen=True)
class PluginInfo:
    """One plugin: where it came from, and what it offers or why it failed to load."""

    name: str
    version: str = ""
    origin: str = ""
    package: str = ""
    passes: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    hooks: tuple[str, ...] = ()
    error: str | None = None

    def __str__(self) -> str:
        differs = self.package and self.package != self.name
        return f"{self.name} (from {self.package})" if differs else self.name


class Plugins:
    """A set of plugins. Entry points load when it is first asked for anything."""

    def __init__(self) -> None:
        self._pluggy = pluggy.PluginManager(hookspecs.PROJECT)
        self._pluggy.add_hookspecs(hookspecs)
        self._infos: dict[str, PluginInfo] = {}
        self._lock = threading.RLock()

    def infos(self) -> dict[str, PluginInfo]:
        """Every plugin by name, those that failed included."""
        with self._lock:
            if not self._infos:
                self._discover()
            return dict(self._infos)

    def hooks(self) -> list[str]:
        """The names of the hooks."""
        return list(vars(self._pluggy.hook))

    def implementations(self, hook: str) -> Iterator[tuple[PluginInfo, pluggy.HookImpl]]:
        """Who implements ``hook``, in pluggy's order of calling."""
        infos = self.infos()
        for each in reversed(getattr(self._pluggy.hook, hook).get_hookimpls()):
            if each.plugin_name in infos:
                yield infos[each.plugin_name], each

    def add(self, plugin: Any, info: PluginInfo) -> None:
        """Register ``plugin``, in place of any that has its name. A bad one replaces nothing."""
        plugin = _checked(plugin, info.name)
        with self._lock:
            self.remove(self._pluggy.get_name(plugin) or info.name)
            self.remove(info.name)
            self._pluggy.register(plugin, info.name)
            self._infos[info.name] = info

    def remove(self, name: str) -> None:
        """Forget the plugin ``name``, if there is one."""
        with self._lock:
            self._infos.pop(name, None)
            if self._pluggy.has_plugin(name):
                self._pluggy.unregister(name=name)

    def _discover(self) -> None:
        own = PluginInfo(hookspecs.PROJECT, __version__, "built in", hookspecs.PROJECT)
        self.add(import_module("torchquilt.plugins.builtin"), own)
        if os.environ.get(DISABLE, "").lower() not in ("", "0", "false", "no"):
            return
        entries = metadata.entry_points(group=hookspecs.PROJECT)
        for entry in sorted(entries, key=lambda each: (each.name, each.value)):
            package, version = (entry.dist.name, entry.dist.version) if entry.dist else ("", "")
            name = f"{package}.{entry.name}" if entry.name in self._infos else entry.name
            origin = f"entry point {entry.value} of {package}"
            try:
                self.add(entry.load(), PluginInfo(name, version, origin, package))
            except (Exception, SystemExit) as error:  # reported, so that the others still load
                problem = f"{type(error).__name__}: {error}"
                self._infos[name] = PluginInfo(name, version, origin, package, error=problem)
        for info in list(self._infos.values()):
            if info.error:
                warnings.warn(
                    f"The plugin {info} failed to load, and is left out: {info.error}. Repair or "
                    f"uninstall it, or set {DISABLE}=1 to load no plugins.",
                    QuiltWarning,
                    stacklevel=2,
                )


def _checked(plugin: Any, name: str) -> Any:
    """The object that holds the hooks, after a trial registration."""
    if inspect.isclass(plugin):
        plugin = plugin()
    elif inspect.isfunction(plugin):
        plugin = type(name, (), {plugin.__name__: staticmethod(plugin)})()
    trial = pluggy.PluginManager(hookspecs.PROJECT)
    trial.add_hookspecs(hookspecs)
    known = ", ".join(vars(trial.hook))
    try:
        trial.register(plugin, name)
        trial.check_pending()
    except pluggy.PluginValidationError as error:
        raise QuiltError(f"The plugin {name} is invalid: {error}. The hooks: {known}") from error
    hooks = [each for hook in trial.get_hookcallers(plugin) or () for each in hook.get_hookimpls()]
    if not hooks:
        raise QuiltError(f"The plugin {name} has no hooks. Put @tq.hookimpl on one of: {known}")
    if any(each.wrapper or each.hookwrapper for each in hooks):
        raise QuiltError(
            f"The plugin {name} has a hook wrapper, but no plugin may alter another's answer. "
            "Use plain @tq.hookimpl"
        )
    return plugin


#: Entry points belong to the process, so this does too.
PLUGINS = Plugins()


def register(plugin: P, name: str | None = None) -> P:
    """Register a module, class, object or single function that has ``@tq.hookimpl`` hooks.

    It replaces the plugin of the same name, which is the class's or module's unless given, so a
    notebook cell can run again. Returns ``plugin``, and so works as a decorator.
    """
    name = name or _default_name(plugin)
    if name == hookspecs.PROJECT:
        raise QuiltError(f"{name!r} is the name of the built-in passes. Give another name.")
    PLUGINS.infos()
    module = (
        plugin.__name__ if isinstance(plugin, types.ModuleType) else _defined(plugin).__module__
    )
    PLUGINS.add(plugin, PluginInfo(name, origin=f"registered from {module}"))
    return plugin


def unregister(plugin: Any) -> None:
    """Remove a plugin, given as it was registered or by name."""
    name = plugin if isinstance(plugin, str) else _default_name(plugin)
    removable = [each for each in PLUGINS.infos() if each != hookspecs.PROJECT]
    if name not in removable:
        raise QuiltError(f"No plugin {name!r} can be removed. These can: {removable}.")
    PLUGINS.remove(name)


def _defined(plugin: Any) -> Any:
    return plugin if hasattr(plugin, "__name__") else type(plugin)


def _default_name(plugin: Any) -> str:
    return str(_defined(plugin).__name__)
