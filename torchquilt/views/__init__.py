"""Reports, displays and dumps. Importing this gives the lower layers' types their displays."""

from importlib import import_module
from typing import Any

from torchquilt.regions import display


def _pages() -> Any:
    return import_module("torchquilt.views.pages")


display.html.register(display.Displayed, lambda value: _pages().page(value).html())
display.text.register(display.Displayed, lambda value: _pages().page(value).text())
display.records.register(display.Displayed, lambda value: _pages().records(value))
