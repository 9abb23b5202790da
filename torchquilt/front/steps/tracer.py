"""Have Dynamo go on through ``backward()``, ``optimizer.step()`` and ``zero_grad()``.

Each joins the graph where it is known to do there what eager does. Anywhere else the graph breaks,
with the reason, and Python runs that call.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from torchquilt._compat import dynamo, optim
from torchquilt.front.blocks.gradients import IS_LOSS
from torchquilt.front.steps.gradients import (
    CannotJoin,
    Gradients,
    OtherLeaves,
    history,
    likely_reached,
)
from torchquilt.front.steps.graph import Joined
from torchquilt.front.steps.leaves import NewLeaves
from torchquilt.front.steps.optimizers import Groups, Stepper, why_beside
from torchquilt.front.steps.rules import UpdateWeights, rule_for
from torchquilt.front.tracing.frame import Call, summary
from torchquilt.front.tracing.python_state import break_graph

Compile = Callable[[GraphModule, list[Any]], Callable[..., Any]]


class StepTracer:
    """Follows the parts of a training step through the traces of one frame."""

    def __init__(self, call: Call) -> None:
        self._code = call.code
        #: For each backward by number, the inputs that it was found to reach.
        self._reaches: dict[int, frozenset[str]] = {}
        #: Why nothing joins this frame's graph, once that has been tried.
        self._refusal: str | None = None
        self._has_failed = False
        self._joined: Joined | None = None
        self._leaves = NewLeaves(call.code)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """For the length of one trace, under the compile lock."""
        kinds, translator = dynamo.variables, dynamo.symbolic_convert.InstructionTranslatorBase
        inline, attribute = translator.inline_user_function_return, optim.Variable.var_getattr

        def call(tx: Any, function: Any, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
            result = self._call(tx, function.get_code(), args, kwargs)
            return inline(tx, function, args, kwargs, *more, **named) if result is None else result

        def backward(loss: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            return self._backward(tx, loss, [*args, *kwargs.values()])

        self._joined, self._has_failed = None, False
        with (
            dynamo.replaced(translator, "inline_user_function_return", call),
            dynamo.replaced(kinds.TensorVariable, "method_backward", backward),
            dynamo.replaced(optim.Variable, "var_getattr", _attribute_of(attribute)),
            self._leaves.intercepting(),
        ):
            yield

    def around(self, compile_graph: Compile) -> Compile:
        """``compile_graph``, for a graph that a step may have joined."""

        def compile_step(graph_module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            joined = self._joined
            joined = joined if joined and joined.output is dynamo.current_output() else None
            self._leaves.check(graph_module, inputs, has_step=bool(joined and joined.backwards))
            if joined is None:
                return compile_graph(graph_module, inputs)
            self._has_failed = True
            run = joined.compiled(graph_module, inputs, compile_graph)
            self._has_failed = False
            return run

        return compile_step

    def learns_from(self, error: Exception) -> bool:
        """After a failed trace: whether it has shown how the step must be traced."""
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, OtherLeaves) and cause.number not in self._reaches:
            self._reaches[cause.number] = cause.names
        elif isinstance(cause, CannotJoin):
            self._refusal = cause.args[0]
        else:
            return self._leaves.retreat()
        return True

    def retreat(self, error: Exception) -> bool:
        """After a failed trace: join nothing more. False if nothing had joined."""
        if self._has_failed:
            cause = summary(getattr(error, "inner_exception", error))
            self._refusal = f"the graph could not be compiled with it ({cause})"
        return self._has_failed

    def _graph(self, tx: Any, what: str) -> Joined:
        """What has joined so far. Dynamo may have started the frame again since."""
        output = tx.output
        if self._refusal:
            _beside(tx, what, self._refusal)
        if output.root_tx.f_code is not self._code or not output.is_root_tracer():
            _beside(tx, what, "it is called from a block that is traced by itself")
        if self._joined is None or self._joined.output is not output:
            self._joined = Joined(output)
        return self._joined

    def _call(self, tx: Any, code: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """The result of a call that is ours to trace; otherwise None."""
        if code is _zero_grad.__code__:
            return _clear(tx, args[0], _sets_to_none(tx, args, kwargs))
        if code is torch.nn.Module.zero_grad.__code__ and _sets_to_none(tx, args, kwargs):
            return _builtin(tx, _clear_module, args[0])
        if not (optim.is_optimizers_code(code) and args):
            return None
        owner = getattr(args[0].realize(), "value", None)
        if isinstance(owner, torch.optim.lr_scheduler.LRScheduler):
            _beside(tx, f"scheduler.{code.co_name}()", "it changes only numbers of Python's")
        if not isinstance(owner, torch.optim.Optimizer):
            return None
        if code is not optim.step_code():
            _beside(tx, f"optimizer.{code.co_name}()", "it is not part of a step")
        if not all(map(_is_none, [*args[1:], *kwargs.values()])):
            _beside(tx, "optimizer.step()", "it is given a closure")
        return self._step(tx, owner)

    def _backward(self, tx: Any, loss: Any, options: Sequence[Any]) -> Any:
        joined = self._graph(tx, "backward()")
        node, output = loss.as_proxy().node, tx.output
        value = node.meta["example_value"]
        if not all(_is_none(each) or _is(each, False) for each in options):
            _beside(tx, "backward()", "it is given arguments")
        if value.grad_fn is None or value.ndim or node.op == "placeholder":
            _beside(tx, "backward()", "its loss is not a number that this graph has computed")
        if output.side_effects.tensor_hooks or output.backward_state:
            _beside(tx, "backward()", "the step registers a hook")
        if optim.has_checkpoint(output.graph):
            _beside(tx, "backward()", "activation checkpointing needs a backward of its own")
        inputs = {
            source.name: each
            for source, each in output.input_source_to_var.items()
            if getattr(each, "requires_grad", False) and each.as_proxy().node.users
        }
        likely = likely_reached(node)
        guess = {name for name, each in inputs.items() if each.as_proxy().node in likely}
        names = self._reaches.get(joined.backwards, guess)
        leaves = [each for name, each in inputs.items() if name in names]
        for leaf in leaves:
            _guard_plain_leaf(tx, leaf)
        target = Gradients(joined.backwards, list(inputs), [name in names for name in inputs])
        given = loss.as_proxy(), [each.as_proxy() for each in inputs.values()]
        made = dynamo.wrap_fx_proxy(tx, output.create_proxy("call_function", target, given, {}))
        node.meta[IS_LOSS] = True
        joined.backwards += 1
        joined.spent.update(history([value]))
        for leaf, gradient in zip(leaves, made.unpack_var_sequence(tx), strict=True):
            if _is_none(earlier := _gradient_of(tx, leaf)):
                _builtin(tx, setattr, leaf, "grad", gradient)
                joined.replaced.add(leaf.as_proxy().node)
            else:
                earlier.call_method(tx, "add_", [gradient], {})
        return dynamo.variables.ConstantVariable.create(None)

    def _step(self, tx: Any, optimizer: torch.optim.Optimizer) -> Any:
        what = "optimizer.step()"
        joined = self._graph(tx, what)
        if reason := why_beside(optimizer):
            _beside(tx, what, reason)
        if any(each.optimizer.state is optimizer.state for each, _ in joined.steps):
            _beside(tx, what, "the graph has stepped this optimizer already")
        effects = tx.output.side_effects
        parts = (optimizer, optimizer.param_groups, *optimizer.param_groups)
        followed = (effects.id_to_variable.get(id(part)) for part in parts)
        if any(each is not None and effects.is_modified(each) for each in followed):
            _beside(tx, what, "the step sets the optimizer's options first")
        stepper = Stepper(optimizer)
        weights = _weights(tx, stepper)
        gradients = [_gradient_of(tx, weight) for weight in weights]
        if reason := stepper.plan([i for i, each in enumerate(gradients) if not _is_none(each)]):
            _beside(tx, what, reason)
        nodes = []
        for cohort in stepper.cohorts:
            own, target = cohort.positions, UpdateWeights(cohort.rule)
            given = tuple([each[i].as_proxy() for i in own] for each in (weights, gradients))
            proxy = tx.output.create_proxy("call_function", target, given, {})
            proxy.node.meta["example_value"] = None
            nodes.append(proxy.node)
        joined.steps.append((stepper, nodes))
        return dynamo.variables.ConstantVariable.create(None)


def _beside(tx: Any, what: str, reason: str) -> NoReturn:
    break_graph(tx, f"{what} runs beside the graph, because {reason}")


def _attribute_of(dynamos: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's own way changes the user's optimizer, and cannot follow its methods."""

    def attribute(variable: Any, tx: Any, name: str) -> Any:
        optimizer, kinds = variable.value, dynamo.variables
        method = None
        if name == "step" and getattr(type(optimizer).step, "__code__", None) is optim.step_code():
            method = type(optimizer).step
        elif name == "zero_grad" and name not in vars(optimizer):
            is_torchs = type(optimizer).zero_grad is torch.optim.Optimizer.zero_grad
            method = _zero_grad if is_torchs else None
        elif name == "state" and rule_for(optimizer):
            _beside(tx, "reading optimizer.state", "a graph that steps changes it unseen")
        elif name == "param_groups":
            return kinds.UserDefinedObjectVariable.var_getattr(variable, tx, name)
        if method is None:
            return dynamos(variable, tx, name)
        source = dynamo.source.AttrSource(variable.source, name)
        return kinds.UserMethodVariable(method, variable, source=source)

    return attribute


