"""Pass images from one region to the next with their channels last.

Inductor lays a CPU convolution's tensors out that way, but must give a region's ports the traced
strides. Each cut would then cost two transpositions. The ops added here undo each other, so they
are right whatever runs the regions, and Inductor fuses them into their neighbours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.effects import escaping, memory_of
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.transforms.toolkit.propagate import faking

aten = torch.ops.aten
_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def pass_channels_last(program: Program, is_compiled: Callable[[Region], bool]) -> None:
    """Turn the images that flow between those regions of an inference graph that are compiled."""
    regions = list(program.regions.values())
    if program.direction != "inf" or len(regions) < 2:
        return
    images = [image for region in regions for image in _images(region)]
    if not images:
        return
    groups = {region: list(region.nodes) for region in regions}
    home = {node: region for region in regions for node in region.nodes}
    shared = escaping(program.graph_module.graph)  # a copy would not stay the same memory
    for image in (image for image in images if image not in shared):
        readers = dict.fromkeys(home[user] for user in image.users if home[user] is not home[image])
        if not all(map(is_compiled, [home[image], *readers])):
            continue
        sent = _permuted(image, _TO_LAST, image)
        groups[home[image]] += sent
        for reader in readers:
            users = [user for user in image.users if home.get(user) is reader]
            groups[reader][:0] = received = _permuted(sent[-1], _TO_FIRST, users[0])
            for user in users:
                user.replace_input_with(image, received[-1])
    program.arrange([(nodes, region) for region, nodes in groups.items()])
    program.graph_module.recompile()


def _images(region: Region) -> list[Node]:
    """The outputs that have a convolution's batch and channels, and memory of their own."""
    made = (node.meta["val"] for node in region.nodes if node.target is aten.convolution.default)
    flat = [image for image in made if image.is_cpu and image.ndim == 4]
    if not flat or region.is_dynamic:
        return []
    kinds = {image.shape[:2] for image in flat}
    return [
        port.node
        for port in region.outputs
        if port.node is not None
        and isinstance(image := port.node.meta.get("val"), torch.Tensor)
        and image.ndim == 4
        and image.shape[:2] in kinds
        and image.is_contiguous()
        and not image.is_contiguous(memory_format=torch.channels_last)
        and memory_of(port.node) is port.node
    ]


def _permuted(source: Node, order: list[int], like: Node) -> list[Node]:
    """New nodes for a contiguous permutation of ``source``, with ``like``'s line and modules."""
    graph = source.graph
    with graph.inserting_before(graph.output_node()):
        view = graph.call_function(aten.permute.default, (source, order))
        dense: dict[str, Any] = {"memory_format": torch.contiguous_format}
        copy = graph.call_function(aten.clone.default, (view,), dense)
    place = {key: value for key, value in like.meta.items() if key != "tensor_meta"}
    with faking([source]):
        view.meta = place | {"val": source.meta["val"].permute(order)}
        copy.meta = place | {"val": view.meta["val"].clone(**dense)}
    return [view, copy]
