"""What passes between a block and the objects that it is given, such as a key-value cache.

Whatever the block does to such an object is a request: a call, an attribute, an item. Dynamo traces
each request anew for every block. The block's own code sees only the answers, so its trace serves
another block for as long as the answers agree.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core, dynamo
from torchquilt.front.blocks.arguments import traced_value
from torchquilt.front.blocks.op import Layout
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.sizes import is_known
from torchquilt.front.blocks.stretches import Stack
from torchquilt.guards import state
from torchquilt.guards.paths import Path


@dataclass(frozen=True)
class Received:
    """The n-th value that the block has received."""

    index: int


@dataclass(frozen=True)
class Attribute:
    """One of the block's own values that it passes on, such as its layer index."""

    path: Path
    source: Any


@dataclass(frozen=True, eq=False)
class Constant:
    """A variable that is the same for every block."""

    variable: Any


@dataclass(frozen=True, eq=False)
class Built:
    """A tuple, list, dict or slice that the block has built. One of these is one object."""

    kind: type
    items: tuple[Any, ...]


#: Says where a value comes from. A ``Node`` is a tensor or a size of the recorded call.
Term = Received | Attribute | Constant | Built | Node


@dataclass(frozen=True)
class Request:
    """``function(*args, **kwargs)``, and what the block learnt from it."""

    function: Term
    args: tuple[Term, ...]
    kwargs: dict[str, Term]
    stack: Stack
    #: None if the block got nothing back.
    answer: Any


class Exchange:
    """The values that one call of a block has received or handed out, in order."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        #: The positions of the objects, by the id of their variables; of tensors, of their fakes.
        self.objects: dict[int, int] = {}
        self.tensors: dict[int, int] = {}
        #: The positions of the tensors that the block has handed out.
        self.handed_out: set[int] = set()
        #: The lists and dicts that the block has handed out, with what they held.
        self._lent: list[tuple[Any, list[Any]]] = []

    def receive(self, variable: Any) -> Any:
        """Keep ``variable``, and return all that the block can learn of it with no request."""
        kinds, variable = dynamo.variables, variable.realize()
        if type(variable) in (kinds.TupleVariable, kinds.lists.SizeVariable):
            return type(variable), *map(self.receive, variable.items)
        if is_constant(variable):
            value = variable.as_python_constant()
            return (type(value), repr(value)) if state.is_plain(value) else state.Itself(value)
        if any(variable is lent for lent, _ in self._lent):
            raise Refused("it gets back a list or a dict that it has handed out")
        position = len(self.values)
        self.values.append(variable)
        if isinstance(variable, kinds.SymNodeVariable):
            if not is_known(variable.sym_num):
                raise Refused("it is given a number that depends on data")
            return variable.sym_num
        if not isinstance(variable, kinds.TensorVariable):
            return type(variable), self.objects.setdefault(id(variable), position)
        fake = traced_value(variable)
        is_dense = type(fake) is core.FakeTensor and fake.layout is torch.strided
        if type(variable) is not kinds.TensorVariable or not is_dense or not _is_plain(fake):
            raise Refused("it is given a tensor that is not a plain dense one")
        return variable.python_type(), self.tensors.setdefault(id(fake), position), Layout.of(fake)

    def receive_arguments(self, args: Any, kwargs: Any) -> Any:
        """As ``receive``. An integer or a string is kept apart, since it may only be passed on."""

        def receive(variable: Any) -> Any:
            variable = variable.realize()
            if is_constant(variable) and type(variable.as_python_constant()) in (int, str):
                self.values.append(variable)
                return Received(len(self.values) - 1), variable.python_type()
            return self.receive(variable)

        return tuple(kwargs), *map(receive, (*args, *kwargs.values()))

    def tensor_variables(self) -> list[Any]:
        """A variable for each distinct tensor."""
        return [self.values[position] for position in self.tensors.values()]

    def hand_out(self, variable: Any) -> None:
        """Note a tensor that leaves the block, so that it is known if it comes back."""
        if isinstance(variable, dynamo.variables.TensorVariable):
            self.handed_out.add(len(self.values))
            self.receive(variable)

    def lend(self, variable: Any) -> None:
        """Note a list or a dict that the block hands out."""
        self._lent.append((variable, _contents(variable)))

    def check_lent(self) -> None:
        """Both sides can see such a container, so it must stay as it was."""
        for variable, contents in self._lent:
            now = _contents(variable)
            if len(now) != len(contents) or not all(map(_is_same, now, contents)):
                raise Refused("a list or a dict changes after the block has handed it out")


def built(kind: type, items: list[Any]) -> Any:
    """Dynamo's variable for a ``Built``, given those of its items."""
    kinds, new = dynamo.variables, dynamo.side_effects.ValueMutationNew()
    if kind is kinds.ConstDictVariable:
        return kind(dict(zip(items[::2], items[1::2], strict=True)), mutation_type=new)
    return kind(items, mutation_type=new) if kind is kinds.ListVariable else kind(items)


def items_of(variable: Any) -> list[Any] | None:
    """What ``built`` takes to make ``variable`` again; None if it is of another kind."""
    kinds = dynamo.variables
    if type(variable) in (kinds.TupleVariable, kinds.lists.SizeVariable, kinds.SliceVariable):
        return list(variable.items)
    is_new = variable.source is None and variable.mutation_type is not None
    if is_new and type(variable) in (kinds.ListVariable, kinds.ConstDictVariable):
        return _contents(variable) if variable.python_type() in (list, dict) else None
    return None


def is_builtin(variable: Any, *among: Any) -> bool:
    """Whether ``variable`` is one of Python's builtins or operators; if any are given, of those."""
    variable = variable.realize()
    # Since torch 2.13 some have classes of their own, which all end so.
    if not type(variable).__name__.endswith("BuiltinVariable"):
        return False
    return not among or variable.as_python_constant() in among


def is_constant(variable: Any) -> bool:
    """Whether ``variable`` is a value that nothing can change: a number, a class, a builtin."""
    kinds = dynamo.variables
    if type(variable) is kinds.ConstantVariable:
        return state.is_plain(variable.value)
    is_member = isinstance(vars(variable).get("value"), enum.Enum)
    return is_member or isinstance(variable, kinds.UserDefinedClassVariable) or is_builtin(variable)


def stand_in_for(variable: Any, on_read: Callable[[], None]) -> Any:
    """A lazy variable for the constant ``variable``. Dynamo calls ``on_read`` if it is used."""

    class Cache(dynamo.variables.lazy.LazyCache):
        def realize(self) -> None:
            on_read()
            self.vt = variable

    cache = Cache(variable.as_python_constant(), dynamo.source.ConstantSource("argument"))
    return dynamo.variables.LazyVariableTracker(cache)


def _is_plain(fake: torch.Tensor) -> bool:
    return not (fake.is_conj() or fake.is_neg()) and all(map(is_known, fake.shape))


def _contents(variable: Any) -> list[Any]:
    if isinstance(variable.items, dict):
        return [each for key, value in variable.items.items() for each in (key.vt, value)]
    return list(variable.items)


def _is_same(first: Any, second: Any) -> bool:
    return first.unwrap() is second.unwrap()
