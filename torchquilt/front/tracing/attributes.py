"""Note which attributes a trace asks of each class of object, whether Dynamo guards them or not."""

import contextlib
import inspect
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
        return look_up(variable, tx, name)

    with dynamo.replaced(kind, "var_getattr", var_getattr):
        yield
    for cls, name in asked:
        read.setdefault(describe(cls), set()).add(name)
