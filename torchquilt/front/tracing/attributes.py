"""Note which attributes a trace asks of each class of object, whether Dynamo guards them or not."""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt.guards.guard import describe

#: The names that were asked of instances, by the description of their class.
AttributesRead = dict[str, set[str]]

_MODULE_CODE = inspect.getfile(torch.nn.Module)


@contextlib.contextmanager
def attributes_noted(read: AttributesRead) -> Iterator[None]:
    """Add to ``read``, for the length of one trace, under the compile lock."""
    kind = dynamo.variables.UserDefinedObjectVariable
    look_up = kind.var_getattr
    asked: set[tuple[type, str]] = set()

    def var_getattr(variable: Any, tx: Any, name: str) -> Any:
        # nn.Module goes through __dict__ only to reach its own tables.
        if name != "__dict__" or tx.output.current_tx.f_code.co_filename != _MODULE_CODE:
            asked.add((type(variable.value), name))
            if name == "__dict__" and variable.source and _may_list(tx.output.current_tx.f_code):
                # Dynamo guards each attribute that a loop meets, and not that there is no other.
                members = dynamo.source.AttrSource(variable.source, name)
                dynamo.install_guard(members.make_guard(dynamo.GuardBuilder.DICT_KEYS_MATCH))
        return look_up(variable, tx, name)

    with dynamo.replaced(kind, "var_getattr", var_getattr):
        yield
    for cls, name in asked:
        read.setdefault(describe(cls), set()).add(name)


def _may_list(code: types.CodeType) -> bool:
    """Attribute protocols use ``__dict__`` to reach one name. Other code may look at them all."""
    return code.co_name not in ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")
