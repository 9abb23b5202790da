"""A block's arguments and results: as Dynamo's variables, as plain values, and as stand-ins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt._compat import core, dynamo
from torchquilt._compat.fields import has_symbolic_sizes
from torchquilt.front.blocks.op import Layout
from torchquilt.front.blocks.refusal import NeedsItsCaller, Refused
from torchquilt.front.blocks.uses import Uses, is_tensor
from torchquilt.front.blocks.writes import CONSTANTS

#: The properties of a tensor that its ``Layout`` settles, or that the graph computes.
_SETTLED = {
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "itemsize", "nbytes"),
    *("T", "mT", "H", "mH", "real", "imag", "data", "__class__"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_mtia", "is_mkldnn"),
    *("is_nested", "is_quantized", "is_sparse", "is_sparse_csr"),
}
#: Methods that tell of a tensor's history or memory, and not of its values or its layout.
_UNSETTLED = {
    *("storage_offset", "storage", "untyped_storage", "data_ptr", "const_data_ptr", "is_set_to"),
    *("is_inference", "is_pinned", "is_shared", "_is_view"),
}


@dataclass(frozen=True)
class Argument:
    """The n-th tensor among a call's arguments."""

    index: int


@dataclass(frozen=True)
class Result:
    """The n-th result of a block's graph."""

    index: int


class Arguments:
    """The arguments of one call in the outer trace."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        #: Dynamo's variable for each distinct tensor.
        self.tensors: list[Any] = []
        #: ``(args, kwargs)`` as plain values, with an ``Argument`` for each tensor.
        self.call = self._plain((tuple(args), dict(kwargs)))
        self.layouts = [Layout.of(traced_value(tensor)) for tensor in self.tensors]
        self.are_parameters = [t.python_type() is torch.nn.Parameter for t in self.tensors]

    def key(self) -> str:
        """Equal for calls that have equal stand-ins."""
        return repr((self.call, self.layouts, self.are_parameters))

    def stand_ins(self) -> tuple[list[torch.Tensor], Any]:
        """A blank tensor for each, and ``(args, kwargs)`` with those."""
        tensors = [
            torch.nn.Parameter(layout.empty(), layout.requires_grad)
            if is_parameter
            else layout.empty().requires_grad_(layout.requires_grad)
            for layout, is_parameter in zip(self.layouts, self.are_parameters, strict=True)
        ]
        return tensors, core.pytree.tree_map_only(Argument, lambda a: tensors[a.index], self.call)

    def results(self, returned: Any, results: list[Any]) -> Any:
        """What the block returns, as Dynamo's variables."""
        kinds = dynamo.variables
        if isinstance(returned, Result | Argument):
            return (results if isinstance(returned, Result) else self.tensors)[returned.index]
        if type(returned) not in (tuple, list):
            return kinds.ConstantVariable.create(returned)
        items = [self.results(item, results) for item in returned]
        kind = kinds.TupleVariable if type(returned) is tuple else kinds.ListVariable
        return kind(items, mutation_type=dynamo.side_effects.ValueMutationNew())

    def _plain(self, value: Any) -> Any:
        kinds = dynamo.variables
        if type(value) in (tuple, list):
            return type(value)(map(self._plain, value))
        if type(value) is dict:
            return {key: self._plain(item) for key, item in value.items()}
        value = value.realize()
        if type(value) is kinds.TensorVariable and is_static_tensor(traced_value(value)):
            known = [
                i for i, t in enumerate(self.tensors) if traced_value(t) is traced_value(value)
            ]
            self.tensors += [] if known else [value]
            return Argument(known[0] if known else len(self.tensors) - 1)
        if type(value) is kinds.ConstantVariable:
            return value.as_python_constant()
        if type(value) in (kinds.TupleVariable, kinds.ListVariable):
            return self._plain(value.python_type()(value.items))
        if type(value) is kinds.ConstDictVariable and value.python_type() is dict:
            value.install_dict_keys_match_guard()
            if all(type(key.vt.realize()) is kinds.ConstantVariable for key in value.items):
                return {self._plain(k.vt): self._plain(v) for k, v in value.items.items()}
        if isinstance(value, kinds.TensorVariable | kinds.SymNodeVariable):
            raise NeedsItsCaller("an argument has a dynamic size, or is not a plain dense tensor")
        raise NeedsItsCaller(f"it is given a {value.python_type_name()}, which it may change")


