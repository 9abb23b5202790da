"""The names that the plugin layer adds to ``torchquilt``."""

from torchquilt.plugins.discovery import register as register_plugin
from torchquilt.plugins.discovery import unregister as unregister_plugin
from torchquilt.plugins.hookspecs import hookimpl
from torchquilt.plugins.registry import installed as installed_plugins

__all__ = ["hookimpl", "installed_plugins", "register_plugin", "unregister_plugin"]