def _zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    """Stands in a trace for ``Optimizer.zero_grad``, which Dynamo is told not to enter."""


def _clear_module(module: torch.nn.Module) -> None:
    """Traced for ``Module.zero_grad``, which looks at each gradient, and so has it guarded."""
    for weight in module.parameters():
        weight.grad = None


def _sets_to_none(tx: Any, args: Sequence[Any], kwargs: Any) -> bool:
    given = [*args[1:], *kwargs.values()]
    if len(given) > 1 or kwargs.keys() - {"set_to_none"}:
        _beside(tx, "zero_grad()", "it is given unknown arguments")
    return not given or bool(given[0].as_python_constant())


def _clear(tx: Any, optimizer: Any, to_none: bool) -> Any:
    for weight in _weights(tx, Groups(optimizer.value)):
        if to_none:
            _builtin(tx, setattr, weight, "grad", None)
        elif not _is_none(gradient := _gradient_of(tx, weight)):
            if gradient.requires_grad:
                _beside(tx, "zero_grad()", "a gradient has a history")
            gradient.call_method(tx, "zero_", [], {})
    return dynamo.variables.ConstantVariable.create(None)


def _weights(tx: Any, groups: Groups) -> list[Any]:
    """Dynamo's variables for the weights. The trace holds while ``groups`` sees no change."""
    sources = dynamo.source
    home = sources.GlobalSource(tx.output.install_global(optim.GLOBAL_NAME, groups))
    _guard(sources.AttrSource(home, "change"), "CONSTANT_MATCH")
    listed = sources.AttrSource(home, "weights")
    return [
        dynamo.builder.VariableBuilder(tx, sources.GetItemSource(listed, i))(weight)
        for i, weight in enumerate(groups.weights)
    ]


