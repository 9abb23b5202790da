"""Memory-efficient attention keeps its dropout's seed on the host, except inside a capture.

Its backward reads the seed from where it would itself have put it. So a backward that runs
uncaptured, after a forward that was replayed, needs the seed moved.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torchquilt._compat.fields import schema_of
from torchquilt.regions.link import consumer
from torchquilt.regions.region import Region, RegionCallable


class WithHostSeeds:
    """A region's callable that takes seeds from either place when it runs uncaptured."""

    def __init__(self, function: RegionCallable, positions: Sequence[int]) -> None:
        self.__wrapped__, self._positions = function, positions

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.consume(list(args))

    def consume(self, args: list[Any]) -> Sequence[Any]:
        """The same, for a list that it may empty."""
        if not torch.cuda.is_current_stream_capturing():
            for i in self._positions:
                args[i] = args[i].cpu()
        return consumer(self.__wrapped__)(args)


def accept_either_seed(region: Region) -> None:
    """Wrap the callable of ``region``, if it is given such seeds."""
    seeds = set()
    for node in region.nodes:
        if "efficient_attention_backward" in str(node.target):
            names = [argument.name for argument in schema_of(node.target).arguments]  # type: ignore[arg-type]
            given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
            if given["dropout_p"]:
                seeds.update([given["philox_seed"], given["philox_offset"]])
    if positions := [i for i, port in enumerate(region.inputs) if port.node in seeds]:
        region.callable = WithHostSeeds(region.callable, positions)
