"""Leave to Python what Dynamo would trace with another meaning, such as ``x.data = y``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt.front.tracing.foreach import pairs_interfere
from torchquilt.front.tracing.python_state import Objection
from torchquilt.guards.extract import TENSOR_HISTORY

_AT_RETURN = "replace_tos_if_return_is_generator"
#: Dynamo answers these for a tensor that it was given, with no guard.
_HISTORY = ("is_leaf", "grad_fn", "_base")


@contextlib.contextmanager
def meanings_kept(object_to: Objection) -> Iterator[None]:
    """For the length of one trace, under the compile lock."""
    generator = dynamo.variables.functions.LocalGeneratorObjectVariable
    frame = dynamo.symbolic_convert.InstructionTranslator
    rebuild, at_return = generator.reconstruct, getattr(frame, _AT_RETURN)
    any_frame = dynamo.symbolic_convert.InstructionTranslatorBase
    add, call = dynamo.OutputGraph.create_proxy, any_frame.call_function
    tensor = dynamo.variables.TensorVariable
    look_up = tensor.var_getattr

    def stay_lazy(tx: Any, run_to_end: Callable[[], None]) -> None:
        """Dynamo computes at once all that a generator which outlives the graph has to yield."""
        calls = tx.output.count_calls()
        run_to_end()
        if tx.output.count_calls() > calls:
            object_to(tx, "a generator computes its tensors only when it is asked for them")

    def create_proxy(output: Any, kind: str, target: Any, *rest: Any, **named: Any) -> Any:
        # This is how Dynamo spells the assignment. The gradient would go to the new tensor.
        if target is torch.Tensor.set_ and rest[0][0].node.meta["example_value"].requires_grad:
            object_to(output.current_tx, "it sets .data of a tensor that needs a gradient")
        if rest and pairs_interfere(target, rest[0]):
            object_to(output.current_tx, "one pair of a _foreach_ op reads what another writes")
        return add(output, kind, target, *rest, **named)

    def call_function(tx: Any, function: Any, args: Any, kwargs: Any) -> None:
        # Dynamo writes a dictionary's new items back, and not its new order.
        members = vars(function.realize())
        name = getattr(members.get("descriptor"), "__name__", members.get("name"))
        if name == "move_to_end" and getattr(members.get("obj"), "source", None):
            object_to(tx, "it reorders an OrderedDict that outlives the call")
        if _cuts_gradients(function.realize(), args, kwargs):
            object_to(tx, "a reentrant checkpoint has no argument that needs a gradient")
        call(tx, function, args, kwargs)

    def var_getattr(variable: Any, tx: Any, name: str) -> Any:
        if name == "_version":
            object_to(tx, "it reads how often a tensor was changed in place")
        if name in _HISTORY and variable.source is not None:
            kind = functools.partial(TENSOR_HISTORY, name=name)
            dynamo.install_guard(variable.source.make_guard(kind))
        return look_up(variable, tx, name)

    with (
        dynamo.replaced(tensor, "var_getattr", var_getattr),
        dynamo.replaced(any_frame, "call_function", call_function),
        dynamo.replaced(
            generator, "reconstruct", lambda v, code: stay_lazy(code.tx, lambda: rebuild(v, code))
        ),
        dynamo.replaced(frame, _AT_RETURN, lambda tx: stay_lazy(tx, lambda: at_return(tx))),
        dynamo.replaced(dynamo.OutputGraph, "create_proxy", create_proxy),
    ):
        yield


def _cuts_gradients(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a checkpoint whose weights get no gradient in eager."""
    kinds = dynamo.variables
    if type(function) is not kinds.higher_order_ops.CheckpointHigherOrderVariable:
        return False
    reentrant = kwargs.get("use_reentrant")
    if not torch.is_grad_enabled() or (reentrant and reentrant.as_python_constant() is False):
        return False
    return not any(isinstance(each, kinds.TensorVariable) and each.requires_grad for each in args)
