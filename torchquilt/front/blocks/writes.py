"""What a trace has so far written to objects that existed before it."""

import types
from typing import Any, NamedTuple

from torchquilt._compat import dynamo
from torchquilt.front.blocks.refusal import Refused
from torchquilt.guards.guard import equal

CONSTANTS = (types.NoneType, bool, int, float, str)


class Writes(NamedTuple):
    """Dynamo holds writes back until the traced code runs, so the real objects lack them."""

    #: Dynamo's variable for each object that would change, by the object's id.
    changed: dict[int, Any]
    #: Attributes that were set and then put back: the owner's source, the name and the value.
    restored: list[tuple[Any, str, Any]]


def writes_of(output: Any) -> Writes:
    """The writes pending in Dynamo's ``OutputGraph``."""
    effects, writes = output.side_effects, Writes({}, [])
    new = dynamo.side_effects.AttributeMutationNew, dynamo.side_effects.ValueMutationNew
    for key, variable in effects.id_to_variable.items():
        if not variable.is_realized() or isinstance(variable.mutation_type, new):
            continue
        if effects.is_modified(variable):
            stored = effects.store_attr_mutations.get(variable)
            if stored and all(_is_as_it_was(variable, *store) for store in stored.items()):
                writes.restored.extend(
                    (variable.source, n, vars(variable.value)[n]) for n in stored
                )
            else:
                writes.changed[key] = variable
    return writes


def check_unchanged(changed: dict[int, Any], read: list[Any]) -> None:
    """A block is matched against real objects, which lack the writes that are ``changed``."""
    kinds, keys = dynamo.variables, set(map(id, read)) if changed else set()
    for key, variable in changed.items():
        if key in keys or isinstance(variable, kinds.NewGlobalVariable | kinds.CellVariable):
            raise Refused("it may read an attribute or a global that the model has just set")


def _is_as_it_was(owner: Any, name: str, stored: Any) -> bool:
    if type(owner) is not dynamo.variables.UserDefinedObjectVariable or owner.source is None:
        return False
    members = getattr(owner.value, "__dict__", {})
    if not name.isidentifier() or type(members.get(name, members)) not in CONSTANTS:
        return False
    return stored.is_python_constant() and equal(stored.as_python_constant(), members[name])