def _guard_plain_leaf(tx: Any, leaf: Any) -> None:
    """Autograd would run a hook, or go on into a history that the graph does not have."""
    tensor = leaf.as_proxy().node.meta["grapharg"].example
    if not (tensor.is_leaf and tensor.requires_grad):
        _beside(tx, "backward()", "its loss comes from tensors that were computed before the graph")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        _beside(tx, "backward()", "a parameter is a tensor subclass")
    if optim.has_gradient_hooks(tensor):
        _beside(tx, "backward()", "a parameter has a hook")
    if type(tensor) is torch.Tensor:
        _guard(dynamo.source.AttrSource(leaf.source, "is_leaf"), "CONSTANT_MATCH")
    for name in optim.GRADIENT_HOOKS:
        kind = "CONSTANT_MATCH" if getattr(tensor, name) is None else "SEQUENCE_LENGTH"
        _guard(dynamo.source.AttrSource(leaf.source, name), kind)


def _guard(source: Any, kind: str) -> None:
    dynamo.install_guard(source.make_guard(getattr(dynamo.GuardBuilder, kind)))


def _builtin(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Trace a call of ``function``. What is not a variable yet is taken as a constant."""
    tracker = dynamo.variables.VariableTracker
    given = [each if isinstance(each, tracker) else tracker.build(tx, each) for each in args]
    return tracker.build(tx, function).call_function(tx, given, {})


def _gradient_of(tx: Any, tensor: Any) -> Any:
    return _builtin(tx, getattr, tensor, "grad").realize()


def _is(variable: Any, constant: Any) -> bool:
    return bool(variable.is_python_constant()) and variable.as_python_constant() is constant


def _is_none(variable: Any) -> bool:
    return _is(variable, None)
