"""What the user calls, inspects and saves."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from torchquilt.front.backend import Backend
from torchquilt.plugins import registry
from torchquilt.regions.display import Table
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Scope, Stats
from torchquilt.transforms.pipeline import Pipeline


class Compiled(torch.nn.Module):
    def __init__(self, model: Any, backend: Backend, **options: Any) -> None:
        super().__init__()
        self.original, self._backend = model, backend
        torch.compiler.reset()
        self.__dict__["_call"] = torch.compile(model, backend=backend, **options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property
    def _scope(self) -> Scope:
        return self._backend.scope

    @property
    def pipeline(self) -> Pipeline:
        return self._backend.pipeline

    @property
    def regions(self) -> Mapping[str, Region]:
        return Table("the regions", lambda: {r.name: r for r in self._scope.regions()})

    @property
    def stats(self) -> Stats:
        return copy.copy(self._scope.stats)


def compile(
    model: Any,
    transforms: registry.Transforms = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    dump_dir: Any = None,
) -> Compiled:
    backend = Backend(registry.pipeline_of(transforms), dump_dir)
    return Compiled(model, backend, dynamic=dynamic, fullgraph=fullgraph)
