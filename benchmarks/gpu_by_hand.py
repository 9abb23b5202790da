"""Each kind of workload with a ``torch.cuda.CUDAGraph`` written by hand, as an expert would."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import Step, Workload, decode_with

_WARM_UPS = 2


class Graphed:
    """Runs ``work`` twice, then captures it. Without a GPU it only ever calls ``work``."""

    def __init__(self, work: Callable[[], Any], device: torch.device) -> None:
        self._work, self._calls = work, 0
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._graph: Any = None
        self._result: Any = None

    def __call__(self) -> Any:
        self._calls += 1
        if self._side is None:
            return self._work()
        if self._calls <= _WARM_UPS:
            self._side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side):
                result = self._work()
            torch.cuda.synchronize()
            return result
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._side):
                self._result = self._work()
        self._graph.replay()
        return self._result


class Buffered:
    """A graph of ``function(**kwargs)``, with the tensors among ``kwargs`` copied in."""

    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._buffers = {k: v.clone() for k, v in kwargs.items() if torch.is_tensor(v)}
        device = next(iter(self._buffers.values())).device
        self._graphed = Graphed(lambda: function(**{**kwargs, **self._buffers}), device)

    def __call__(self, **kwargs: Any) -> Any:
        torch._foreach_copy_(list(self._buffers.values()), [kwargs[k] for k in self._buffers])
        return self._graphed()


def _forward(workload: Workload, model: Any) -> Step:
    graphed = Buffered(lambda **kwargs: model(**kwargs)[0], workload.inputs)
    return torch.no_grad()(lambda: graphed(**workload.inputs).clone())


def _generate(workload: Workload, model: Any) -> Step:
    """The library's own loop, and a graph of the one-token step."""
    eager, graphs = model.forward, []

    def one_token(**kwargs: Any) -> Any:
        graphs[:] = graphs or [Buffered(eager, kwargs)]
        return graphs[0](**kwargs)

    return dataclasses.replace(workload, keeps_cache=True).step(decode_with(model, one_token))


def _train(workload: Workload, model: Any) -> Step:
    """Forward and backward in one graph, which writes the gradients where the optimizer reads."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def gradients(**kwargs: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(**kwargs).loss
        loss.backward()
        return loss.detach()

    graphed = Buffered(gradients, workload.inputs)

    def step() -> torch.Tensor:
        loss = graphed(**workload.inputs)
        optimizer.step()
        return loss.clone()

    return step


def by_hand(workload: Workload) -> Step:
    """The step of ``workload``, on a model of its own."""
    build = {"forward": _forward, "generate": _generate, "train": _train}[workload.kind]
    return build(workload, workload.own_model())