def check_lack(tx: Any, tensors: list[Any], names: set[str]) -> None:
    """A trace found that the tensors it was given lack ``names``. Guard that these do too."""
    for name in sorted(names):
        if any(each.call_obj_hasattr(tx, name).as_python_constant() for each in tensors):
            raise Refused(f"it reads the attribute {name} of a tensor that it is given")


def check_questions(
    uses: Uses, is_given: Callable[[Any], bool], is_own: Callable[[Any], bool]
) -> set[str]:
    """Refuse a trace that asked what no layout settles. Return the attributes that it missed."""
    missed = set()
    for variable, name in uses.asked:
        if variable is None or not is_tensor(variable) or name in _SETTLED:
            continue
        if not hasattr(torch.Tensor, name):
            missed |= set() if is_own(variable) else {name}
        elif name in _UNSETTLED or not callable(getattr(torch.Tensor, name)):
            raise Refused(f"it reads a tensor's {name}, which may differ from call to call")
    for pair in uses.compared:
        first, second = (each.unwrap() for each in pair)
        if _may_be(first, torch.Tensor) and _may_be(second, torch.Tensor):
            unknown = is_given(first) != is_given(second)
        else:
            unknown = all(_may_be(each, (tuple, list, dict)) for each in (first, second))
            unknown &= is_given(first) or is_given(second)
        if unknown:
            raise Refused("it asks whether an argument is some other object")
    if any(is_given(each) and _may_be(each.unwrap(), torch.Tensor) for each in uses.hashed):
        raise Refused("it uses the identity of an argument")
    return missed


def _may_be(variable: Any, kinds: Any) -> bool:
    try:
        kind = variable.python_type() if variable.is_realized() else variable.peek_type()
    except NotImplementedError:  # an attribute that Dynamo has yet to look up
        return True
    return issubclass(kind, kinds)


def is_argument(variable: Any) -> bool:
    """In a trace on stand-ins: whether ``variable`` comes from the block's arguments."""
    name = variable.source.name if variable.source else ""
    return "L['args']" in name or "L['kwargs']" in name


def is_attribute(variable: Any) -> bool:
    """In a trace on stand-ins: whether ``variable`` comes from the block itself."""
    return variable.source is not None and "L['block']" in variable.source.name


def returned_by(first: Any, again: Any, index: dict[int, Argument]) -> Any:
    """The plain form of a block's result, from two runs of the bytecode that builds it."""
    lists: set[int] = set()

    def plain(value: Any, other: Any) -> Any:
        if type(value) is list and (value is other or id(value) in lists):
            raise Refused("it returns a list that something else holds too")
        if type(value) in (tuple, list):
            lists.add(id(value))
            return type(value)(map(plain, value, other))
        if isinstance(value, Result) or type(value) in CONSTANTS:
            return value
        if id(value) in index:
            return index[id(value)]
        raise Refused(f"it returns a {type(value).__name__}, not tensors in tuples or lists")

    return plain(first, again)


def traced_value(variable: Any) -> Any:
    """The fake tensor behind one of Dynamo's variables."""
    return variable.as_proxy().node.meta["example_value"]


def is_static_tensor(value: Any) -> bool:
    """Whether ``value`` is a traced dense tensor, all of whose sizes are known."""
    return (
        type(value) is core.FakeTensor
        and value.layout is torch.strided
        and not (has_symbolic_sizes(value) or value.is_conj() or value.is_neg())
    )
