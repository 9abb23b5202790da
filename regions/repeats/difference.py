"""Say why two regions do not share code."""

import itertools
import re

from torch.fx import Node

from torchquilt.regions.region import Region
from torchquilt.regions.source import source_of

_POSITION = re.compile(r"%\d+(?: = )?")


def first_difference(first: Region, second: Region) -> str | None:
    """The first op, constant, shape, stride or dtype in which they differ; None if they do not."""
    if first.structure == second.structure:
        return None
    ours, theirs = _described(first), _described(second)
    # One more input renumbers every line, so wiring is compared only once all else is equal.
    for plain in (lambda line: _POSITION.sub(lambda m: "_" * ("=" not in m[0]), line), str):
        for (a, here), (b, there) in itertools.zip_longest(ours, theirs, fillvalue=("", None)):
            if plain(a) != plain(b):
                return (
                    f"{first.name} has {_told(plain(a), here)} where "
                    f"{second.name} has {_told(plain(b), there)}"
                )
    returned = [", ".join(port.name for port in each.outputs) for each in (first, second)]
    return f"{first.name} returns {returned[0]} where {second.name} returns {returned[1]}"


def _described(region: Region) -> list[tuple[str, Node | str | None]]:
    """The lines of the structure with what each describes: the ops first, then the inputs."""
    count = len(region.inputs)
    ops = zip(region.structure[count:], region.nodes, strict=False)
    inputs = zip(region.structure, (port.name for port in region.inputs), strict=False)
    return [*ops, *inputs]


def _told(line: str, subject: Node | str | None) -> str:
    place = source_of(subject) if isinstance(subject, Node) else subject
    return (line or "nothing more") + (f" ({place})" if place else "")
