"""Trace ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN`` step by step, where that is worth its time.

The steps are then ordinary ops, which are fused and captured with the layers around them.
Anywhere else the graph breaks, and torch's own kernel runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchquilt._compat import core, dynamo
from torchquilt.front.tracing.python_state import break_graph

#: The most cells that one call is unrolled to: its length, by its layers, by its directions.
MAX_CELLS = 128
_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_LAYERS = "_rnn_helper"


@contextlib.contextmanager
def recurrent_layers_unrolled() -> Iterator[None]:
    """For the length of one trace, under the compile lock."""
    kind, ops = dynamo.variables.TorchInGraphFunctionVariable, dynamo.decompositions
    trace = kind.call_function

    def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if any(variable.value is each for each in _KERNELS) and (reason := _hindrance(args)):
            break_graph(tx, f"a recurrent layer runs beside the graph, because {reason}")
        return trace(variable, tx, args, kwargs)

    with (
        dynamo.config.patch(allow_rnn=True),
        dynamo.replaced(kind, "call_function", call),
        # oneDNN's layer saves a workspace for its backward, whose size cannot be traced.
        dynamo.replaced(ops, "select_one_layer_lstm_function", lambda *_: ops.one_layer_lstm),
        dynamo.replaced(ops, _LAYERS, functools.partial(_with_dropout, getattr(ops, _LAYERS))),
    ):
        yield


def _with_dropout(run_layers: Callable[..., Any], x: torch.Tensor, *args: Any) -> Any:
    """torch's function that traces the layers leaves out the dropout between them."""
    states, weights, biased, layers, dropout, train, both_ways, batch_first, cell = args
    x, last = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer and dropout and train else x
        own = slice(layer * (1 + both_ways), (layer + 1) * (1 + both_ways))
        options = biased, 1, 0.0, train, both_ways, False, cell
        x, made = run_layers(x, states[own], weights[own], *options)
        # torch 2.11 gives an LSTM's last states a dimension too many.
        last += core.pytree.tree_map(torch.Tensor.reshape_as, list(made), list(states[own]))
    return x.transpose(0, 1) if batch_first else x, last


def _hindrance(args: Sequence[Any]) -> str | None:
    if len(args) != 9 or not all(each.is_python_constant() for each in args[3:5]):
        return "its sequences are packed"
    if not all(each.is_python_constant() for each in args[5:]):
        return "its options change from call to call"
    layers, dropout, train, both_ways, batch_first = (a.as_python_constant() for a in args[4:])
    sequence = args[0].as_proxy().node.meta["example_value"]
    length = sequence.shape[batch_first]
    if not isinstance(length, int):
        return "the length of its sequences changes"
    if length * layers * (1 + both_ways) > MAX_CELLS:
        return f"it has more than {MAX_CELLS} cells, which would take long to compile"
    if sequence.is_cuda and dropout and train and layers > 1:
        return "cuDNN draws its dropout from a generator of its own"
    return None
